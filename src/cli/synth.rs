//! The `synth` command.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::exit_status::ExitStatus;
use crate::source::output_file::{FileKind, check_output_path};
use crate::source::synth::SynthOptions;

#[derive(Args)]
pub struct SynthArgs {
    /// The GGUF file to write
    #[arg(short, long, value_name = "MODEL")]
    output: PathBuf,
    #[command(flatten)]
    model: SynthOptions,
}

pub fn run_synth(arguments: SynthArgs) -> Result<ExitStatus> {
    check_output_path(&arguments.output, FileKind::SyntheticModel)?;
    arguments.model.to_synth().write_file(&arguments.output)?;
    Ok(ExitStatus::Success)
}
