//! Temporary directories, and atomic replacement of files.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::interrupt::{install_signal_handler, lock_cleanup_directories};

/// A directory that is removed on drop, or when SIGINT or SIGTERM terminates the process.
pub struct TemporaryDirectory(TempDir);

impl TemporaryDirectory {
    pub fn new() -> Result<Self> {
        let parent = env::temp_dir();
        Self::new_in(&parent).with_context(|| format!("cannot create a temporary directory in {}", parent.display()))
    }

    /// Creates the directory in the parent of `path`, so that a file in it can be renamed to `path`.
    pub fn new_beside(path: &Path) -> io::Result<Self> {
        Self::new_in(path.parent().unwrap_or(path))
    }

    fn new_in(parent: &Path) -> io::Result<Self> {
        install_signal_handler();
        // Locking first keeps the signal handler from running between creation and registration.
        let mut cleanup_directories = lock_cleanup_directories();
        let directory = tempfile::Builder::new().prefix(".llama-parity").tempdir_in(parent)?;
        cleanup_directories.push(directory.path().into());
        Ok(Self(directory))
    }

    pub fn get_file_path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }
}

impl Drop for TemporaryDirectory {
    fn drop(&mut self) {
        lock_cleanup_directories().retain(|directory| directory != self.0.path());
    }
}

/// Calls `write_file` with a temporary path, and renames that file to `path` if it succeeds.
pub fn replace_file(path: &Path, write_file: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let directory = TemporaryDirectory::new_beside(path)?;
    let temporary_path = directory.get_file_path("new");
    write_file(&temporary_path)?;
    Ok(fs::rename(temporary_path, path)?)
}
