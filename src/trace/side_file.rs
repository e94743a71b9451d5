//! The path of a trace's side file, and the check against overwriting an unrelated file there.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

/// Returns the path of the binary file that stores the values of the trace at `trace_path`.
pub fn get_side_file_path(trace_path: &Path) -> PathBuf {
    trace_path.with_added_extension("bin")
}

/// Runs [`check_side_file_overwrite`] for an output path from the command line.
#[cfg(feature = "harness")]
pub fn check_side_file_is_free(trace_path: &Path) -> Result<()> {
    check_side_file_overwrite(trace_path, "the output path")
}

/// Fails if the side file exists although there is no trace at `trace_path`, since a `.bin` file may be a model. A name
/// that ends in `.jsonl.bin` is exempt. `setting_name` tells the user where `trace_path` was specified.
pub fn check_side_file_overwrite(trace_path: &Path, setting_name: &str) -> Result<()> {
    let side_file_path = get_side_file_path(trace_path);
    ensure!(
        trace_path.extension() == Some("jsonl".as_ref()) || !side_file_path.exists(),
        "{} belongs to no trace and would be overwritten; remove it or change {setting_name}",
        side_file_path.display()
    );
    Ok(())
}
