//! Maps the nodes of llama.cpp's graph to checkpoints.
//!
//! Node names are not unique and change between releases, so a node that has a weight is identified by that weight.

use std::collections::BTreeMap;
use std::ops::Range;

use super::shim::Tensor;
use crate::graph::{Graph, Op};
use crate::trace::{Checkpoint, Stage};

/// For each GGUF tensor name, the checkpoints in the output of the node that applies it, with their column ranges.
/// It is empty for a model with no graph.
pub(super) type WeightCheckpoints = BTreeMap<String, Vec<(String, Range<usize>)>>;

const ALL_COLUMNS: Range<usize> = 0..usize::MAX;

/// The meaning of a tensor's axes, innermost first.
#[derive(Clone)]
pub(super) enum Layout<'t> {
    /// `[column, token]` or `[column, head, token]`. The range selects the checkpoint's columns.
    Tokens(Range<usize>),
    /// `[column, slot, token]`. `expert_ids` gives the expert in each slot.
    ExpertSlots { expert_ids: Tensor<'t> },
    /// `[slot, token]`. `expert_ids` gives the expert in each slot.
    RoutingWeights { expert_ids: Tensor<'t>, expert_count: usize },
    /// `[key, token, head]`.
    AttentionProbs,
    /// `[column, position, head]`.
    Cache,
    /// `[position, column, head]`.
    TransposedCache,
}

/// The tensor that contains a checkpoint's values.
pub(super) struct CheckpointTensor<'t> {
    pub checkpoint: Checkpoint,
    pub tensor: Tensor<'t>,
    pub layout: Layout<'t>,
}

/// Maps the last tensor that each node of a layer applies, its bias or else its weight, to the node's checkpoint.
pub(super) fn map_weights_to_checkpoints(graph: &Graph) -> WeightCheckpoints {
    let mut weight_checkpoints = WeightCheckpoints::new();
    for node in graph.nodes.iter().filter(|node| node.checkpoint.get_layer().is_some()) {
        let Some(weight) = node.op.get_bias().or(node.op.get_weight()) else { continue };
        let columns = if matches!(node.op, Op::Linear { .. }) {
            weight.slice_start..weight.slice_start + node.width
        } else {
            ALL_COLUMNS
        };
        weight_checkpoints.entry(weight.name.to_string()).or_default().push((node.checkpoint.to_string(), columns));
    }
    weight_checkpoints
}

/// Lists the checkpoints that are readable once `node` is computed, from its output or from its sources.
pub(super) fn list_checkpoint_tensors<'t>(
    node: Tensor<'t>,
    weight_checkpoints: &WeightCheckpoints,
) -> Vec<CheckpointTensor<'t>> {
    let weight = match node.get_op() {
        "MUL_MAT" | "MUL_MAT_ID" => node.get_source(0),
        "MUL" | "ADD" => node.get_source(1),
        _ => None,
    };
    let weight_name = weight.map_or("", |weight| weight.get_name());
    let mut tensors = Vec::from_iter(match_node_input(node, weight_name));
    for (checkpoint_name, columns) in weight_checkpoints.get(weight_name).into_iter().flatten() {
        let expert_ids = if node.get_op() == "MUL_MAT_ID" { node.get_source(2) } else { None };
        let layout = match expert_ids {
            // `ffn_down` is the weighted sum of the experts' outputs, which a later node computes.
            Some(_) if weight_name.contains("ffn_down") => continue,
            Some(expert_ids) => Layout::ExpertSlots { expert_ids },
            None => Layout::Tokens(columns.clone()),
        };
        if let Ok(checkpoint) = checkpoint_name.parse() {
            tensors.push(CheckpointTensor { checkpoint, tensor: node, layout });
        }
    }
    tensors.extend(match_node_name(node));
    let match_cache_source = |index, value_layout| match_cache_view(node.get_source(index)?, value_layout);
    match node.get_op() {
        "FLASH_ATTN_EXT" => {
            tensors.extend(match_cache_source(1, Layout::Cache));
            tensors.extend(match_cache_source(2, Layout::Cache));
        }
        "MUL_MAT" => tensors.extend(match_cache_source(0, Layout::TransposedCache)),
        _ => {}
    }
    if weight_checkpoints.is_empty() {
        // Without a graph, only the checkpoints that every architecture has are recorded.
        tensors.retain(|tensor| tensor.checkpoint.is_layer_boundary());
    }
    tensors
}

/// Matches the input of the node that applies `weight_name`. The input's own name varies between architectures.
fn match_node_input<'t>(node: Tensor<'t>, weight_name: &str) -> Option<CheckpointTensor<'t>> {
    let (layer, weight_stem) = weight_name.strip_prefix("blk.")?.strip_suffix(".weight")?.split_once('.')?;
    let layer = layer.parse().ok()?;
    let to_checkpoint = |stage| Checkpoint::Layer(layer, stage);
    // A norm is two nodes: MUL(NORM(input), weight).
    let get_norm_input = || node.get_source(0)?.get_source(0);
    let mut layout = Layout::Tokens(ALL_COLUMNS);
    let (checkpoint, tensor) = match (node.get_op(), weight_stem) {
        ("MUL", "attn_norm") if layer == 0 => (Checkpoint::Embedding, get_norm_input()?),
        ("MUL", "ffn_norm") => (to_checkpoint(Stage::FfnInp), get_norm_input()?),
        ("MUL_MAT", "attn_output") => (to_checkpoint(Stage::Attn), node.get_source(1)?),
        ("MUL_MAT", "ffn_down") => (to_checkpoint(Stage::FfnAct), node.get_source(1)?),
        ("MUL_MAT_ID", "ffn_down_exps") => {
            layout = Layout::ExpertSlots { expert_ids: node.get_source(2)? };
            (to_checkpoint(Stage::FfnAct), node.get_source(1)?)
        }
        _ => return None,
    };
    Some(CheckpointTensor { checkpoint, tensor, layout })
}

/// Matches the output of `node` by the node's name.
fn match_node_name(node: Tensor<'_>) -> Option<CheckpointTensor<'_>> {
    if node.get_name() == "result_norm" {
        let layout = Layout::Tokens(ALL_COLUMNS);
        return Some(CheckpointTensor { checkpoint: Checkpoint::OutputNorm, tensor: node, layout });
    }
    let (stem, layer) = node.get_name().rsplit_once('-')?;
    let (stage, layout) = match (stem, node.get_op()) {
        ("Qcur", "ROPE") => (Stage::QRope, Layout::Tokens(ALL_COLUMNS)),
        ("Kcur", "ROPE") => (Stage::KRope, Layout::Tokens(ALL_COLUMNS)),
        ("kq_soft_max", "SOFT_MAX") => (Stage::AttnProbs, Layout::AttentionProbs),
        ("ffn_moe_weights_norm", "DIV") => {
            // The dividend is RESHAPE(GET_ROWS(probabilities, expert_ids)).
            let get_rows_node = node.get_source(0)?.get_source(0)?;
            let expert_ids = get_rows_node.get_source(1)?;
            let expert_count = get_rows_node.get_source(0)?.get_shape()[1];
            (Stage::FfnRouting, Layout::RoutingWeights { expert_ids, expert_count })
        }
        ("ffn_moe_out", _) => (Stage::FfnDown, Layout::Tokens(ALL_COLUMNS)),
        ("l_out", _) => (Stage::Out, Layout::Tokens(ALL_COLUMNS)),
        _ => return None,
    };
    Some(CheckpointTensor { checkpoint: Checkpoint::Layer(layer.parse().ok()?, stage), tensor: node, layout })
}

/// Matches a view of a layer's K or V cache. `value_layout` is the layout of the V cache.
fn match_cache_view<'t>(tensor: Tensor<'t>, value_layout: Layout<'t>) -> Option<CheckpointTensor<'t>> {
    let (kind, layer) = tensor.get_name().strip_prefix("cache_")?.split(' ').next()?.split_once("_l")?;
    let (stage, layout) = match kind {
        "k" => (Stage::KCache, Layout::Cache),
        "v" => (Stage::VCache, value_layout),
        _ => return None,
    };
    Some(CheckpointTensor { checkpoint: Checkpoint::Layer(layer.parse().ok()?, stage), tensor, layout })
}
