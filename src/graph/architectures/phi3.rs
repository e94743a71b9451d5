//! Phi-3 and Phi-4: fused projections, optional partial RoPE, and optional LongRoPE factors.

use anyhow::Result;

use super::decoder::{Decoder, FeedForward};
use crate::graph::builder::GraphBuilder;
use crate::graph::{Pairing, Rope};

pub(super) fn add_nodes(builder: &mut GraphBuilder) -> Result<()> {
    // llama.cpp ignores the sliding window, whose size is unreliable in converted files. This marks the key as used.
    builder.read_optional_count("attention.sliding_window")?;
    let attention = builder.read_attention()?;
    let rope = builder.read_rope(attention.head_size, Pairing::Halves)?;
    let long_rope = builder.apply_rope_factors("rope_factors_long.weight", &rope)?;
    let original_context_length = builder.read_original_context_length()?;
    let short_rope = builder.apply_rope_factors("rope_factors_short.weight", &rope)?.unwrap_or(rope);
    let long_factors = long_rope.and_then(|rope| rope.factors).map(|factors| (original_context_length, factors));
    let rope = Rope { long_factors, ..short_rope };
    Decoder { feed_forward: FeedForward::FusedGated, ..Decoder::new(attention, Some(rope)) }.add_nodes(builder)
}
