//! Qwen2 and Qwen2.5. Their Q, K and V biases need no code here: every projection uses its bias if the file has one.

use anyhow::Result;

use super::decoder::Decoder;
use crate::graph::Pairing;
use crate::graph::builder::GraphBuilder;

pub(super) fn add_nodes(builder: &mut GraphBuilder) -> Result<()> {
    Decoder::from_metadata(builder, Pairing::Halves)?.add_nodes(builder)
}
