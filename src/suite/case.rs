//! One comparison of a suite, and the arguments that run it.

use std::path::Path;
use std::time::Duration;

use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64;

use crate::source::ProbeKind;

/// The reference that names the case's own stored baseline.
const BASELINE_REFERENCE: &str = "baseline";

/// Its paths are relative to the directory of the suite file.
pub struct Case {
    pub model: String,
    pub candidate: String,
    pub reference: String,
    pub probe_kind: ProbeKind,
    /// Additional options of `compare`, as the suite file has them.
    pub settings: String,
    /// `settings`, split by the rules of the shell.
    pub setting_arguments: Vec<String>,
    pub run_count: usize,
    pub timeout: Duration,
}

impl Case {
    pub fn format_name(&self) -> String {
        let mut parts = vec![self.model.clone(), format!("{} vs {}", self.candidate, self.reference)];
        if self.probe_kind != ProbeKind::Default {
            parts.push(self.probe_kind.to_string());
        }
        if !self.settings.is_empty() {
            parts.push(self.settings.clone());
        }
        if self.run_count > 1 {
            parts.push(format!("{} runs", self.run_count));
        }
        parts.join(", ")
    }

    pub(super) fn has_baseline(&self) -> bool {
        self.reference == BASELINE_REFERENCE
    }

    /// Returns the path of the stored baseline. It is part of the suite format.
    pub(super) fn get_baseline_path(&self) -> String {
        format!("baselines/{}.jsonl", self.format_baseline_stem())
    }

    pub(super) fn format_baseline_stem(&self) -> String {
        const MAX_WORD_COUNT: usize = 8;
        let model_stem = Path::new(&self.model).file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
        let words = model_stem.split(|character: char| !character.is_ascii_alphanumeric());
        let prefix = words.filter(|word| !word.is_empty()).take(MAX_WORD_COUNT).join("-");
        let key = format!("{}\n{}\n{}\n{}", self.model, self.candidate, self.probe_kind, self.settings);
        format!("{prefix}-{:08x}", xxh3_64(key.as_bytes()) as u32)
    }

    /// Lists the arguments that compare the candidate with `reference`. They omit options that have their default value.
    pub(super) fn list_compare_arguments(&self, reference: &str) -> Vec<String> {
        let mut arguments = Vec::from(["compare", &self.candidate, reference, "-m", &self.model].map(String::from));
        // A baseline determines the tokens itself.
        if !self.has_baseline() {
            self.push_probe_option(&mut arguments);
        }
        if self.run_count != 1 {
            arguments.extend(["--repeat".into(), self.run_count.to_string()]);
        }
        arguments.extend_from_slice(&self.setting_arguments);
        arguments
    }

    /// Lists the same arguments as [`Self::list_compare_arguments`], and the option that writes the JSON report.
    pub(super) fn list_reporting_arguments(&self, reference: &str, report_path: &str) -> Vec<String> {
        let mut arguments = self.list_compare_arguments(reference);
        arguments.splice(1..1, ["--json".into(), report_path.into()]);
        arguments
    }

    /// Lists the arguments that record a baseline of the candidate to `baseline_path`.
    pub(super) fn list_record_arguments(&self, baseline_path: &str) -> Vec<String> {
        let arguments = ["record", &self.candidate, "-m", &self.model, "--sketch", "-o", baseline_path];
        let mut arguments = Vec::from(arguments.map(String::from));
        self.push_probe_option(&mut arguments);
        if !self.setting_arguments.iter().any(|argument| argument.starts_with("--detail")) {
            arguments.extend(["--detail".into(), "layers".into()]);
        }
        arguments.extend_from_slice(&self.setting_arguments);
        arguments
    }

    fn push_probe_option(&self, arguments: &mut Vec<String>) {
        if self.probe_kind != ProbeKind::Default {
            arguments.extend(["--probe".into(), self.probe_kind.to_string()]);
        }
    }
}
