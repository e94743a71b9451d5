//! Llama 1 to 3, Mistral and SmolLM. The GGUF converter permutes the rows of Q and K, so RoPE pairs adjacent values.

use anyhow::Result;

use super::decoder::Decoder;
use crate::graph::Pairing;
use crate::graph::builder::GraphBuilder;

pub(super) fn add_nodes(builder: &mut GraphBuilder) -> Result<()> {
    let attention = builder.read_attention()?;
    let rope = builder.read_rope(attention.head_size, Pairing::Adjacent)?;
    let rope = builder.apply_rope_factors("rope_freqs.weight", &rope)?.unwrap_or(rope);
    Decoder::new(attention, Some(rope)).add_nodes(builder)
}
