//! The `bisect` command.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::slice;

use anyhow::{Context, Result};
use clap::Args;

use super::command_line::format_repeat_command;
use super::exit_status::ExitStatus;
use super::options::{EngineOptions, InputOptions, MODEL_HELP, RepeatOptions, SelectionOptions};
use super::report_options::ReportOptions;
use crate::bisect::{BisectCandidate, Bisection, Commit, Mark};
use crate::comparison::{ComparisonRequest, run_comparison};
use crate::report::{Report, describe_tested_commit, escape_invisible};
use crate::source::{ENGINE_SYNTAX, Source, open_model};

#[derive(Args)]
pub struct BisectArgs {
    #[arg(help = format!("The engine in the repository: cmd:COMMAND, {ENGINE_SYNTAX}. DIR is relative to its root"))]
    source: Source,
    /// A revision that does not have the fault
    #[arg(long = "good", value_name = "REV")]
    good_revision: String,
    /// A revision that has the fault
    #[arg(long = "bad", value_name = "REV", default_value = "HEAD")]
    bad_revision: String,
    /// The shell command that builds a commit, run in the worktree's root [default: CMake for llama.cpp, Cargo for rust]
    #[arg(long = "build", value_name = "COMMAND")]
    build_command: Option<String>,
    #[arg(short, long, help = MODEL_HELP)]
    model: PathBuf,
    /// The engine or trace to compare each commit with
    #[arg(long, value_name = "SOURCE", default_value = "llama.cpp")]
    reference: Source,
    /// The git repository
    #[arg(long = "repo", value_name = "DIRECTORY", default_value = ".")]
    repository: PathBuf,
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

pub fn run_bisect(arguments: BisectArgs) -> Result<ExitStatus> {
    arguments.engine.initialize_thread_pool()?;
    arguments.reports.check_paths(slice::from_ref(&arguments.reference))?;
    let candidate = BisectCandidate::new(&arguments.source, arguments.input.probe_kind)?;
    let build_command = arguments.build_command.as_deref().or(candidate.get_default_build_command());
    let build_command = build_command.context("--build is required; pass `true` if there is nothing to build")?;
    let settings = arguments.engine.to_settings();
    let model = open_model(&arguments.model)?;
    let selection = arguments.selection.to_selection(Some(&model))?;
    let compare_worktree = |worktree: &Path| {
        run_comparison(&ComparisonRequest {
            sources: [candidate.create_source(worktree), arguments.reference.clone()],
            model: Some(&model),
            probe: arguments.input.to_probe_request(),
            selection: selection.clone(),
            settings: BisectCandidate::create_settings(&settings, worktree),
            fixed_tolerance: None,
            run_count: arguments.repeat.run_count,
            includes_diff_details: arguments.reports.has_html(),
        })
    };
    let bisection = Bisection {
        repository: &arguments.repository,
        good_revision: &arguments.good_revision,
        bad_revision: &arguments.bad_revision,
        build_command,
        compare_worktree: &compare_worktree,
        on_commit: &print_tested_commit,
    };
    let (result, bisect_result) = bisection.find_first_bad_commit()?;
    let model_name = Some(arguments.model.display().to_string());
    let report = Report { result, model_name, command: format_repeat_command(), bisect: Some(bisect_result) };
    arguments.reports.write_reports(&report)?;
    Ok(report.result.get_verdict().into())
}

fn print_tested_commit(commit: &Commit, mark: &Mark) {
    let _ = writeln!(io::stderr(), "{}", escape_invisible(&describe_tested_commit(commit, mark)));
}
