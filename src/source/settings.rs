//! The parameters of an engine run.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::engine::cuda::CaptureMode;
use crate::fault::Injection;
use crate::llama_cpp;
use crate::trace::{Encoding, Selection};

/// The settings of all engines. An engine ignores the fields that do not apply to it.
#[derive(Clone, Debug)]
pub struct EngineSettings {
    pub fault: Option<Injection>,
    pub capture: CaptureMode,
    /// `None` enables flash attention unless `attn_probs` is recorded.
    pub flash_attention: Option<bool>,
    pub cache_type: String,
    pub timeout: Option<Duration>,
    /// The working directory of a `cmd:` engine. `None` is that of this process.
    pub working_directory: Option<PathBuf>,
}

impl Default for EngineSettings {
    fn default() -> Self {
        Self {
            fault: None,
            capture: CaptureMode::default(),
            flash_attention: None,
            cache_type: llama_cpp::Settings::default().cache_type,
            timeout: None,
            working_directory: None,
        }
    }
}

/// The path, checkpoint selection and encoding of a trace to write.
#[derive(Clone, Copy)]
pub struct TraceOutput<'a> {
    pub path: &'a Path,
    pub selection: &'a Selection,
    pub encoding: Encoding,
}
