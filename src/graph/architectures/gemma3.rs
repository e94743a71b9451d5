//! Gemma 3, text only. The GGUF converter has already added 1 to the norm weights.

use anyhow::Result;

use super::decoder::Decoder;
use crate::graph::builder::GraphBuilder;
use crate::graph::{Activation, Attention, Pairing, Rope};

/// The 27B model scales attention scores by `1 / sqrt(width / head_count)`. Only its layer count identifies it.
const GEMMA3_27B_LAYER_COUNT: usize = 62;

pub(super) fn add_nodes(builder: &mut GraphBuilder) -> Result<()> {
    let mut attention = builder.read_attention()?;
    let width = builder.read_count("embedding_length", None)?;
    let layer_count = builder.read_layer_count()?;
    if layer_count == GEMMA3_27B_LAYER_COUNT {
        attention.scale = ((width / attention.head_count) as f64).sqrt().recip();
    }
    let global_rope = builder.read_rope(attention.head_size, Pairing::Halves)?;
    // All but the last layer of each period have a sliding window, and an unscaled RoPE with a separate base.
    let window = builder.read_optional_count("attention.sliding_window")?;
    let period = builder.read_count("attention.sliding_window_pattern", Some(6))?;
    let sliding_rope = Rope {
        base: builder.read_float("rope.freq_base_swa", Some(10_000.0))?,
        magnitude: builder.read_float("rope.scaling.attn_factor", Some(1.0))?.into(),
        factors: None,
        ..global_rope.clone()
    };
    let sliding_layer_count = if window.is_some() { (period - 1).min(layer_count) } else { 0 };
    let mut attention_pattern = vec![(Attention { window, ..attention }, Some(sliding_rope)); sliding_layer_count];
    attention_pattern.push((attention, Some(global_rope)));
    let logit_cap = f64::from(builder.read_float("final_logit_softcapping", Some(0.0))?);
    let decoder = Decoder {
        embedding_scale: (width as f64).sqrt(),
        attention_pattern,
        has_qk_norm: true,
        has_post_norms: true,
        activation: Activation::Gelu,
        logit_cap: (logit_cap > 0.0).then_some(logit_cap),
        ..Decoder::new(attention, None)
    };
    decoder.add_nodes(builder)
}
