//! The runtime settings of llama.cpp.

use serde::{Deserialize, Serialize};

/// The field names are written to trace headers as keys. `flash_attention` and `cache_type` have llama.cpp's defaults.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    /// The name of a ggml backend.
    pub backend: String,
    pub flash_attention: bool,
    /// The name of the KV cache's ggml type.
    pub cache_type: String,
    pub threads: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self { backend: "cpu".into(), flash_attention: true, cache_type: "f16".into(), threads: 1 }
    }
}
