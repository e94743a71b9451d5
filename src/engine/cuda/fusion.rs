//! Partitions a graph into groups of consecutive nodes that one kernel computes in a single-token call.
//!
//! A fused kernel still writes the output of every node, so fusion is independent of the nodes' other readers and of
//! the checkpoint selection.

use std::ops::Range;

use super::weights::WeightFormat;
use crate::gguf::Weight;
use crate::graph::{Graph, NodeId, Op};

pub enum FusionGroup {
    Unfused(NodeId),
    Projection(FusedProjection),
    Attention(FusedAttention),
}

/// Linear nodes with a common input, an optional RMS norm before them, and an optional epilogue.
pub struct FusedProjection {
    pub norm: Option<NodeId>,
    pub linear_nodes: Range<NodeId>,
    /// A residual addition or a gated activation.
    pub epilogue: Option<NodeId>,
}

/// An attention node, with the per-head norms, RoPE and cache writes between it and the Q, K and V projections.
pub struct FusedAttention {
    pub query: NormRopeNodes,
    pub key: NormRopeNodes,
    pub attention: NodeId,
}

/// The optional per-head RMS norm and the RoPE of the query or the key.
pub struct NormRopeNodes {
    pub norm: Option<NodeId>,
    pub rope: NodeId,
}

/// Returns groups that cover `graph`, in node order. `fits_matvec` tests whether the matvec kernel supports a matrix.
pub fn partition_graph(graph: &Graph, fits_matvec: impl Fn(&Weight) -> bool) -> Vec<FusionGroup> {
    let mut groups = Vec::new();
    let mut start = 0;
    while start < graph.nodes.len() {
        let (last_node, group) = match (match_projection(graph, start, &fits_matvec), match_attention(graph, start)) {
            (Some(fused), _) => (fused.epilogue.unwrap_or(fused.linear_nodes.end - 1), FusionGroup::Projection(fused)),
            (_, Some(fused)) => (fused.attention, FusionGroup::Attention(fused)),
            _ => (start, FusionGroup::Unfused(start)),
        };
        groups.push(group);
        start = last_node + 1;
    }
    groups
}

/// Returns whether `op` is an RMS norm without a bias over groups of `group_size` columns.
fn is_rms_norm(op: &Op, group_size: usize) -> bool {
    matches!(op, Op::Norm { weight, bias: None, is_centered: false, .. } if weight.width == group_size)
}

fn match_projection(graph: &Graph, start: NodeId, fits_matvec: impl Fn(&Weight) -> bool) -> Option<FusedProjection> {
    let nodes = &graph.nodes;
    let start_input = *nodes[start].inputs.first()?;
    let norm = is_rms_norm(&nodes[start].op, nodes[start].width).then_some(start);
    let (first_linear, input) = norm.map_or((start, start_input), |norm| (norm + 1, norm));
    let is_fusable_linear = |&node_id: &NodeId| {
        let node = &nodes[node_id];
        matches!(&node.op, Op::Linear { weight, cap: None, .. } if fits_matvec(weight) && node.inputs == [input])
    };
    let end = (first_linear..nodes.len()).take_while(is_fusable_linear).last()? + 1;
    let get_format = |node_id: NodeId| nodes[node_id].op.get_weight().map(WeightFormat::from_weight);
    let has_epilogue = nodes.get(end).is_some_and(|node| match (&node.op, &node.inputs[..]) {
        (Op::Add, &[residual, branch]) => residual < start && branch == first_linear && end == first_linear + 1,
        (Op::Activation(_), &[gate, up]) => {
            [gate, up, end] == [first_linear, first_linear + 1, first_linear + 2] && get_format(gate) == get_format(up)
        }
        _ => false,
    });
    Some(FusedProjection { norm, linear_nodes: first_linear..end, epilogue: has_epilogue.then_some(end) })
}

fn match_attention(graph: &Graph, start: NodeId) -> Option<FusedAttention> {
    let nodes = &graph.nodes;
    let is_prologue_op = |op: &Op| matches!(op, Op::Norm { .. } | Op::Rope(_) | Op::Cache | Op::Probs(_));
    let attention = (start..nodes.len()).find(|&node_id| !is_prologue_op(&nodes[node_id].op))?;
    let (Op::Attention(shape), &[query_rope, key_cache, value_cache]) =
        (&nodes[attention].op, &nodes[attention].inputs[..])
    else {
        return None;
    };
    let match_norm_rope = |rope: NodeId| {
        let input = *nodes[rope].inputs.first()?;
        let norm = (is_rms_norm(&nodes[input].op, shape.head_size) && input >= start).then_some(input);
        let is_input_computed = norm.map_or(input, |norm| nodes[norm].inputs[0]) < start;
        matches!(&nodes[rope].op, Op::Rope(parameters) if parameters.head_size == shape.head_size && is_input_computed)
            .then_some(NormRopeNodes { norm, rope })
    };
    let query = match_norm_rope(query_rope)?;
    let key = match_norm_rope(nodes[key_cache].inputs[0])?;
    let mut fused_nodes: Vec<_> =
        [query.rope, key.rope, key_cache, value_cache].into_iter().chain(query.norm).chain(key.norm).collect();
    fused_nodes.sort_unstable();
    let prologue_nodes = (start..attention).filter(|&node_id| !matches!(nodes[node_id].op, Op::Probs(_)));
    let is_match = prologue_nodes.eq(fused_nodes) && nodes[value_cache].inputs[0] < start;
    is_match.then_some(FusedAttention { query, key, attention })
}
