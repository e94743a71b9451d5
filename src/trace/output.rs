//! An unbuffered, append-only file that threads can share.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use super::{Error, Result};

pub struct OutputFile {
    pub path: PathBuf,
    file_and_length: Mutex<(File, u64)>,
}

impl OutputFile {
    pub fn create(path: PathBuf) -> Result<Self> {
        let file = File::create(&path).map_err(Error::from_io("create", &path))?;
        Ok(Self { path, file_and_length: Mutex::new((file, 0)) })
    }

    /// Writes `buffers` contiguously, and returns the byte offset of the first.
    pub fn append(&self, mut buffers: &mut [IoSlice]) -> Result<u64> {
        let (file, length) = &mut *self.file_and_length.lock().unwrap_or_else(PoisonError::into_inner);
        let offset = *length;
        while !buffers.is_empty() {
            let result = match file.write_vectored(buffers) {
                Ok(0) => Err(io::ErrorKind::WriteZero.into()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(0),
                other => other,
            };
            let byte_count = result.map_err(Error::from_io("write", &self.path))?;
            IoSlice::advance_slices(&mut buffers, byte_count);
            *length += byte_count as u64;
        }
        Ok(offset)
    }
}
