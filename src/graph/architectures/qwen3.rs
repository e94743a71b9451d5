//! Qwen3, the dense models.

use anyhow::Result;

use super::decoder::Decoder;
use crate::graph::Pairing;
use crate::graph::builder::GraphBuilder;

pub(super) fn add_nodes(builder: &mut GraphBuilder) -> Result<()> {
    Decoder { has_qk_norm: true, ..Decoder::from_metadata(builder, Pairing::Halves)? }.add_nodes(builder)
}
