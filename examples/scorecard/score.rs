//! Counts the results of llama-parity, and of the fixed-threshold rules that other tools use.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::ground_truth::{ExpectedFault, SquareSums};
use crate::traces::{Checkpoints, Density, Recording};

struct FixedRule {
    name: &'static str,
    checks_only_logits: bool,
    /// Returns false if a sum is NaN.
    passes: fn(SquareSums) -> bool,
}

const FIXED_RULES: [FixedRule; 4] = [
    FixedRule {
        name: "NMSE of the logits <= 1e-4",
        checks_only_logits: true,
        passes: |sums| sums.difference <= 1e-4 * sums.reference,
    },
    FixedRule {
        name: "NMSE of the logits <= 1e-2",
        checks_only_logits: true,
        passes: |sums| sums.difference <= 1e-2 * sums.reference,
    },
    FixedRule {
        name: "cosine >= 0.98 in each tensor",
        checks_only_logits: false,
        passes: |sums| {
            (sums.candidate + sums.reference - sums.difference) / 2.0 >= 0.98 * (sums.candidate * sums.reference).sqrt()
        },
    },
    FixedRule {
        name: "1 - 2Σxy/Σ(x²+y²) <= 1e-3",
        checks_only_logits: false,
        passes: |sums| sums.difference <= 1e-3 * (sums.candidate + sums.reference),
    },
];

/// The case counts of one method, over healthy runs and significant faults.
#[derive(Default)]
struct DetectionCounts {
    healthy: usize,
    false_positives: usize,
    faults: usize,
    detected: usize,
    /// Faults reported at the expected checkpoint.
    located: usize,
}

impl DetectionCounts {
    fn add_case(&mut self, expected: Option<&ExpectedFault>, is_positive: bool, reported_checkpoint: Option<&str>) {
        match expected {
            None => {
                self.healthy += 1;
                self.false_positives += usize::from(is_positive);
            }
            Some(expected) => {
                self.faults += 1;
                self.detected += usize::from(reported_checkpoint.is_some());
                self.located += usize::from(reported_checkpoint == Some(&expected.checkpoint));
            }
        }
    }

    fn format_row(&self, method: &str) -> String {
        format!("  {method:<32}{:>16}{:>9}{:>9}", self.false_positives, self.detected, self.located)
    }
}

/// The counts of llama-parity's cause ids for significant faults.
#[derive(Default)]
struct DiagnosisCounts {
    /// Faults whose expected cause is not `unknown`.
    diagnosable: usize,
    diagnosed: usize,
    misdiagnosed: usize,
}

/// The counts of llama-parity's results for faults that are not significant. No target applies to them.
#[derive(Default)]
struct InsignificantCounts {
    faults: usize,
    detected: usize,
    misdiagnosed: usize,
}

#[derive(Default)]
struct DensityScore {
    detection: DetectionCounts,
    diagnosis: DiagnosisCounts,
    insignificant: InsignificantCounts,
    fixed_rules: [DetectionCounts; FIXED_RULES.len()],
}

#[derive(Default)]
pub struct Scorecard(BTreeMap<Density, DensityScore>);

impl Scorecard {
    /// Scores `report`, and the fixed rules on the same values. `expected` is `None` for a healthy run. Returns a
    /// description of the error if `report` is incorrect.
    pub fn add_case(
        &mut self,
        density: Density,
        expected: Option<&ExpectedFault>,
        report: &Value,
        candidate: &Checkpoints,
        reference: &Recording,
    ) -> Option<&'static str> {
        let DensityScore { detection, diagnosis, insignificant, fixed_rules } = self.0.entry(density).or_default();
        let divergence = &report["first_divergence"];
        let checkpoint = divergence["checkpoint"].as_str();
        let cause = divergence["cause"]["id"].as_str();
        let is_positive = report["verdict"] != "pass";
        let is_misdiagnosed =
            expected.is_some_and(|expected| cause.is_some_and(|cause| cause != expected.cause && cause != "unknown"));
        if expected.is_some_and(|expected| !expected.is_significant) {
            insignificant.faults += 1;
            insignificant.detected += usize::from(checkpoint.is_some());
            insignificant.misdiagnosed += usize::from(is_misdiagnosed);
            return is_misdiagnosed.then_some("wrong cause for an insignificant fault");
        }
        detection.add_case(expected, is_positive, checkpoint);

        let window = density.get_window(&reference.calls);
        let checkpoint_sums: Vec<_> = density
            .select_checkpoints(candidate)
            .map(|(name, _)| {
                let reference_rows = window.select_rows(&reference.checkpoints, name);
                (name.as_str(), SquareSums::from_rows(&window.select_rows(candidate, name), &reference_rows))
            })
            .collect();
        for (counts, rule) in fixed_rules.iter_mut().zip(FIXED_RULES) {
            let first_failure = checkpoint_sums
                .iter()
                .find(|&&(name, sums)| (name == "logits" || !rule.checks_only_logits) && !(rule.passes)(sums));
            counts.add_case(expected, first_failure.is_some(), first_failure.map(|(name, _)| *name));
        }

        let Some(expected) = expected else { return is_positive.then_some("false positive") };
        let is_diagnosable = expected.cause != "unknown";
        diagnosis.diagnosable += usize::from(is_diagnosable);
        diagnosis.diagnosed += usize::from(is_diagnosable && cause == Some(expected.cause));
        diagnosis.misdiagnosed += usize::from(is_misdiagnosed);
        let divergence_count = report["divergences"].as_array().map_or(0, Vec::len);
        match () {
            _ if checkpoint.is_none() => Some("false negative"),
            _ if checkpoint != Some(&expected.checkpoint) => Some("wrong checkpoint"),
            _ if is_misdiagnosed => Some("wrong cause"),
            _ if cause != Some(expected.cause) => Some("undiagnosed"),
            _ if divergence["side"] != "candidate" => Some("wrong side"),
            _ if divergence_count > 1 && is_diagnosable => Some("duplicate divergence"),
            _ => None,
        }
    }

    pub fn print_tables(&self) {
        for (density, DensityScore { detection, diagnosis, insignificant, fixed_rules }) in &self.0 {
            println!(
                "\n{density:?}: {} healthy runs, {} significant faults, of which {} have a cause id",
                detection.healthy, detection.faults, diagnosis.diagnosable
            );
            println!(
                "  {:<32}{:>16}{:>9}{:>9}{:>10}{:>13}",
                "", "false positives", "detected", "located", "diagnosed", "misdiagnosed"
            );
            println!(
                "{}{:>10}{:>13}",
                detection.format_row("llama-parity"),
                diagnosis.diagnosed,
                diagnosis.misdiagnosed
            );
            for (counts, rule) in fixed_rules.iter().zip(FIXED_RULES) {
                println!("{}", counts.format_row(rule.name));
            }
            println!(
                "  Of {} faults below three times the rounding noise, llama-parity detected {} and misdiagnosed {}.",
                insignificant.faults, insignificant.detected, insignificant.misdiagnosed
            );
        }
    }

    pub fn list_missed_targets(&self) -> Vec<String> {
        let mut missed_targets = Vec::new();
        for (density, DensityScore { detection, diagnosis, .. }) in &self.0 {
            let (min_located_rate, min_diagnosed_rate) = match density {
                Density::Ops => (0.98, 0.9),
                Density::Layers => (0.98, 0.7),
                _ => (0.0, 0.0),
            };
            let targets = [
                ("no false positive", detection.false_positives == 0),
                ("faults located", detection.located as f64 >= min_located_rate * detection.faults as f64),
                ("faults diagnosed", diagnosis.diagnosed as f64 >= min_diagnosed_rate * diagnosis.diagnosable as f64),
                ("at most 2% misdiagnosed", diagnosis.misdiagnosed as f64 <= 0.02 * detection.faults as f64),
            ];
            missed_targets.extend(
                targets.iter().filter(|(_, is_met)| !is_met).map(|(target, _)| format!("{density:?}: {target}")),
            );
        }
        missed_targets
    }
}
