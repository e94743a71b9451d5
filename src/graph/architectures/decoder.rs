//! The pre-norm transformer decoder, which each architecture configures.

use anyhow::Result;

use crate::gguf::Weight;
use crate::graph::builder::GraphBuilder;
use crate::graph::{Activation, Attention, Experts, NodeId, Op, Pairing, Rope, Route};
use crate::trace::{Checkpoint, Stage};

pub(super) struct Decoder {
    pub embedding_scale: f64,
    /// The learned position embeddings.
    pub position_table: Option<Weight>,
    /// Layer `i` uses element `i % attention_pattern.len()`.
    pub attention_pattern: Vec<(Attention, Option<Rope>)>,
    /// Whether the norms are LayerNorm instead of RMS norm.
    pub uses_layer_norm: bool,
    /// Whether each head of Q and K is normalized before RoPE.
    pub has_qk_norm: bool,
    /// Whether the output of each branch is normalized before the residual addition.
    pub has_post_norms: bool,
    pub activation: Activation,
    pub feed_forward: FeedForward,
    pub logit_cap: Option<f64>,
}

#[derive(Clone, Copy)]
pub(super) enum FeedForward {
    Ungated,
    Gated,
    /// `ffn_up.weight` contains the rows of the gate projection, followed by those of the up projection.
    FusedGated,
    Experts(ExpertShape),
}

#[derive(Clone, Copy)]
pub(super) struct ExpertShape {
    pub expert_count: usize,
    /// The number of experts per token.
    pub used_count: usize,
    pub ffn_width: usize,
}

impl Decoder {
    /// Creates a decoder with RMS norms, SwiGLU, and the same `attention` and `rope` in every layer.
    pub fn new(attention: Attention, rope: Option<Rope>) -> Self {
        Self {
            embedding_scale: 1.0,
            position_table: None,
            attention_pattern: vec![(attention, rope)],
            uses_layer_norm: false,
            has_qk_norm: false,
            has_post_norms: false,
            activation: Activation::Silu,
            feed_forward: FeedForward::Gated,
            logit_cap: None,
        }
    }

    /// Like [`Self::new`], with the attention and RoPE parameters from the model's metadata.
    pub fn from_metadata(builder: &mut GraphBuilder, pairing: Pairing) -> Result<Self> {
        let attention = builder.read_attention()?;
        Ok(Self::new(attention, Some(builder.read_rope(attention.head_size, pairing)?)))
    }

    /// Adds every node, from the embedding to the logits.
    pub fn add_nodes(&self, builder: &mut GraphBuilder) -> Result<()> {
        let mut residual = builder.add_embedding(self.embedding_scale, self.position_table.clone())?;
        let layers = 0..builder.read_layer_count()? as u32;
        for (layer, (attention, rope)) in layers.zip(self.attention_pattern.iter().cycle()) {
            let to_checkpoint = |stage| Checkpoint::Layer(layer, stage);
            let attn_norm = self.add_norm(builder, to_checkpoint(Stage::AttnNorm), residual)?;
            let attn = self.add_attention(builder, layer, *attention, rope.as_ref(), attn_norm)?;
            let attn_output =
                builder.add_linear(to_checkpoint(Stage::AttnOutput), attn, builder.get_width(residual))?;
            let attn_branch = self.add_post_norm(builder, to_checkpoint(Stage::AttnPostNorm), attn_output)?;
            residual = builder.add_node(to_checkpoint(Stage::FfnInp), Op::Add, &[residual, attn_branch]);

            let ffn_norm = self.add_norm(builder, to_checkpoint(Stage::FfnNorm), residual)?;
            let ffn_down = self.add_feed_forward(builder, layer, ffn_norm)?;
            let ffn_branch = self.add_post_norm(builder, to_checkpoint(Stage::FfnPostNorm), ffn_down)?;
            residual = builder.add_node(to_checkpoint(Stage::Out), Op::Add, &[residual, ffn_branch]);
        }
        let output_norm = self.add_norm(builder, Checkpoint::OutputNorm, residual)?;
        builder.add_logits(output_norm, self.logit_cap)?;
        Ok(())
    }

    fn add_norm(&self, builder: &mut GraphBuilder, checkpoint: Checkpoint, input: NodeId) -> Result<NodeId> {
        builder.add_norm(checkpoint, input, builder.get_width(input), self.uses_layer_norm)
    }

    /// Returns `input` unchanged if the decoder has no post-norms.
    fn add_post_norm(&self, builder: &mut GraphBuilder, checkpoint: Checkpoint, input: NodeId) -> Result<NodeId> {
        if self.has_post_norms { self.add_norm(builder, checkpoint, input) } else { Ok(input) }
    }

    fn add_attention(
        &self,
        builder: &mut GraphBuilder,
        layer: u32,
        attention: Attention,
        rope: Option<&Rope>,
        input: NodeId,
    ) -> Result<NodeId> {
        let to_checkpoint = |stage| Checkpoint::Layer(layer, stage);
        let Attention { head_count, kv_head_count, head_size, .. } = attention;
        let projections = [
            (to_checkpoint(Stage::AttnQ), head_count * head_size),
            (to_checkpoint(Stage::AttnK), kv_head_count * head_size),
            (to_checkpoint(Stage::AttnV), kv_head_count * head_size),
        ];
        let fused_stem = format!("blk.{layer}.attn_qkv");
        let [mut query, mut key, value] = if builder.has_tensor(&format!("{fused_stem}.weight")) {
            builder.add_fused_linear(&fused_stem, input, projections)?
        } else {
            let [query, key, value] =
                projections.map(|(checkpoint, width)| builder.add_linear(checkpoint, input, width));
            [query?, key?, value?]
        };
        if self.has_qk_norm {
            query = builder.add_norm(to_checkpoint(Stage::AttnQNorm), query, head_size, false)?;
            key = builder.add_norm(to_checkpoint(Stage::AttnKNorm), key, head_size, false)?;
        }
        if let Some(rope) = rope {
            query = builder.add_node(to_checkpoint(Stage::QRope), Op::Rope(rope.clone()), &[query]);
            key = builder.add_node(to_checkpoint(Stage::KRope), Op::Rope(rope.clone()), &[key]);
        }
        let k_cache = builder.add_node(to_checkpoint(Stage::KCache), Op::Cache, &[key]);
        let v_cache = builder.add_node(to_checkpoint(Stage::VCache), Op::Cache, &[value]);
        builder.add_node_with_width(
            to_checkpoint(Stage::AttnProbs),
            Op::Probs(attention),
            &[query, k_cache],
            head_count,
        );
        Ok(builder.add_node(to_checkpoint(Stage::Attn), Op::Attention(attention), &[query, k_cache, v_cache]))
    }

    fn add_feed_forward(&self, builder: &mut GraphBuilder, layer: u32, input: NodeId) -> Result<NodeId> {
        let to_checkpoint = |stage| Checkpoint::Layer(layer, stage);
        let gate = to_checkpoint(Stage::FfnGate);
        let up = to_checkpoint(Stage::FfnUp);
        let read_ffn_width = |builder: &mut GraphBuilder| builder.read_count("feed_forward_length", None);
        let activation_inputs = match self.feed_forward {
            FeedForward::Experts(shape) => return self.add_experts(builder, layer, shape, input),
            FeedForward::Ungated => {
                let ffn_width = read_ffn_width(builder)?;
                vec![builder.add_linear(up, input, ffn_width)?]
            }
            FeedForward::Gated => {
                let ffn_width = read_ffn_width(builder)?;
                vec![builder.add_linear(gate, input, ffn_width)?, builder.add_linear(up, input, ffn_width)?]
            }
            FeedForward::FusedGated => {
                let ffn_width = read_ffn_width(builder)?;
                builder.add_fused_linear(&up.to_string(), input, [(gate, ffn_width), (up, ffn_width)])?.into()
            }
        };
        let ffn_act =
            builder.add_node(to_checkpoint(Stage::FfnAct), Op::Activation(self.activation), &activation_inputs);
        builder.add_linear(to_checkpoint(Stage::FfnDown), ffn_act, builder.get_width(input))
    }

    fn add_experts(&self, builder: &mut GraphBuilder, layer: u32, shape: ExpertShape, input: NodeId) -> Result<NodeId> {
        let to_checkpoint = |stage| Checkpoint::Layer(layer, stage);
        let ExpertShape { expert_count, used_count, ffn_width } = shape;
        let width = builder.get_width(input);
        let scores = builder.add_linear(to_checkpoint(Stage::FfnRouter), input, expert_count)?;
        let route = Op::Route(Route { used_count, is_renormalized: true });
        let routing_weights = builder.add_node(to_checkpoint(Stage::FfnRouting), route, &[scores]);
        let add_projection = |builder: &mut GraphBuilder, stage, input| {
            let checkpoint = to_checkpoint(stage);
            // The gate and up projections output one slot per used expert. The down projection sums the slots.
            let sums_slots = stage == Stage::FfnDown;
            let (row_count, column_count) = if sums_slots { (width, ffn_width) } else { (ffn_width, width) };
            let slot_count = if sums_slots { 1 } else { used_count };
            let weight =
                builder.read_weight(&format!("{checkpoint}_exps.weight"), expert_count * row_count, column_count)?;
            let op = Op::Experts(Experts { weight, expert_count, used_count, sums_slots });
            anyhow::Ok(builder.add_node_with_width(checkpoint, op, &[input, routing_weights], slot_count * row_count))
        };
        let gate = add_projection(builder, Stage::FfnGate, input)?;
        let up = add_projection(builder, Stage::FfnUp, input)?;
        let ffn_act = builder.add_node(to_checkpoint(Stage::FfnAct), Op::Activation(self.activation), &[gate, up]);
        add_projection(builder, Stage::FfnDown, ffn_act)
    }
}
