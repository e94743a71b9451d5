//! GPT-2: LayerNorm, learned position embeddings, and an ungated feed-forward block.

use anyhow::Result;

use super::decoder::{Decoder, FeedForward};
use crate::graph::Activation;
use crate::graph::builder::GraphBuilder;

pub(super) fn add_nodes(builder: &mut GraphBuilder) -> Result<()> {
    let context_length = builder.read_count("context_length", None)?;
    let width = builder.read_count("embedding_length", None)?;
    let decoder = Decoder {
        position_table: Some(builder.read_weight("position_embd.weight", context_length, width)?),
        uses_layer_norm: true,
        activation: Activation::Gelu,
        feed_forward: FeedForward::Ungated,
        ..Decoder::new(builder.read_attention()?, None)
    };
    decoder.add_nodes(builder)
}
