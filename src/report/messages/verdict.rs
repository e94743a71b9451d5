//! The top of a report: the verdict, and the divergences and warnings that decided it.

use super::bisect::describe_bisect_result;
use super::{describe_divergence, describe_evidence, describe_help, describe_warning};
use crate::comparison::{Attribution, CheckpointStatus, Divergence, RepeatResult, SummarySubject, Verdict};
use crate::report::Report;
use crate::report::text::{format_count, format_error};

pub fn format_headline(report: &Report) -> String {
    if let Some(divergence) = report.get_first_divergence() {
        return format!("DIVERGED  {}", describe_location(divergence));
    }
    if report.result.get_verdict() == Verdict::Inconclusive {
        return "INCONCLUSIVE  no fault was detected, but the evidence cannot support a pass".into();
    }
    let checked = report.result.checkpoints.iter().filter(|summary| summary.status == CheckpointStatus::Ok);
    let position_count = checked.clone().map(|summary| summary.position_count).max().unwrap_or(0);
    format!("PASS  {}, {}", format_count(checked.count(), "checkpoint"), format_count(position_count, "position"))
}

/// Lists the bisected commit, the divergences, any difference between repeated runs, and the warnings.
pub fn list_verdict_lines(report: &Report) -> Vec<String> {
    let result = &report.result;
    let mut lines = report.bisect.as_ref().map(describe_bisect_result).unwrap_or_default();
    if let Some(first) = report.get_first_divergence() {
        lines.extend(list_divergence_lines(first, &result.divergences));
    }
    if let Some(RepeatResult { run_count, first_difference: Some(difference) }) = result.repeat {
        let interpretation = match result.get_verdict() {
            Verdict::Diverged => " This suggests a race condition.",
            Verdict::Pass => " This is within rounding, as with a different order of summation.",
            Verdict::Inconclusive => "",
        };
        lines.push(format!(
            "Not reproducible: {run_count} runs first differ at {}, {}; the maximum relative L2 difference is {}.{interpretation}",
            difference.checkpoint,
            difference.position,
            format_error(difference.max_relative_l2)
        ));
    }
    lines.extend(result.diagnostics.warnings.iter().map(|warning| format!("Warning: {}", describe_warning(warning))));
    lines
}

pub fn format_cause_line(divergence: &Divergence) -> String {
    format!("Cause ({}): {}", divergence.get_cause(), describe_divergence(divergence))
}

fn list_divergence_lines(first: &Divergence, divergences: &[Divergence]) -> Vec<String> {
    const MAX_OTHER_COUNT: usize = 3;
    let mut lines = vec![format_cause_line(first)];
    lines.extend(describe_evidence(first));
    lines.extend(
        first
            .suspect_range
            .as_ref()
            .map(|range| format!("The faulty op is between {} and {}.", range.first, range.last)),
    );
    lines.extend(first.origin.as_ref().map(|origin| format!("The checkpoint was recorded at {origin}.")));
    lines.extend(describe_help(first).map(|help| format!("Help: to identify the op, {help}.")));
    let is_first = |other: &Divergence| {
        other.has_same_subject(first)
            && other.get_cause() == first.get_cause()
            && other.attribution == first.attribution
    };
    let others: Vec<_> = divergences.iter().filter(|other| !is_first(other)).collect();
    for other in others.iter().take(MAX_OTHER_COUNT) {
        lines.push(format!(
            "Also {}. Cause ({}): {}",
            describe_location(other),
            other.get_cause(),
            describe_divergence(other)
        ));
    }
    if others.len() > MAX_OTHER_COUNT {
        lines.push(format!("--json lists {}.", format_count(others.len() - MAX_OTHER_COUNT, "more divergence")));
    }
    lines
}

fn describe_location(divergence: &Divergence) -> String {
    let side = match divergence.attribution {
        Attribution::Candidate => "in the candidate",
        Attribution::Reference => "in the reference",
        Attribution::Both => "on both sides",
        Attribution::Model => "in the model file",
        Attribution::Unknown => "side unknown",
    };
    format!("{}, from {}, {side}", SummarySubject::from(divergence), divergence.position)
}
