//! Applies a fault kind to a node.

use std::collections::HashMap;

use super::{FaultKind, WeightSource};
use crate::graph::{Experts, Graph, Node, NodeId, Op, Pairing};
use crate::trace::Checkpoint;

/// A node with a fault.
#[derive(Clone, Debug)]
pub struct RewrittenNode {
    /// The node, with any parameters or inputs that the fault changes.
    pub node: Node,
    /// The fault, if no parameters or inputs express it. `engine/cpu/faults.rs` evaluates these.
    pub kernel_fault: Option<FaultKind>,
}

/// A graph with injected faults, or with none.
#[derive(Clone, Debug)]
pub struct FaultyGraph {
    pub graph: Graph,
    pub kernel_faults: HashMap<NodeId, FaultKind>,
}

impl From<Graph> for FaultyGraph {
    fn from(graph: Graph) -> Self {
        Self { graph, kernel_faults: HashMap::new() }
    }
}

impl FaultyGraph {
    /// Applies to each node the fault that `select_fault` returns for it. Returns `None` if no fault applies to any node.
    pub fn new(graph: &Graph, select_fault: impl Fn(&Node) -> Option<FaultKind>) -> Option<Self> {
        let mut faulty_graph = None;
        for (node_id, node) in graph.nodes.iter().enumerate() {
            let Some(rewritten) = select_fault(node).and_then(|kind| rewrite_node(&kind, graph, node_id)) else {
                continue;
            };
            let faulty_graph = faulty_graph.get_or_insert_with(|| Self::from(graph.clone()));
            faulty_graph.graph.nodes[node_id] = rewritten.node;
            faulty_graph.kernel_faults.extend(rewritten.kernel_fault.map(|kind| (node_id, kind)));
        }
        faulty_graph
    }
}

/// Returns node `node_id` of `graph` with the fault `kind`, or `None` if that node cannot have it.
pub fn rewrite_node(kind: &FaultKind, graph: &Graph, node_id: NodeId) -> Option<RewrittenNode> {
    let mut node = graph.nodes[node_id].clone();
    if is_kernel_fault(kind, &node) {
        return Some(RewrittenNode { node, kernel_fault: Some(kind.clone()) });
    }
    match (kind, &mut node.op) {
        (FaultKind::RopePairing, Op::Rope(rope)) => {
            rope.pairing = if rope.pairing == Pairing::Adjacent { Pairing::Halves } else { Pairing::Adjacent };
        }
        (FaultKind::RopeBase(base), Op::Rope(rope)) => rope.base = *base as f32,
        (FaultKind::RopeScale(divisor), Op::Rope(rope)) => *rope = rope.divide_frequencies(|_, _| *divisor),
        (FaultKind::RopeFactorsIgnored, Op::Rope(rope)) if rope.factors.is_some() => {
            rope.factors = None;
            rope.magnitude = 1.0;
        }
        (FaultKind::RopeShortFactors, Op::Rope(rope)) => rope.factors = Some(rope.short_factors.take()?),
        (FaultKind::RopeLlama3Scaling(factor), Op::Rope(rope)) => *rope = rope.apply_llama3_scaling(*factor),
        (&FaultKind::RopeDimensions(n_rot), Op::Rope(rope))
            if n_rot != rope.n_rot && (2..=rope.head_size).contains(&n_rot) && n_rot.is_multiple_of(2) =>
        {
            rope.n_rot = n_rot;
        }
        (FaultKind::BiasMissing, Op::Linear { bias: bias @ Some(_), .. } | Op::Norm { bias: bias @ Some(_), .. }) => {
            *bias = None;
        }
        (FaultKind::SoftCapMissing, Op::Linear { cap: cap @ Some(_), .. }) => *cap = None,
        (FaultKind::PositionEmbeddingMissing, Op::Embed { positions: table @ Some(_), .. }) => *table = None,
        (FaultKind::NormCentering, Op::Norm { is_centered, .. }) => *is_centered = !*is_centered,
        (FaultKind::SlidingWindow(window), Op::Attention(attention) | Op::Probs(attention))
            if *window != attention.window =>
        {
            attention.window = *window;
        }
        (FaultKind::Activation(faulty), Op::Activation(activation)) if faulty != activation => *activation = *faulty,
        (FaultKind::FewerExperts(count), Op::Route(route)) if (1..route.used_count).contains(count) => {
            route.used_count = *count
        }
        (FaultKind::RenormalizationMissing, Op::Route(route)) => route.is_renormalized = false,
        (FaultKind::WrongWeight { source, includes_bias }, op) => {
            let source_id = find_weight_source(*source, graph, node.checkpoint)?;
            replace_weight(op, &graph.nodes[source_id].op, *includes_bias)?;
        }
        (FaultKind::NormEpsilon(faulty), Op::Norm { epsilon, .. }) => *epsilon = *faulty as f32,
        (FaultKind::AttentionScale(scale), Op::Attention(attention) | Op::Probs(attention)) => attention.scale = *scale,
        (FaultKind::KeysAndValuesSwapped, Op::Attention(_)) => node.inputs.swap(1, 2),
        (FaultKind::KeysCachedBeforeRope, Op::Cache)
            if let Node { op: Op::Rope(_), inputs, .. } = &graph.nodes[node.inputs[0]] =>
        {
            node.inputs.clone_from(inputs);
        }
        (FaultKind::PartialTileDropped(tile_size), op) => {
            let term_count = op.get_weight()?.width / tile_size * tile_size;
            return rewrite_node(&FaultKind::TruncatedSum(term_count), graph, node_id);
        }
        (FaultKind::GateUpSwapped, Op::Activation(_)) if node.inputs.len() == 2 => node.inputs.swap(0, 1),
        (FaultKind::ResidualAfterNorm, Op::Add) => {
            let skip = node.inputs[0];
            node.inputs[0] = (skip..node_id).find(|&reader| graph.nodes[reader].inputs == [skip])?;
        }
        _ => return None,
    }
    Some(RewrittenNode { node, kernel_fault: None })
}

/// Returns whether `kind` applies to `node`, and changes its kernel as opposed to its parameters or inputs.
fn is_kernel_fault(kind: &FaultKind, node: &Node) -> bool {
    use FaultKind::*;
    match (kind, &node.op) {
        (OutputScale(_) | OutputRounding(_), op) => !matches!(op, Op::Probs(_)),
        (UnwrittenColumns(columns), op) => columns.end <= node.width && !matches!(op, Op::Probs(_)),
        (RopePositions(_) | RopeAnglePrecision(..), Op::Rope(_)) => true,
        (RopePairLimit(pair_count), Op::Rope(rope)) => 2 * pair_count < rope.n_rot,
        (HeadPermutation { .. }, Op::Linear { .. }) => node.class.is_query_or_key(),
        (WeightTransposed, Op::Linear { .. } | Op::Embed { .. } | Op::Experts(_)) => true,
        (
            Dequantization(fault),
            Op::Linear { weight, .. } | Op::Embed { weight, .. } | Op::Experts(Experts { weight, .. }),
        ) => fault.applies_to(weight.weight_type),
        (
            TruncatedSum(term_count),
            Op::Linear { weight, .. } | Op::Norm { weight, .. } | Op::Experts(Experts { weight, .. }),
        ) => (1..weight.width).contains(term_count),
        (
            EpsilonOutsideRoot | NormWeightOffset(_) | NormWeightMissing | NormalizationMissing | NormSkipped,
            Op::Norm { .. },
        ) => true,
        (KvHeadsTiled, Op::Attention(attention) | Op::Probs(attention)) => {
            (2..attention.head_count).contains(&attention.kv_head_count)
        }
        (KvHeadZero, Op::Attention(attention) | Op::Probs(attention)) => attention.kv_head_count > 1,
        (KeySelection(_) | SoftmaxSumLimit(_), Op::Attention(_) | Op::Probs(_)) => true,
        (ResidualScale(_), Op::Add) => true,
        _ => false,
    }
}

/// Gives `op` the weight of `source`, and its bias if `includes_bias`. Returns `None` unless that is a different weight of
/// the same shape.
fn replace_weight(op: &mut Op, source: &Op, includes_bias: bool) -> Option<()> {
    let (weight, bias) = match op {
        Op::Linear { weight, bias, .. } | Op::Norm { weight, bias, .. } => (weight, Some(bias)),
        Op::Experts(experts) => (&mut experts.weight, None),
        _ => return None,
    };
    let replacement = source.get_weight()?;
    if (replacement.row_count, replacement.width) != (weight.row_count, weight.width)
        || replacement.get_key() == weight.get_key()
    {
        return None;
    }
    *weight = replacement.clone();
    if includes_bias {
        *bias? = Some(source.get_bias()?.clone());
    }
    Some(())
}

fn find_weight_source(source: WeightSource, graph: &Graph, faulty_checkpoint: Checkpoint) -> Option<NodeId> {
    let layer_count = graph.count_layers();
    graph.find_node(match (source, faulty_checkpoint) {
        (WeightSource::Layer(layer), Checkpoint::Layer(_, stage)) => Checkpoint::Layer(layer, stage),
        (WeightSource::LayerOffset(offset), Checkpoint::Layer(layer, stage)) => {
            Checkpoint::Layer((layer as i32 + offset).rem_euclid(layer_count as i32) as u32, stage)
        }
        (WeightSource::Stage(stage), _) => {
            Checkpoint::Layer(faulty_checkpoint.get_layer().unwrap_or(layer_count - 1), stage)
        }
        (WeightSource::Embedding, Checkpoint::Logits) => Checkpoint::Embedding,
        _ => return None,
    })
}
