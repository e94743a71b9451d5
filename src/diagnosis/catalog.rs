//! The fault hypotheses to test on a part of the graph.

use std::collections::{BTreeMap, HashSet};

use super::parameter_fit::ParametricFault;
use crate::fault::{
    CacheSlot, DequantizationFault, Fault, FaultKind, HeadLayout, KeySelectionFault, PositionFault, RoundedAngleTerm,
    WeightSource, rewrite_node,
};
use crate::graph::{Activation, Attention, Experts, Graph, Node, NodeId, Op, OpClass, Rope};
use crate::numerics::tolerance::hypothesis::{
    MAX_WINDOW_DELAY, MIN_EPSILON_RELATIVE_CHANGE, MIN_FACTOR_CHANGE_ROUNDOFF_COUNT, MIN_ROPE_RELATIVE_CHANGE,
    MIN_ZERO_POINT_CHANGE,
};
use crate::replay::LocalError;
use crate::trace::{CheckpointKind, Dtype};

/// A subset of the catalog. `Subtle`, `Common` and `Rare` are disjoint.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tier {
    /// The few most frequent faults, each in every op that can have it.
    Likely,
    /// Faults whose error can be within tolerance.
    Subtle,
    Common,
    /// Faults with many variants to test.
    Rare,
}

pub enum HypothesisKind {
    Fixed(FaultKind),
    Fitted(ParametricFault),
}

pub struct Hypothesis {
    pub kind: HypothesisKind,
    pub nodes: Vec<NodeId>,
}

/// The tile sizes of kernels.
const TILE_SIZES: [usize; 9] = [4, 8, 16, 32, 64, 128, 256, 512, 1024];

/// Lists the hypotheses of `tier` that apply to `region`, a list of nodes: in the nodes that usually share code, and then in
/// the nodes of each checkpoint kind.
///
/// Of two hypotheses that give the same values, the earlier is the simpler explanation.
pub fn list_hypotheses(graph: &Graph, local_error: &LocalError, region: &[NodeId], tier: Tier) -> Vec<Hypothesis> {
    let first_failing_position = local_error.iter_failing_rows().next().map_or(0, |row| row.position);
    let has_passing_rows = local_error.rows.iter().any(|row| !row.is_failing && row.position > 0);
    let mut hypotheses = Vec::new();
    let mut listed_keys = HashSet::new();
    for node_set in list_node_sets(graph, region) {
        let Some(&last_id) = node_set.last() else { continue };
        let context =
            CatalogContext { graph, node: &graph.nodes[last_id], region, first_failing_position, has_passing_rows };
        for kind in context.list_kinds(tier) {
            let example = match &kind {
                HypothesisKind::Fixed(kind) => kind.clone(),
                HypothesisKind::Fitted(parametric) => parametric.create_example(),
            };
            let (nodes, rewritten): (Vec<_>, Vec<_>) =
                node_set.iter().filter_map(|&node_id| Some((node_id, rewrite_node(&example, graph, node_id)?))).unzip();
            let key = if tier == Tier::Likely { format!("{example:?}") } else { format!("{rewritten:?}") };
            if !nodes.is_empty() && listed_keys.insert(key) {
                hypotheses.push(Hypothesis { kind, nodes });
            }
        }
    }
    hypotheses
}

/// Lists the sets of nodes in `region` that one line of an engine's source may compute.
fn list_node_sets(graph: &Graph, region: &[NodeId]) -> Vec<Vec<NodeId>> {
    let predicates: [fn(&Node) -> bool; 9] = [
        |node| matches!(node.op, Op::Rope(_)),
        |node| matches!(node.op, Op::Norm { .. }),
        |node| node.op.get_matrix().is_some(),
        |node| node.op.get_matrix().is_some() || matches!(node.op, Op::Embed { .. }),
        |node| matches!(node.op, Op::Add),
        |node| matches!(node.class, OpClass::AttentionNorm | OpClass::FeedForwardNorm),
        |node| node.class.is_query_or_key() && matches!(node.op, Op::Norm { .. }),
        |node| node.class.is_query_or_key() && matches!(node.op, Op::Linear { .. }),
        |node| matches!(node.class, OpClass::AttentionOutput | OpClass::FeedForwardOutput),
    ];
    let mut nodes_by_kind = BTreeMap::<CheckpointKind, Vec<NodeId>>::new();
    for &node_id in region {
        nodes_by_kind.entry(graph.get_kind(node_id)).or_default().push(node_id);
    }
    let shared_sets =
        predicates.map(|is_member| region.iter().copied().filter(|&id| is_member(&graph.nodes[id])).collect());
    shared_sets.into_iter().chain(nodes_by_kind.into_values()).collect()
}

/// Returns `fault` as it would be in `region`: in the nodes of the same kinds, or else in all that can have it.
pub fn transfer_fault(fault: &Fault, graph: &Graph, region: &[NodeId]) -> Option<Fault> {
    let applicable: Vec<_> =
        region.iter().copied().filter(|&node_id| rewrite_node(&fault.kind, graph, node_id).is_some()).collect();
    let has_faulty_kind =
        |&node_id: &NodeId| fault.nodes.iter().any(|&id| graph.get_kind(id) == graph.get_kind(node_id));
    let same_kind: Vec<_> = applicable.iter().copied().filter(has_faulty_kind).collect();
    let nodes = if same_kind.is_empty() { applicable } else { same_kind };
    (!nodes.is_empty()).then(|| Fault { nodes, ..fault.clone() })
}

struct CatalogContext<'a> {
    graph: &'a Graph,
    /// One of the nodes that the hypotheses are for.
    node: &'a Node,
    region: &'a [NodeId],
    first_failing_position: usize,
    has_passing_rows: bool,
}

impl CatalogContext<'_> {
    fn list_kinds(&self, tier: Tier) -> Vec<HypothesisKind> {
        let (fixed, fitted) = match tier {
            Tier::Likely => (self.list_likely_faults(), Vec::new()),
            Tier::Subtle => (self.list_subtle_faults(), self.list_parametric_faults()),
            Tier::Common => (self.list_common_faults(), Vec::new()),
            Tier::Rare => (self.list_rare_faults(), Vec::new()),
        };
        fixed.into_iter().map(HypothesisKind::Fixed).chain(fitted.into_iter().map(HypothesisKind::Fitted)).collect()
    }

    /// Returns whether this node is observed only through attention scores, the product of Q and K.
    fn is_observed_through_scores(&self) -> bool {
        self.node.class.is_query_or_key() && self.has_attention()
    }

    fn has_attention(&self) -> bool {
        self.region.iter().any(|&node_id| matches!(self.graph.nodes[node_id].op, Op::Attention(_) | Op::Probs(_)))
    }

    fn is_single_op(&self) -> bool {
        self.region.len() == 1
    }

    fn list_parametric_faults(&self) -> Vec<ParametricFault> {
        const ROPE_BASES: [f64; 8] = [1e2, 1e3, 1e4, 5e4, 1e5, 5e5, 1e6, 1e7];
        const ROPE_SCALES: [f64; 6] = [0.25, 0.5, 2.0, 4.0, 8.0, 32.0];
        const EPSILONS: [f64; 2] = [0.0, 1e-3];
        const EPSILON_STEP: f64 = 1e-6;
        const ZERO_POINT_STEP: f64 = 0.1;
        let min_factor_change = MIN_FACTOR_CHANGE_ROUNDOFF_COUNT * Dtype::F32.get_unit_roundoff();
        let mut faults = match &self.node.op {
            Op::Rope(rope) => vec![
                ParametricFault::new_logarithmic(
                    FaultKind::RopeBase,
                    rope.base.into(),
                    &ROPE_BASES,
                    MIN_ROPE_RELATIVE_CHANGE,
                ),
                ParametricFault::new_logarithmic(FaultKind::RopeScale, 1.0, &ROPE_SCALES, MIN_ROPE_RELATIVE_CHANGE),
            ],
            Op::Norm { epsilon, .. } => {
                let epsilon = f64::from(*epsilon);
                let min_change = MIN_EPSILON_RELATIVE_CHANGE * epsilon;
                vec![ParametricFault::new_offset(FaultKind::NormEpsilon, epsilon, &EPSILONS, EPSILON_STEP, min_change)]
            }
            &Op::Attention(Attention { scale, .. }) | &Op::Probs(Attention { scale, .. }) => {
                let scales = [1.0, 2.0 * scale, scale / 2.0, scale.powi(2)];
                vec![ParametricFault::new_logarithmic(FaultKind::AttentionScale, scale, &scales, min_factor_change)]
            }
            Op::Linear { .. } | Op::Embed { .. } | Op::Experts(_) => {
                let create_kind = |offset| FaultKind::Dequantization(DequantizationFault::ZeroPoint(offset));
                vec![ParametricFault::new_offset(create_kind, 0.0, &[], ZERO_POINT_STEP, MIN_ZERO_POINT_CHANGE)]
            }
            _ => Vec::new(),
        };
        // Through the scores, a factor on Q or K is the same as another attention scale.
        if !self.is_observed_through_scores() {
            faults.push(ParametricFault::new_factor(FaultKind::OutputScale, min_factor_change));
        }
        faults
    }

    fn list_likely_faults(&self) -> Vec<FaultKind> {
        match &self.node.op {
            Op::Rope(rope) => {
                let bases = [1e4, 5e5, 1e6].into_iter().filter(|&base| base != f64::from(rope.base));
                [FaultKind::RopePairing, FaultKind::RopeFactorsIgnored]
                    .into_iter()
                    .chain(bases.map(FaultKind::RopeBase))
                    .collect()
            }
            Op::Norm { .. } => vec![FaultKind::NormWeightOffset(1.0)],
            Op::Linear { .. } => {
                let permutation = self.graph.find_first_rope().map(|rope| FaultKind::HeadPermutation {
                    layout: HeadLayout::from_pairing(rope.pairing).get_opposite(),
                    head_size: rope.head_size,
                });
                permutation.into_iter().chain([FaultKind::BiasMissing]).collect()
            }
            Op::Attention(_) => vec![
                FaultKind::KvHeadsTiled,
                FaultKind::AttentionScale(1.0),
                FaultKind::SlidingWindow(None),
                FaultKind::KeySelection(KeySelectionFault::NoCausalMask),
            ],
            Op::Activation(_) => vec![
                FaultKind::GateUpSwapped,
                FaultKind::Activation(Activation::Gelu),
                FaultKind::Activation(Activation::Silu),
            ],
            Op::Route(_) => vec![FaultKind::RenormalizationMissing],
            _ => Vec::new(),
        }
    }

    fn list_subtle_faults(&self) -> Vec<FaultKind> {
        match &self.node.op {
            Op::Rope(_) => {
                let mut faults = vec![
                    FaultKind::RopeFactorsIgnored,
                    FaultKind::RopeShortFactors,
                    FaultKind::RopeLlama3Scaling(8.0),
                    FaultKind::RopeLlama3Scaling(32.0),
                ];
                for dtype in [Dtype::Bf16, Dtype::F16] {
                    let terms = [RoundedAngleTerm::All, RoundedAngleTerm::Product, RoundedAngleTerm::Frequency];
                    faults.extend(terms.map(|term| FaultKind::RopeAnglePrecision(dtype, term)));
                }
                faults
            }
            Op::Norm { .. } => vec![FaultKind::EpsilonOutsideRoot, FaultKind::BiasMissing],
            Op::Linear { weight, .. } => {
                vec![FaultKind::BiasMissing, FaultKind::SoftCapMissing, FaultKind::TruncatedSum(weight.width - 1)]
            }
            Op::Activation(_) => {
                [Activation::Silu, Activation::Gelu, Activation::QuickGelu].map(FaultKind::Activation).into()
            }
            _ => Vec::new(),
        }
    }

    fn list_common_faults(&self) -> Vec<FaultKind> {
        let width = self.node.width;
        let mut faults = match &self.node.op {
            Op::Rope(rope) => self.list_common_rope_faults(rope),
            Op::Norm { .. } => vec![
                FaultKind::NormSkipped,
                FaultKind::NormWeightOffset(1.0),
                FaultKind::NormWeightOffset(-1.0),
                FaultKind::NormWeightMissing,
                FaultKind::NormalizationMissing,
                FaultKind::NormCentering,
            ],
            Op::Linear { .. } | Op::Embed { .. } | Op::Experts(_) => self.list_weight_read_faults(),
            Op::Route(route) => {
                (1..route.used_count).map(FaultKind::FewerExperts).chain([FaultKind::RenormalizationMissing]).collect()
            }
            Op::Attention(attention) | Op::Probs(attention) => self.list_common_attention_faults(attention),
            // Unless the keys were recorded after RoPE, this is the same as omitting RoPE.
            Op::Cache if !self.region.contains(&self.node.inputs[0]) => vec![FaultKind::KeysCachedBeforeRope],
            Op::Cache => Vec::new(),
            Op::Add => vec![FaultKind::ResidualScale(0.0), FaultKind::ResidualScale(2.0), FaultKind::ResidualAfterNorm],
            Op::Activation(_) => {
                let activations = [Activation::Relu, Activation::Sigmoid, Activation::Identity];
                [FaultKind::GateUpSwapped].into_iter().chain(activations.map(FaultKind::Activation)).collect()
            }
        };
        let layer_sources = [
            WeightSource::Layer(0),
            WeightSource::LayerOffset(-1),
            WeightSource::LayerOffset(1),
            WeightSource::Layer(self.graph.count_layers() - 1),
            WeightSource::Embedding,
        ];
        let stage_sources = self.graph.list_stages().into_iter().map(WeightSource::Stage);
        faults.extend(layer_sources.into_iter().chain(stage_sources).flat_map(list_wrong_weight_faults));
        faults.extend(TILE_SIZES.map(FaultKind::PartialTileDropped));
        // An unwritten last head can tie with a dropped last tile in the next matmul, so both are in this tier.
        if let Op::Attention(attention) = &self.node.op {
            faults.push(FaultKind::UnwrittenColumns(width - attention.head_size..width));
        }
        if !self.is_observed_through_scores() {
            faults.push(FaultKind::UnwrittenColumns(0..width));
        }
        faults
    }

    fn list_common_rope_faults(&self, rope: &Rope) -> Vec<FaultKind> {
        // These two are identical in decode steps. If RoPE is correct in other rows, the position is the likelier fault.
        let restart = FaultKind::RopePositions(PositionFault::RestartPerCall);
        let omitted = FaultKind::RopePairLimit(0);
        let mut faults = vec![FaultKind::RopePairing];
        faults.extend(if self.has_passing_rows { [restart, omitted] } else { [omitted, restart] });
        let position_faults = [
            PositionFault::Offset(1),
            PositionFault::Offset(-1),
            PositionFault::CallStart,
            PositionFault::FrozenAfterPrefill(0),
            PositionFault::FrozenAfterPrefill(1),
        ];
        faults.extend(position_faults.map(FaultKind::RopePositions));
        faults.extend([1, 2, 4].into_iter().flat_map(|divisor| list_partial_rope_faults(rope.head_size / divisor)));
        faults
    }

    fn list_common_attention_faults(&self, attention: &Attention) -> Vec<FaultKind> {
        let mut key_faults = vec![
            KeySelectionFault::NoCausalMask,
            KeySelectionFault::MaskOffset(1),
            KeySelectionFault::MaskOffset(-1),
            KeySelectionFault::MaskIgnoresCache,
            KeySelectionFault::HistoryIgnored,
            KeySelectionFault::HistoryZeroed,
        ];
        for is_decode_only in [false, true] {
            let slots = [CacheSlot::Offset(1), CacheSlot::Offset(-1), CacheSlot::FromZero, CacheSlot::NotWritten];
            key_faults.extend(slots.map(|slot| KeySelectionFault::WrongCacheSlot { slot, is_decode_only }));
        }
        let mut faults = vec![FaultKind::KvHeadsTiled, FaultKind::KvHeadZero, FaultKind::KeysAndValuesSwapped];
        faults.extend(key_faults.into_iter().map(FaultKind::KeySelection));
        for size in self.first_failing_position.saturating_sub(MAX_WINDOW_DELAY).max(1)..=self.first_failing_position {
            faults.extend([
                FaultKind::SlidingWindow(Some(size)),
                FaultKind::KeySelection(KeySelectionFault::KeyLimit(size)),
            ]);
        }
        faults.extend([None, attention.window.map(|size| size + 1)].map(FaultKind::SlidingWindow));
        faults.extend([0, self.first_failing_position].map(FaultKind::SoftmaxSumLimit));
        faults
    }

    fn list_weight_read_faults(&self) -> Vec<FaultKind> {
        // Through later ops, swapped f16 and bf16 resemble any other output that is nearly zero.
        let is_distinguishable = |&fault: &_| fault != DequantizationFault::F16Bf16Swapped || self.is_single_op();
        let mut faults: Vec<_> =
            DequantizationFault::COMMON.into_iter().filter(is_distinguishable).map(FaultKind::Dequantization).collect();
        faults.extend([FaultKind::WeightTransposed, FaultKind::PositionEmbeddingMissing]);
        if let Some(&Rope { pairing, head_size, .. }) = self.graph.find_first_rope() {
            let layout = HeadLayout::from_pairing(pairing);
            faults.push(FaultKind::HeadPermutation { layout: layout.get_opposite(), head_size });
            // Through the scores, the inverse permutation is the same as the other pairing of RoPE.
            if !self.has_attention() {
                faults.push(FaultKind::HeadPermutation { layout, head_size });
            }
        }
        faults
    }

    fn list_rare_faults(&self) -> Vec<FaultKind> {
        const MAX_SINGLE_OP_POSITION_OFFSET: isize = 64;
        const MAX_MULTI_OP_POSITION_OFFSET: isize = 8;
        let mut faults = Vec::new();
        match &self.node.op {
            Op::Rope(rope) => {
                let max_offset =
                    if self.is_single_op() { MAX_SINGLE_OP_POSITION_OFFSET } else { MAX_MULTI_OP_POSITION_OFFSET };
                let offsets = (-max_offset..=max_offset).filter(|offset| offset.abs() > 1).map(PositionFault::Offset);
                faults.extend(offsets.chain(TILE_SIZES.map(PositionFault::Modulo)).map(FaultKind::RopePositions));
                faults.extend((1..8).flat_map(|eighths| list_partial_rope_faults(rope.head_size * eighths / 8)));
            }
            Op::Attention(_) | Op::Probs(_) => {
                faults.extend(TILE_SIZES.map(|size| FaultKind::SlidingWindow(Some(size))));
                for size in TILE_SIZES {
                    let key_faults = [KeySelectionFault::KeyLimit(size), KeySelectionFault::PartialTileDropped(size)];
                    faults.extend(key_faults.map(FaultKind::KeySelection));
                }
                faults.extend(TILE_SIZES.map(FaultKind::SoftmaxSumLimit));
            }
            Op::Linear { weight, .. } | Op::Norm { weight, .. } | Op::Experts(Experts { weight, .. }) => {
                let dropped_counts = TILE_SIZES.into_iter().chain([1, 2, weight.width / 2]);
                faults.extend(
                    dropped_counts.filter_map(|count| weight.width.checked_sub(count)).map(FaultKind::TruncatedSum),
                );
                if self.is_single_op() {
                    faults.extend(
                        (0..self.graph.count_layers()).map(WeightSource::Layer).flat_map(list_wrong_weight_faults),
                    );
                }
            }
            _ => {}
        }
        if self.is_single_op() {
            faults.extend((2..Dtype::Bf16.get_significand_bits()).map(FaultKind::OutputRounding));
        } else {
            // In a single op, the pattern detector finds zeros without a hypothesis.
            faults.extend(self.list_unwritten_column_faults());
        }
        faults
    }

    fn list_unwritten_column_faults(&self) -> Vec<FaultKind> {
        let width = self.node.width;
        let tile_sizes = TILE_SIZES.into_iter().chain([1, width / 2]).filter(|&size| size < width);
        let tail_starts =
            tile_sizes.flat_map(|size| [width - size, width - width % size]).filter(|&start| start < width);
        let mut ranges: Vec<_> = tail_starts.map(|start| start..width).collect();
        if let Op::Attention(Attention { head_size, .. }) = self.node.op {
            ranges.extend((0..width).step_by(head_size).map(|start| start..start + head_size));
        }
        ranges.into_iter().map(FaultKind::UnwrittenColumns).collect()
    }
}

fn list_wrong_weight_faults(source: WeightSource) -> [FaultKind; 2] {
    [false, true].map(|includes_bias| FaultKind::WrongWeight { source, includes_bias })
}

/// The two ways of rotating only `n_rot` dimensions: with their own frequencies, or with those of the entire head.
fn list_partial_rope_faults(n_rot: usize) -> [FaultKind; 2] {
    [FaultKind::RopeDimensions(n_rot), FaultKind::RopePairLimit(n_rot / 2)]
}
