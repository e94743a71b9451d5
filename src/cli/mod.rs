//! Parses the command line, runs the command, and returns its exit status.

mod bisect;
mod command_line;
mod compare;
mod demo;
mod exit_status;
mod export;
mod generate;
mod options;
mod record;
mod report_options;
mod show;
mod suite;
mod synth;

use std::io::{self, Write};
use std::iter;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use self::exit_status::ExitStatus;
use crate::source::arguments::summarize_parse_error;
use crate::system::progress;
use crate::{llama_cpp, report};

/// Finds the first checkpoint (a named activation tensor) at which an LLM engine diverges from llama.cpp. A replay
/// (recomputing a checkpoint in f64 from the engine's own recorded inputs) separates faults from rounding.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 pass, 1 diverged, 2 error, 3 inconclusive.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a passing comparison, and then one with an injected fault, offline
    Demo,
    /// Compare two engines or traces at each checkpoint (a named activation tensor), and replay both (recompute each
    /// checkpoint in f64 from that side's recorded inputs)
    Compare(compare::CompareArgs),
    /// Run an engine, and write its checkpoints (named activation tensors) to a trace file
    Record(record::RecordArgs),
    /// Print the statistics and values in a trace file
    Show(show::ShowArgs),
    /// Generate text from a prompt
    Generate(generate::GenerateArgs),
    /// Write a synthetic model, with seeded random weights of any shape and type
    Synth(synth::SynthArgs),
    /// Run a matrix of comparisons from a TOML file
    Suite(suite::SuiteArgs),
    /// Find the commit that introduced a divergence
    Bisect(bisect::BisectArgs),
    /// Write a recorder library for your own engine, an example engine, or the JSON Schemas
    Export(export::ExportArgs),
}

pub fn main() -> ExitCode {
    llama_cpp::serve_if_child();
    let command = Cli::parse().command;
    progress::enable_display();
    let status = run_command(command).unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "error: {}", report::escape_invisible(&format!("{error:#}")));
        ExitStatus::Error
    });
    ExitCode::from(status as u8)
}

fn run_command(command: Command) -> Result<ExitStatus> {
    match command {
        Command::Demo => demo::run_demo(),
        Command::Compare(arguments) => compare::run_compare(arguments),
        Command::Record(arguments) => record::run_record(arguments),
        Command::Show(arguments) => show::run_show(arguments),
        Command::Generate(arguments) => generate::run_generate(arguments),
        Command::Synth(arguments) => synth::run_synth(arguments),
        Command::Suite(arguments) => suite::run_suite(arguments, validate_arguments),
        Command::Bisect(arguments) => bisect::run_bisect(arguments),
        Command::Export(arguments) => export::run_export(arguments),
    }
}

/// Checks that `arguments`, which exclude the program name, parse.
fn validate_arguments(arguments: &[String]) -> Result<()> {
    let command_line = iter::once("llama-parity").chain(arguments.iter().map(String::as_str));
    Cli::try_parse_from(command_line).map(drop).map_err(summarize_parse_error)
}
