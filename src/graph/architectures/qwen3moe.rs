//! Qwen3 with a mixture of experts in every layer.

use anyhow::{Result, ensure};

use super::decoder::{Decoder, ExpertShape, FeedForward};
use crate::graph::Pairing;
use crate::graph::builder::GraphBuilder;

pub(super) fn add_nodes(builder: &mut GraphBuilder) -> Result<()> {
    let expert_count = builder.read_count("expert_count", None)?;
    let used_count = builder.read_count("expert_used_count", None)?;
    ensure!(used_count <= expert_count, "expert_used_count ({used_count}) exceeds expert_count ({expert_count})");
    let default_ffn_width =
        builder.read_optional_count("feed_forward_length")?.map(|total_width| total_width / used_count);
    let ffn_width = builder.read_count("expert_feed_forward_length", default_ffn_width)?;
    let feed_forward = FeedForward::Experts(ExpertShape { expert_count, used_count, ffn_width });
    Decoder { has_qk_norm: true, feed_forward, ..Decoder::from_metadata(builder, Pairing::Halves)? }.add_nodes(builder)
}
