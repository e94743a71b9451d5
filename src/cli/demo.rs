//! The `demo` command.

use std::path::Path;

use anyhow::{Result, ensure};

use super::exit_status::ExitStatus;
use crate::comparison::{ComparisonRequest, Verdict, run_comparison};
use crate::fault::{Cause, Injection};
use crate::graph::Model;
use crate::report::{Report, write_terminal, write_to_stdout};
use crate::source::{Device, EngineSettings, LiveEngine, ProbeRequest, Source, open_model};
use crate::trace::Selection;

const MODEL_NAME: &str = "synth:qwen2";

pub fn run_demo() -> Result<ExitStatus> {
    let model = open_model(Path::new(MODEL_NAME))?;
    print_comparison(&model, None, Verdict::Pass)?;
    write_to_stdout(|out| Ok(writeln!(out)?))?;
    print_comparison(&model, Some(Injection { cause: Cause::RopePairing, layer: None }), Verdict::Diverged)?;
    Ok(ExitStatus::Success)
}

/// Compares the built-in engine with llama.cpp, and prints the equivalent command and the report.
fn print_comparison(model: &Model, fault: Option<Injection>, expected_verdict: Verdict) -> Result<()> {
    let candidate = LiveEngine::Rust(Some(Device::Cpu));
    let reference = LiveEngine::LlamaCpp { backend: None, build_directory: None };
    let inject_option = fault.map(|fault| format!(" --inject {fault}")).unwrap_or_default();
    let command = format!("llama-parity compare {candidate} -m {MODEL_NAME}{inject_option}");
    let result = run_comparison(&ComparisonRequest {
        sources: [candidate, reference].map(Source::Live),
        model: Some(model),
        probe: ProbeRequest::default(),
        selection: Selection::default(),
        settings: EngineSettings { fault, ..EngineSettings::default() },
        fixed_tolerance: None,
        run_count: 1,
        includes_diff_details: false,
    })?;
    let verdict = result.get_verdict();
    let report = Report { result, model_name: Some(MODEL_NAME.into()), command, bisect: None };
    write_to_stdout(|out| {
        writeln!(out, "$ {}", report.command)?;
        Ok(write_terminal(&report, out)?)
    })?;
    ensure!(
        verdict == expected_verdict,
        "this build is faulty: expected the verdict {expected_verdict:?}, found {verdict:?}"
    );
    Ok(())
}
