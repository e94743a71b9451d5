//! What a checkpoint holds, independent of its name.

use crate::trace::{Checkpoint, Stage};

/// The part of a decoder that a node belongs to. Analysis branches on this and on the op, so that a graph may name its
/// checkpoints freely.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpClass {
    Embedding,
    /// The norm before attention.
    AttentionNorm,
    /// Any value from the query projection to attention.
    Query,
    /// Any value from the key projection to the key cache.
    Key,
    /// The value projection or the value cache.
    Value,
    AttentionProbs,
    Attention,
    AttentionOutput,
    /// The residual stream, after a branch has been added.
    Residual,
    /// The norm before the feed-forward block.
    FeedForwardNorm,
    /// The scores of the experts.
    Router,
    /// The routing weights.
    Routing,
    /// A hidden value of the feed-forward block.
    FeedForward,
    FeedForwardOutput,
    OutputNorm,
    Logits,
    Other,
}

impl OpClass {
    /// The class that a standard name implies. The builders use it, and so does a comparison that has no graph.
    pub fn from_standard_name(checkpoint: Checkpoint) -> Self {
        let stage = match checkpoint {
            Checkpoint::Embedding => return Self::Embedding,
            Checkpoint::OutputNorm => return Self::OutputNorm,
            Checkpoint::Logits => return Self::Logits,
            Checkpoint::Layer(_, stage) => stage,
        };
        match stage {
            Stage::AttnNorm => Self::AttentionNorm,
            Stage::AttnQ | Stage::AttnQNorm | Stage::QRope => Self::Query,
            Stage::AttnK | Stage::AttnKNorm | Stage::KRope | Stage::KCache => Self::Key,
            Stage::AttnV | Stage::VCache => Self::Value,
            Stage::AttnProbs => Self::AttentionProbs,
            Stage::Attn => Self::Attention,
            Stage::AttnOutput => Self::AttentionOutput,
            Stage::FfnInp | Stage::Out => Self::Residual,
            Stage::FfnNorm => Self::FeedForwardNorm,
            Stage::FfnRouter => Self::Router,
            Stage::FfnRouting => Self::Routing,
            Stage::FfnGate | Stage::FfnUp | Stage::FfnAct => Self::FeedForward,
            Stage::FfnDown => Self::FeedForwardOutput,
            Stage::AttnPostNorm | Stage::FfnPostNorm | Stage::Custom(_) => Self::Other,
        }
    }

    /// Returns whether the order of its columns depends on RoPE's pairing.
    pub fn is_query_or_key(self) -> bool {
        matches!(self, Self::Query | Self::Key)
    }

    /// Returns whether it precedes the attention of its layer.
    pub fn is_before_attention(self) -> bool {
        matches!(self, Self::AttentionNorm | Self::Query | Self::Key | Self::Value)
    }

    /// Returns whether it is the residual stream, or is outside the layers, as opposed to a branch.
    pub fn is_main_path(self) -> bool {
        matches!(self, Self::Embedding | Self::Residual | Self::OutputNorm | Self::Logits)
    }

    /// Returns whether, in a model with experts, its values depend directly on which experts were selected.
    pub fn depends_on_selected_experts(self) -> bool {
        matches!(self, Self::Routing | Self::FeedForward | Self::FeedForwardOutput)
    }
}
