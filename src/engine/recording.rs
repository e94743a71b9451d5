//! The settings of the trace that an engine writes.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::trace::{Encoding, Header, Recorder, Selection};

/// The `build` field of the trace header for the built-in engines.
pub(super) const BUILD: &str = concat!("llama-parity ", env!("CARGO_PKG_VERSION"));

/// The path, header, checkpoint selection and encoding of an output trace.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordingConfig {
    pub path: PathBuf,
    pub header: Header,
    pub selection: Selection,
    pub encoding: Encoding,
}

impl RecordingConfig {
    /// Creates the trace file, with the engine's `build` and `device` added to the header.
    pub fn create_recorder(&self, build: String, device: String) -> Result<Recorder> {
        let header = Header { build: Some(build), device: Some(device), ..self.header.clone() };
        Ok(Recorder::create(&self.path, &header, self.selection.clone(), self.encoding)?)
    }
}
