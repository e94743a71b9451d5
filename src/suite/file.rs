//! Parses a suite file, and expands its matrices into cases.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::iproduct;
use serde::Deserialize;
use toml::Spanned;

use super::Case;
use crate::source::ProbeKind;
use crate::source::synth::SynthName;

const SUITE_FORMAT_VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SuiteFile {
    #[serde(rename = "parity")]
    format_version: Option<Spanned<u32>>,
    #[serde(rename = "matrix")]
    matrices: Vec<Spanned<Matrix>>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Matrix {
    models: Vec<String>,
    candidates: Vec<String>,
    references: Vec<String>,
    probes: Vec<ProbeKind>,
    settings: Vec<String>,
    #[serde(rename = "repeat")]
    run_count: usize,
    #[serde(rename = "timeout")]
    timeout_seconds: u64,
}

impl Default for Matrix {
    fn default() -> Self {
        Self {
            models: Vec::new(),
            candidates: vec!["rust".into()],
            references: vec!["llama.cpp".into()],
            probes: vec![ProbeKind::Default],
            settings: vec![String::new()],
            run_count: 1,
            timeout_seconds: 600,
        }
    }
}

/// Reads the cases of the suite at `path`. `validate_arguments` is called with each command line that a case would run.
pub fn read_suite(path: &Path, validate_arguments: impl Fn(&[String]) -> Result<()>) -> Result<Vec<Case>> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let format_location = |offset: usize| format!("{}:{}", path.display(), text[..offset].matches('\n').count() + 1);
    let file: SuiteFile = toml::from_str(&text)
        .map_err(|error| anyhow!("{}: {}", format_location(error.span().unwrap_or_default().start), error.message()))?;
    if let Some(version) = file.format_version
        && *version.get_ref() != SUITE_FORMAT_VERSION
    {
        let location = format_location(version.span().start);
        bail!("{location}: unsupported suite format {version}, expected {SUITE_FORMAT_VERSION}");
    }
    let mut cases = Vec::new();
    for matrix in file.matrices {
        let matrix_cases = matrix.get_ref().expand_cases(&validate_arguments);
        cases
            .extend(matrix_cases.with_context(|| format!("{}: in this matrix", format_location(matrix.span().start)))?);
    }
    ensure!(!cases.is_empty(), "{} has no [[matrix]]", path.display());
    Ok(cases)
}

impl Matrix {
    /// Returns one validated case for each element of the Cartesian product of the lists.
    fn expand_cases(&self, validate_arguments: impl Fn(&[String]) -> Result<()>) -> Result<Vec<Case>> {
        let mut cases = Vec::new();
        for (model, candidate, reference, &probe_kind, settings) in
            iproduct!(&self.models, &self.candidates, &self.references, &self.probes, &self.settings)
        {
            let case = Case {
                model: model.clone(),
                candidate: candidate.clone(),
                reference: reference.clone(),
                probe_kind,
                settings: settings.clone(),
                setting_arguments: shlex::split(settings)
                    .with_context(|| format!("unterminated quote in the settings `{settings}`"))?,
                run_count: self.run_count,
                timeout: Duration::from_secs(self.timeout_seconds),
            };
            SynthName::parse_model_name(model)?;
            if case.has_baseline() {
                validate_arguments(&case.list_record_arguments(&case.get_baseline_path()))
                    .context("cannot record a baseline with these settings")?;
            }
            validate_arguments(&case.list_reporting_arguments(reference, "report.json"))?;
            cases.push(case);
        }
        ensure!(!cases.is_empty(), "there are no cases: `models` is required, and no list may be empty");
        Ok(cases)
    }
}
