//! The `export` command.

mod bundle;

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use self::bundle::Bundle;
use super::exit_status::ExitStatus;
use crate::report::write_to_stdout;

#[derive(Args)]
pub struct ExportArgs {
    /// The files to write
    #[arg(value_name = "WHAT")]
    bundle: Bundle,
    /// The output directory
    #[arg(short = 'o', long = "output", value_name = "DIRECTORY", default_value = ".")]
    output_directory: PathBuf,
    /// Overwrite existing files that have different contents, as after an upgrade
    #[arg(long)]
    force: bool,
}

pub fn run_export(arguments: ExportArgs) -> Result<ExitStatus> {
    let written_paths = arguments.bundle.write_files(&arguments.output_directory, arguments.force)?;
    write_to_stdout(|out| written_paths.iter().try_for_each(|path| Ok(writeln!(out, "wrote {}", path.display())?)))?;
    Ok(ExitStatus::Success)
}
