//! Writes reports to standard output and to files.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};

use crate::source::output_file::{FileKind, check_output_path};
use crate::system::paths::{is_link_or_device, is_standard_stream};
use crate::system::temporary::replace_file;

/// Calls `write` with buffered standard output. A closed pipe, as after `| head`, is not an error, so it does not change the
/// exit status.
pub fn write_to_stdout(write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let is_broken_pipe = |error: &Error| {
        error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    };
    let mut out = BufWriter::new(io::stdout());
    match write(&mut out).and_then(|()| Ok(out.flush()?)) {
        Err(error) if is_broken_pipe(&error) => Ok(()),
        outcome => outcome,
    }
}

/// Writes a `T` in one output format.
pub type ReportWriter<T> = fn(&T, &mut dyn Write) -> io::Result<()>;

/// The requested output formats of a `T`, each with its path.
pub struct ReportOutputs<'a, T>(Vec<(&'a Path, ReportWriter<T>)>);

impl<'a, T> ReportOutputs<'a, T> {
    /// Keeps the formats that have a path.
    pub fn new(formats: impl IntoIterator<Item = (&'a Option<PathBuf>, ReportWriter<T>)>) -> Self {
        Self(formats.into_iter().filter_map(|(path, writer)| Some((path.as_deref()?, writer))).collect())
    }

    /// Checks that the paths are writable, distinct, and not among `input_paths`.
    pub fn check_paths(&self, input_paths: &[PathBuf]) -> Result<()> {
        let input_paths: Vec<_> = input_paths.iter().flat_map(|path| path.canonicalize()).collect();
        for (index, (path, _)) in self.0.iter().enumerate() {
            let is_input = path.canonicalize().is_ok_and(|path| input_paths.contains(&path));
            ensure!(!is_input, "cannot write {}: it is one of the inputs", path.display());
            let is_duplicate = self.0[..index].iter().any(|(earlier_path, _)| earlier_path == path);
            ensure!(!is_duplicate, "cannot write two reports to the same path, {}", path.display());
            check_output_path(path, FileKind::Report)?;
        }
        Ok(())
    }

    /// Writes the terminal report and each requested format. If one of those uses standard output, the terminal report
    /// goes to standard error.
    pub fn write_all(&self, report: &T, terminal_writer: ReportWriter<T>) -> Result<()> {
        let mut stdout_writer = terminal_writer;
        if let Some(&(_, writer)) = self.0.iter().find(|(path, _)| is_standard_stream(path)) {
            let _ = terminal_writer(report, &mut io::stderr());
            stdout_writer = writer;
        }
        write_to_stdout(|out| Ok(stdout_writer(report, out)?))?;
        for &(path, writer) in self.0.iter().filter(|(path, _)| !is_standard_stream(path)) {
            let mut contents = Vec::new();
            writer(report, &mut contents)?;
            write_file(path, &contents).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}

/// Replaces a regular file atomically, and writes through a link or a device.
fn write_file(path: &Path, contents: &[u8]) -> Result<()> {
    let write_contents = |path: &Path| Ok(fs::write(path, contents)?);
    if is_link_or_device(path) { write_contents(path) } else { replace_file(path, write_contents) }
}
