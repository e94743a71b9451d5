//! The `suite` command.

use std::path::PathBuf;
use std::slice;

use anyhow::Result;
use clap::Args;

use super::exit_status::ExitStatus;
use crate::report::{self, ReportOutputs, ReportWriter};
use crate::suite::{SuiteResult, SuiteRunner, read_suite};

#[derive(Args)]
pub struct SuiteArgs {
    /// The suite file, in TOML
    #[arg(default_value = "parity.toml")]
    file: PathBuf,
    /// Run only every Nth case, starting with case I, numbered from 1
    #[arg(long, value_name = "I/N", default_value = "1/1", value_parser = parse_shard)]
    shard: Shard,
    /// Record new baselines, and store those whose comparison passes
    #[arg(long)]
    update_baselines: bool,
    /// Write the report of every case as JSON; - for standard output
    #[arg(long, value_name = "PATH")]
    json: Option<PathBuf>,
    /// Write the results as Markdown
    #[arg(long, value_name = "PATH")]
    markdown: Option<PathBuf>,
    /// Write JUnit XML, with one test per case
    #[arg(long, value_name = "PATH")]
    junit: Option<PathBuf>,
}

#[derive(Clone, Copy)]
struct Shard {
    /// From 0 to `count - 1`.
    index: usize,
    count: usize,
}

fn parse_shard(text: &str) -> Result<Shard, &'static str> {
    if let Some((number, count)) = text.split_once('/')
        && let (Ok(number), Ok(count)) = (number.parse::<usize>(), count.parse())
        && (1..=count).contains(&number)
    {
        return Ok(Shard { index: number - 1, count });
    }
    Err("expected I/N, with I from 1 to N")
}

/// `validate_arguments` checks the command line of each case before any runs.
pub fn run_suite(arguments: SuiteArgs, validate_arguments: fn(&[String]) -> Result<()>) -> Result<ExitStatus> {
    let outputs = ReportOutputs::new([
        (&arguments.json, report::suite::write_json as ReportWriter<SuiteResult>),
        (&arguments.markdown, report::suite::write_markdown),
        (&arguments.junit, report::suite::write_junit),
    ]);
    outputs.check_paths(slice::from_ref(&arguments.file))?;
    let all_cases = read_suite(&arguments.file, validate_arguments)?;
    let cases: Vec<_> = all_cases.into_iter().skip(arguments.shard.index).step_by(arguments.shard.count).collect();
    let result = SuiteRunner::new(&arguments.file, arguments.update_baselines)?.run_cases(&cases)?;
    outputs.write_all(&result, report::suite::write_terminal)?;
    Ok(result.get_status().into())
}
