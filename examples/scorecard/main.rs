//! Scores llama-parity's verdicts on engines that share no code with its replay. `scripts/scorecard` runs this.

mod engine;
mod engine_cases;
mod faults;
mod ground_truth;
mod llama_cpp_cases;
mod model;
mod model_files;
mod numeric_format;
mod options;
mod runner;
mod score;
mod traces;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::options::Options;
use crate::runner::Runner;

fn main() -> Result<()> {
    let mut runner = Runner::new(Options::parse())?;
    engine_cases::run_healthy_cases(&mut runner)?;
    llama_cpp_cases::run_healthy_cases(&mut runner)?;
    engine_cases::run_faulty_cases(&mut runner)?;
    llama_cpp_cases::run_modified_model_cases(&mut runner)?;
    llama_cpp_cases::run_patched_kernel_cases(&mut runner)?;
    runner.scorecard.print_tables();
    let missed_targets = runner.scorecard.list_missed_targets();
    ensure!(missed_targets.is_empty(), "targets missed: {}", missed_targets.join("; "));
    Ok(())
}
