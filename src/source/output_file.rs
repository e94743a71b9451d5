//! Writes output files without destroying an existing trace or model.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::temporary_trace::add_trace_progress;
use crate::gguf::{Gguf, Synth};
use crate::system::paths::{is_link_or_device, is_standard_stream};
use crate::trace::{Trace, check_side_file_is_free, get_side_file_path};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FileKind {
    Report,
    Trace,
    SyntheticModel,
    Model,
}

/// Returns the kind of the file at `path` if it is a trace or a model, the kinds that are protected from overwriting.
fn detect_protected_kind(path: &Path) -> Option<FileKind> {
    if !path.is_file() {
        return None;
    }
    let mut magic = [0; 4];
    File::open(path).and_then(|mut file| file.read_exact(&mut magic)).ok()?;
    match &magic {
        b"GGUF" if Gguf::open(path).is_ok_and(|model| Synth::is_synthetic(&model)) => Some(FileKind::SyntheticModel),
        b"GGUF" => Some(FileKind::Model),
        _ => (magic.starts_with(b"{\"") || Trace::open(path).is_ok()).then_some(FileKind::Trace),
    }
}

/// Checks that a file of `kind` can be written to `path`, and would not overwrite a protected file of another kind.
pub fn check_output_path(path: &Path, kind: FileKind) -> Result<()> {
    let parent_exists = path.parent().is_none_or(|parent| parent.as_os_str().is_empty() || parent.is_dir());
    let reason = if path.is_dir() {
        "it is a directory"
    } else if !parent_exists {
        "the parent directory does not exist"
    } else if kind != FileKind::Report && (is_standard_stream(path) || is_link_or_device(path)) {
        // Only a report is written through a link or a device. The other kinds are renamed to `path`, which replaces it.
        "it must be a regular file, not a link, a device or standard output"
    } else {
        match detect_protected_kind(path) {
            None => return Ok(()),
            Some(existing_kind) if existing_kind == kind => return Ok(()),
            Some(FileKind::Trace) => "it contains a trace; remove it first, or choose another path",
            Some(_) => "it contains a model; remove it first, or choose another path",
        }
    };
    bail!("cannot write {}: {reason}", path.display())
}

/// Calls `record` with the path to write a trace to. That is `path` if it does not exist, so that an interrupted run leaves
/// a readable trace. Otherwise it is `PATH.partial`, which replaces `path` when it is complete.
pub fn write_trace(path: &Path, record: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    check_output_path(path, FileKind::Trace)?;
    check_output_path(&get_side_file_path(path), FileKind::Trace)?;
    if detect_protected_kind(path) != Some(FileKind::Trace) {
        check_side_file_is_free(path)?;
    }
    let record_with_progress = |path: &Path| {
        record(path).map_err(|error| match Trace::open(path) {
            Ok(trace) => add_trace_progress(error, &trace),
            Err(_) => error,
        })
    };
    if !path.exists() {
        return record_with_progress(path);
    }
    let partial_path = get_partial_path(path);
    // The files of an earlier, failed run would be mistaken for the output of this one.
    remove_if_exists(&partial_path)?;
    remove_if_exists(&get_side_file_path(&partial_path))?;
    record_with_progress(&partial_path)?;
    rename_trace(&partial_path, path)
        .with_context(|| format!("cannot replace {} with {}", path.display(), partial_path.display()))
}

/// Checks that [`write_trace`] to `output_path` would not remove the trace at `input_path`.
pub fn check_input_is_not_partial(input_path: &Path, output_path: &Path) -> Result<()> {
    if let (Ok(input), Ok(partial)) = (input_path.canonicalize(), get_partial_path(output_path).canonicalize()) {
        ensure!(input != partial, "{} is the temporary path of the new trace; rename it first", input_path.display());
    }
    Ok(())
}

fn get_partial_path(path: &Path) -> PathBuf {
    path.with_added_extension("partial")
}

/// Renames a trace and its side file. If it has none, this removes the side file of the trace that it replaces.
fn rename_trace(old_path: &Path, new_path: &Path) -> Result<()> {
    let has_side_file = get_side_file_path(old_path).exists();
    if has_side_file {
        fs::rename(get_side_file_path(old_path), get_side_file_path(new_path))?;
    }
    fs::rename(old_path, new_path)?;
    if !has_side_file {
        remove_if_exists(&get_side_file_path(new_path))?;
    }
    Ok(())
}

fn remove_if_exists(path: &Path) -> Result<()> {
    if path.exists() {
        fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    Ok(())
}
