//! Records a trace that exists only while it is open.

use std::path::Path;

use anyhow::{Error, Result, anyhow};

use super::TraceOutput;
use crate::graph::Model;
use crate::system::interrupt::check_interrupt;
use crate::system::temporary::TemporaryDirectory;
use crate::trace::{Encoding, Selection, Trace};

/// Runs `record` into a temporary file, and opens that as a trace called `name`. The memory mapping outlives the file.
///
/// If `record` fails after it has written a record, this returns the trace and the failure.
pub fn record_temporary_trace(
    name: &str,
    model: &Model,
    selection: &Selection,
    record: impl FnOnce(TraceOutput) -> Result<()>,
) -> Result<(Trace, Option<Error>)> {
    let directory = TemporaryDirectory::new()?;
    let path = directory.get_file_path("trace.jsonl");
    let outcome = record(TraceOutput { path: &path, selection, encoding: Encoding::SideFile });
    check_interrupt()?;
    match (Trace::open_with_display_path(&path, Path::new(name), &model.list_custom_checkpoints()), outcome) {
        (trace, Ok(())) => Ok((trace?, None)),
        (Ok(trace), Err(error)) if trace.describe_progress().is_some() => {
            let error = add_trace_progress(error, &trace);
            Ok((trace, Some(error)))
        }
        (_, Err(error)) => Err(error),
    }
}

/// Appends to an engine's `error` how much of `trace` it had written.
pub fn add_trace_progress(error: Error, trace: &Trace) -> Error {
    match trace.describe_progress() {
        Some(progress) => anyhow!("{error:#}; {progress}"),
        None => error,
    }
}
