//! The `compare` command.

use std::io;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::command_line::format_repeat_command;
use super::exit_status::ExitStatus;
use super::options::{EngineOptions, InputOptions, MODEL_HELP, RepeatOptions, SelectionOptions};
use super::report_options::ReportOptions;
use crate::comparison::{ComparisonRequest, FixedTolerance, run_with_partial_report};
use crate::report::{Report, write_terminal};
use crate::source::{ENGINE_SYNTAX, Source, open_model};

#[derive(Args)]
pub struct CompareArgs {
    #[arg(default_value = "rust", help = format!("The side under test: a trace file, cmd:COMMAND, {ENGINE_SYNTAX}"))]
    candidate: Source,
    /// The side to compare it with, in the same syntax
    #[arg(default_value = "llama.cpp")]
    reference: Source,
    #[arg(short, long, help = format!("{MODEL_HELP}. Optional if both sides are traces"))]
    model: Option<PathBuf>,
    /// Skip the replay, and require |candidate - reference| <= ATOL + RTOL * |reference| for each value
    #[arg(long, value_parser = parse_tolerance)]
    atol: Option<f64>,
    /// See --atol. If only one of the two is given, the other is 0
    #[arg(long, value_parser = parse_tolerance)]
    rtol: Option<f64>,
    #[command(flatten)]
    repeat: RepeatOptions,
    #[command(flatten)]
    reports: ReportOptions,
    #[command(flatten)]
    input: InputOptions,
    #[command(flatten)]
    selection: SelectionOptions,
    #[command(flatten)]
    engine: EngineOptions,
}

fn parse_tolerance(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..f64::INFINITY).contains(value))
        .ok_or("expected a finite, non-negative number")
}

pub fn run_compare(arguments: CompareArgs) -> Result<ExitStatus> {
    arguments.engine.initialize_thread_pool()?;
    let sources = [arguments.candidate, arguments.reference];
    arguments.reports.check_paths(&sources)?;
    let model = arguments.model.as_deref().map(open_model).transpose()?;
    let fixed_tolerance = match (arguments.atol, arguments.rtol) {
        (None, None) => None,
        (atol, rtol) => Some(FixedTolerance { absolute: atol.unwrap_or(0.0), relative: rtol.unwrap_or(0.0) }),
    };
    let (result, engine_failure) = run_with_partial_report(&ComparisonRequest {
        sources,
        model: model.as_ref(),
        probe: arguments.input.to_probe_request(),
        selection: arguments.selection.to_selection(model.as_ref())?,
        settings: arguments.engine.to_settings(),
        fixed_tolerance,
        run_count: arguments.repeat.run_count,
        includes_diff_details: arguments.reports.has_html(),
    })?;
    let model_name = arguments.model.map(|name| name.display().to_string());
    let report = Report { result, model_name, command: format_repeat_command(), bisect: None };
    if let Some(error) = engine_failure {
        // The report files of an earlier, complete run are not replaced.
        let _ = write_terminal(&report, &mut io::stderr());
        return Err(error);
    }
    arguments.reports.write_reports(&report)?;
    Ok(report.result.get_verdict().into())
}
