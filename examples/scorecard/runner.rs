//! Selects cases, and runs the llama-parity executable on them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use llama_parity::gguf::Gguf;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::Value;
use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::ground_truth::ExpectedFault;
use crate::model_files::{REAL, TRUNCATED, TRUNCATED_LAYER_COUNT, copy_model};
use crate::options::Options;
use crate::score::Scorecard;
use crate::traces::{Checkpoints, Density, Recording, read_trace, write_trace};

/// The value of `PARITY_FAULT` that enables none of the patches of `scripts/scorecard`.
pub const NO_PATCH: usize = 0;

pub struct Runner {
    pub options: Options,
    pub scorecard: Scorecard,
    temporary_directory: TempDir,
}

/// A candidate run and its reference.
#[derive(Clone, Copy)]
pub struct TestCase<'a> {
    pub label: &'a str,
    pub model_path: &'a Path,
    pub candidate: &'a Checkpoints,
    /// The storage dtype of `candidate`.
    pub dtype: &'a str,
    /// llama.cpp on the same tokens.
    pub reference: &'a Recording,
}

/// A case is selected with probability `1 / full`, or `1 / quick` with `--quick`.
#[derive(Clone, Copy)]
pub struct OneIn {
    pub full: u32,
    pub quick: u32,
}

impl Runner {
    pub fn new(options: Options) -> Result<Self> {
        Ok(Self { options, scorecard: Scorecard::default(), temporary_directory: tempfile::tempdir()? })
    }

    /// Returns a generator that depends only on `--seed` and `label`, so that a case is identical in any subset.
    ///
    /// Any change to the text of a label changes the selected cases, their parameters and the figures in
    /// `docs/scorecard.md`. For that reason the label text of a fault, format or model can differ from its identifier.
    pub fn create_rng(&self, label: &str) -> ChaCha8Rng {
        ChaCha8Rng::seed_from_u64(xxh3_64_with_seed(label.as_bytes(), self.options.seed))
    }

    /// Returns whether the case `label` matches `--only` and is in the seeded sample.
    pub fn is_selected(&self, label: &str, one_in: OneIn) -> bool {
        let denominator = if self.options.quick { one_in.quick } else { one_in.full };
        self.options.label_filters.iter().all(|filter| label.contains(filter))
            && self.create_rng(&format!("take {label}")).random_ratio(1, denominator)
    }

    /// Returns the path of `file_name` in the working directory.
    pub fn get_path(&self, file_name: &str) -> PathBuf {
        self.options.working_directory.as_deref().unwrap_or(self.temporary_directory.path()).join(file_name)
    }

    fn create_command(&self, subcommand: &str) -> Command {
        let mut command = Command::new(&self.options.binary);
        command.arg(subcommand);
        command
    }

    /// Returns the standard output of `command`. Fails unless its exit code is a verdict: 0, 1 or 3.
    fn run_command(&self, command: &mut Command) -> Result<Vec<u8>> {
        let output = command.output().with_context(|| format!("cannot run {}", self.options.binary.display()))?;
        ensure!(
            matches!(output.status.code(), Some(0 | 1 | 3)),
            "{command:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(output.stdout)
    }

    /// Returns the path of a model named in `model_files`, stored as `weight_type`.
    pub fn get_or_create_model(&self, model_name: &str, weight_type: &str) -> Result<PathBuf> {
        let path = self.get_path(&format!("{}-{weight_type}.gguf", model_name.replace(' ', "")));
        let real_model = &self.options.real_model;
        match model_name {
            _ if path.exists() => {}
            REAL => copy_model(real_model, &path, weight_type, usize::MAX, |_, _| {}, &[])?,
            TRUNCATED => copy_model(real_model, &path, weight_type, TRUNCATED_LAYER_COUNT, |_, _| {}, &[])?,
            _ => {
                let mut command = self.create_command("synth");
                command.args(model_name.split(' '));
                command.args(["--type", weight_type, "--seed", &self.options.seed.to_string(), "-o"]).arg(&path);
                self.run_command(&mut command)?;
            }
        }
        Ok(path)
    }

    /// Records `source` on `token_count` tokens: English text if the model has a tokenizer, otherwise random token ids.
    pub fn record_source(
        &self,
        source: &[&str],
        patch_id: usize,
        model_path: &Path,
        token_count: usize,
    ) -> Result<Recording> {
        let trace_path = self.get_path("recorded.jsonl");
        let model = Gguf::open(model_path)?;
        let run_record = |source: &[&str], input: &[&str]| {
            let mut command = self.create_command("record");
            command.args(source).args(input).arg("-m").arg(model_path).arg("-o").arg(&trace_path);
            self.run_command(command.env("PARITY_FAULT", patch_id.to_string()))?;
            read_trace(&trace_path)
        };
        let mut rng = self.create_rng(&format!("{token_count} tokens"));
        let tokens: Vec<u32> = if model.has_tokenizer() {
            let words = include_str!("../../LICENSE-APACHE").split_whitespace().cycle().skip(rng.random_range(0..1000));
            let prompt = words.take(token_count).collect::<Vec<_>>().join(" ");
            let minimal_source = ["llama.cpp", "--detail", "layers", "--layers", "0", "--first", "1"];
            run_record(&minimal_source, &["-p", &prompt])?.calls.concat()
        } else {
            let vocabulary_size = model.get_embedding_table()?.row_count as u32;
            (0..token_count).map(|_| rng.random_range(0..vocabulary_size)).collect()
        };
        let tokens: Vec<_> = tokens.iter().take(token_count).map(u32::to_string).collect();
        run_record(source, &["--tokens", &tokens.join(",")])
    }

    /// Returns the JSON report of `llama-parity compare`.
    pub fn compare_sources(&self, sources: &[&Path], model_path: &Path, patch_id: usize) -> Result<Value> {
        let mut command = self.create_command("compare");
        command.args(sources).arg("-m").arg(model_path).args(["--json", "-"]).env("PARITY_FAULT", patch_id.to_string());
        Ok(serde_json::from_slice(&self.run_command(&mut command)?)?)
    }

    /// Writes the traces of `case` at `density`, compares them, and scores the report.
    pub fn run_case(&mut self, case: TestCase, density: Density, expected: Option<&ExpectedFault>) -> Result<()> {
        let candidate_path = self.get_path("candidate.jsonl");
        let reference_path = self.get_path("reference.jsonl");
        let reference_density = if density == Density::Ops { density } else { Density::Layers };
        let calls = &case.reference.calls;
        write_trace(&candidate_path, case.candidate, calls, case.dtype, density)?;
        write_trace(&reference_path, &case.reference.checkpoints, calls, "f32", reference_density)?;
        let start_time = Instant::now();
        let report = self.compare_sources(&[&candidate_path, &reference_path], case.model_path, NO_PATCH)?;
        self.score_report(case, density, expected, &report, start_time);
        Ok(())
    }

    /// Adds `report` to the scorecard, and prints it if it is incorrect or `--verbose` is set.
    pub fn score_report(
        &mut self,
        case: TestCase,
        density: Density,
        expected: Option<&ExpectedFault>,
        report: &Value,
        start_time: Instant,
    ) {
        let seconds = start_time.elapsed().as_secs_f64();
        let error = self.scorecard.add_case(density, expected, report, case.candidate, case.reference);
        if error.is_some() || self.options.verbose {
            let outcome = error.unwrap_or("correct");
            let expected =
                expected.map_or("healthy".into(), |fault| format!("{} at {}", fault.cause, fault.checkpoint));
            println!(
                "{outcome}: {}, {density:?} ({expected}), {seconds:.1} s: {}",
                case.label,
                summarize_report(report)
            );
        }
    }
}

/// Returns the first divergence of `report` on one line, or the verdict if it has none.
fn summarize_report(report: &Value) -> String {
    let divergence = &report["first_divergence"];
    if divergence.is_null() {
        return report["verdict"].to_string();
    }
    let cause = &divergence["cause"];
    let summary = format!(
        "{} at {} in the {}: {} {}",
        cause["id"], divergence["checkpoint"], divergence["side"], cause["summary"], divergence["evidence"]
    );
    summary.replace('"', "")
}
