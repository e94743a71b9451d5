//! The errors of reading and writing a trace.

use std::io;
use std::path::{Path, PathBuf};

/// A failure to read or write a trace.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An I/O operation on `path` failed.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    /// One line of the trace is invalid.
    #[error("{}:{line}: {cause}", path.display())]
    Line { path: PathBuf, line: usize, cause: String },
    /// An error that has no line number.
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
}

impl Error {
    /// Returns a function for `map_err` that adds `action` and `path` to an I/O error.
    pub(super) fn from_io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }
}

pub type Result<T> = std::result::Result<T, Error>;
