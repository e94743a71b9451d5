//! Selects the builder for a model's architecture.

use anyhow::{Result, anyhow};
use strum::VariantNames;

use super::{gemma3, gpt2, llama, phi3, qwen2, qwen3, qwen3moe};
use crate::gguf::{Architecture, Gguf};
use crate::graph::Graph;
use crate::graph::builder::GraphBuilder;

/// Builds the graph of `file`, or returns the reason why the file is not supported.
pub fn build_graph(file: &Gguf) -> Result<Graph> {
    let name = file.get_architecture();
    let architecture = name.parse().map_err(|_| {
        anyhow!("architecture {name:?} has no graph; expected one of {}", Architecture::VARIANTS.join(", "))
    })?;
    let mut builder = GraphBuilder::new(file);
    match architecture {
        Architecture::Llama => llama::add_nodes(&mut builder),
        Architecture::Qwen2 => qwen2::add_nodes(&mut builder),
        Architecture::Qwen3 => qwen3::add_nodes(&mut builder),
        Architecture::Qwen3moe => qwen3moe::add_nodes(&mut builder),
        Architecture::Gemma3 => gemma3::add_nodes(&mut builder),
        Architecture::Phi3 => phi3::add_nodes(&mut builder),
        Architecture::Gpt2 => gpt2::add_nodes(&mut builder),
    }?;
    builder.into_graph()
}
