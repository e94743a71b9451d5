//! Fault injection: applies a typical fault of a cause to the built-in engine.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use strum::VariantArray;

use super::{
    Cause, DequantizationFault, FaultKind, FaultyGraph, HeadLayout, KeySelectionFault, PositionFault, RoundedAngleTerm,
    ScaleSource, WeightSource,
};
use crate::graph::{Activation, Graph, Node, Op};
use crate::trace::{Dtype, Stage};

/// The argument of `--inject`: `CAUSE` or `CAUSE@LAYER`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Injection {
    pub cause: Cause,
    /// The only faulty layer, or `None` for all layers.
    pub layer: Option<u32>,
}

/// The causes that are no rewrite of the graph.
const NON_INJECTABLE_CAUSES: [Cause; 5] =
    [Cause::Tokens, Cause::Sampling, Cause::Detokenizer, Cause::StaleBuffer, Cause::Unknown];

impl Injection {
    pub fn apply_to_graph(self, graph: &Graph) -> Result<FaultyGraph> {
        let layer_count = graph.count_layers();
        ensure!(
            self.layer.is_none_or(|layer| layer < layer_count),
            "cannot inject {self}: the model has {layer_count} layers, numbered from 0"
        );
        FaultyGraph::new(graph, |node| self.select_fault(graph, node))
            .with_context(|| format!("cannot inject {self}: it applies to no op of this model"))
    }

    /// Returns the fault for `node`. It has an effect only if it applies to the node's op.
    fn select_fault(self, graph: &Graph, node: &Node) -> Option<FaultKind> {
        if self.layer.is_some() && self.layer != node.checkpoint.get_layer() {
            return None;
        }
        let head_size = graph.iter_attentions().next()?.head_size;
        Some(match (self.cause, node.checkpoint.get_stage()?, &node.op) {
            (Cause::RopePairing, ..) => FaultKind::RopePairing,
            (Cause::RopeBase, _, Op::Rope(rope)) => FaultKind::RopeBase(if rope.base == 1e4 { 1e6 } else { 1e4 }),
            (Cause::RopeScale, ..) => FaultKind::RopeScale(2.0),
            (Cause::RopePosition, ..) => FaultKind::RopePositions(PositionFault::RestartPerCall),
            (Cause::RopeMissing, ..) => FaultKind::RopePairLimit(0),
            (Cause::QkPermutation, ..) => {
                let layout = HeadLayout::from_pairing(graph.find_first_rope()?.pairing).get_opposite();
                FaultKind::HeadPermutation { layout, head_size }
            }
            (Cause::BiasMissing, _, Op::Linear { .. }) => FaultKind::BiasMissing,
            (Cause::WeightTransposed, Stage::AttnQ, _) => FaultKind::WeightTransposed,
            (Cause::WrongWeight, Stage::FfnUp, _) => {
                FaultKind::WrongWeight { source: WeightSource::LayerOffset(1), includes_bias: false }
            }
            (Cause::Dequantization, Stage::FfnDown, _) => {
                FaultKind::Dequantization(DequantizationFault::WrongScale(ScaleSource::FirstBlock))
            }
            (Cause::TailDropped, Stage::FfnDown, op) => FaultKind::TruncatedSum((op.get_weight()?.width - 1) / 64 * 64),
            (Cause::UnwrittenOutput, Stage::Attn, _) => FaultKind::UnwrittenColumns(node.width - head_size..node.width),
            (Cause::NormEpsilon, _, Op::Norm { epsilon, .. }) => {
                FaultKind::NormEpsilon(if *epsilon == 1e-5 { 1e-6 } else { 1e-5 })
            }
            (Cause::NormOffset, ..) => FaultKind::NormWeightOffset(1.0),
            (Cause::NormKind, ..) => FaultKind::NormCentering,
            (Cause::OpSkipped, Stage::FfnNorm, _) => FaultKind::NormSkipped,
            (Cause::OutputScale, Stage::FfnDown, _) => FaultKind::OutputScale(1.25),
            (Cause::GqaMapping, ..) => FaultKind::KvHeadsTiled,
            (Cause::AttentionScale, _, Op::Attention(attention) | Op::Probs(attention)) => {
                FaultKind::AttentionScale(attention.scale / 2.0)
            }
            (Cause::AttentionMask, ..) => FaultKind::KeySelection(KeySelectionFault::NoCausalMask),
            (Cause::KvCache, ..) => FaultKind::KeySelection(KeySelectionFault::HistoryIgnored),
            (Cause::Softmax, ..) => FaultKind::SoftmaxSumLimit(0),
            (Cause::GateUpSwapped, ..) => FaultKind::GateUpSwapped,
            (Cause::Activation, _, Op::Activation(Activation::Gelu)) => FaultKind::Activation(Activation::Silu),
            (Cause::Activation, _, Op::Activation(_)) => FaultKind::Activation(Activation::Gelu),
            (Cause::Routing, ..) => FaultKind::RenormalizationMissing,
            (Cause::Residual, Stage::FfnInp, _) => FaultKind::ResidualScale(0.0),
            (Cause::Precision, ..) => FaultKind::RopeAnglePrecision(Dtype::Bf16, RoundedAngleTerm::All),
            (Cause::NonFinite, Stage::FfnDown, _) => FaultKind::OutputScale(f64::NAN),
            _ => return None,
        })
    }
}

impl FromStr for Injection {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, layer) = text.split_once('@').map_or((text, None), |(name, layer)| (name, Some(layer)));
        let is_injectable = |cause: &Cause| !NON_INJECTABLE_CAUSES.contains(cause);
        let cause = name.parse().ok().filter(is_injectable).ok_or_else(|| {
            let causes = Cause::VARIANTS.iter().copied().filter(is_injectable).join(", ");
            format!("the causes that can be injected are {causes}")
        })?;
        let layer = layer.map(str::parse).transpose().map_err(|_| "expected a layer index after the @")?;
        Ok(Self { cause, layer })
    }
}

impl fmt::Display for Injection {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.cause)?;
        self.layer.map_or(Ok(()), |layer| write!(f, "@{layer}"))
    }
}
