//! The `show` command.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::exit_status::ExitStatus;
use crate::report::{write_checkpoint_rows, write_to_stdout, write_trace_summary};
use crate::trace::{Checkpoint, Trace};

#[derive(Args)]
pub struct ShowArgs {
    /// A trace file, or - for standard input
    trace: PathBuf,
    /// Print the values of this checkpoint (a named activation tensor, such as blk.0.out)
    checkpoint: Option<Checkpoint>,
    /// Print only the row at this position
    #[arg(long, requires = "checkpoint")]
    position: Option<usize>,
    /// The number of values to print from each row
    #[arg(long = "first", value_name = "N", default_value_t = 8, requires = "checkpoint")]
    value_count: usize,
}

pub fn run_show(arguments: ShowArgs) -> Result<ExitStatus> {
    let trace = Trace::open(&arguments.trace)?;
    write_to_stdout(|out| match arguments.checkpoint {
        Some(checkpoint) => write_checkpoint_rows(&trace, checkpoint, arguments.position, arguments.value_count, out),
        None => write_trace_summary(&trace, out),
    })?;
    if trace.is_truncated() {
        eprintln!("{} is truncated: it ends in the middle of a forward call", arguments.trace.display());
        return Ok(ExitStatus::Inconclusive);
    }
    Ok(ExitStatus::Success)
}
