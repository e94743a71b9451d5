//! The trace header: metadata about the engine and the model.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The optional fields of a trace's first line.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[cfg_attr(feature = "harness", derive(schemars::JsonSchema))]
pub struct Header {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub engine: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub build: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// `SCHEME:HEX`. Two hashes are compared only if their schemes are equal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model_hash: Option<String>,
    /// The ggml type names of the model's weight matrices.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub weight_types: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weights: Option<Weights>,
    /// Whether the engine is the implementation that the GGUF was converted from. If so, a divergence is attributed to
    /// the GGUF.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub defines_model: bool,
    /// Whether the engine is the llama.cpp linked into llama-parity, running on the CPU.
    #[serde(rename = "pinned", skip_serializing_if = "std::ops::Not::not")]
    pub is_pinned: bool,
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub settings: Map<String, Value>,
}

impl Header {
    /// Returns the ggml type name that the header declares for the KV cache.
    pub fn get_cache_type(&self) -> Option<&str> {
        self.settings.get("cache_type")?.as_str()
    }

    /// Derives `is_pinned` for traces from release 0.1.0, which identify the pinned llama.cpp only in `build`.
    pub(super) fn migrate_fields(mut self) -> Self {
        let has_pinned_suffix = |build: &str| build.starts_with("llama.cpp ") && build.ends_with("(pinned)");
        self.is_pinned |= self.build.as_deref().is_some_and(has_pinned_suffix);
        self
    }
}

/// The weights that an engine loaded instead of the GGUF.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[cfg_attr(feature = "harness", derive(schemars::JsonSchema))]
pub enum Weights {
    /// The unquantized weights that the GGUF was converted from.
    Original,
}
