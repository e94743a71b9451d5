//! Rejects traces that were made with different models.

use anyhow::Result;

use crate::graph::{Model, Op};
use crate::numerics::tolerance::tokens::MIN_LOGIT_WIDTH_PERCENT;
use crate::trace::{Checkpoint, Record, Trace};

/// Returns the hash of the GGUF that the engine loaded, if the header has one.
fn get_model_hash(trace: &Trace) -> Option<&str> {
    if trace.has_original_weights() { None } else { trace.get_header()?.model_hash.as_deref() }
}

/// Returns whether two hashes have the same scheme and different values.
fn is_hash_mismatch(a: &str, b: &str) -> bool {
    let [a_scheme, b_scheme] = [a, b].map(|hash| hash.split_once(':').map(|(scheme, _)| scheme));
    a_scheme == b_scheme && !a.eq_ignore_ascii_case(b)
}

/// Returns whether rows of these widths can come from one model.
fn are_widths_compatible(checkpoint: Checkpoint, a: usize, b: usize) -> bool {
    a == b || (checkpoint == Checkpoint::Logits && 100 * a.min(b) >= MIN_LOGIT_WIDTH_PERCENT * a.max(b))
}

pub fn check_trace_against_model(trace: &Trace, model: &Model) -> Result<()> {
    let model_name = &model.display_name;
    if let Some(trace_hash) = get_model_hash(trace)
        && is_hash_mismatch(trace_hash, model.get_hash())
    {
        let message = format!(
            "model_hash mismatch: expected {} (from {model_name}), found {trace_hash} in the trace header",
            model.get_hash()
        );
        return Err(trace.create_header_error(message).into());
    }
    let Ok(graph) = model.get_graph() else { return Ok(()) };
    let layer_count = graph.count_layers();
    for checkpoint in trace.iter_checkpoints() {
        let node = graph.find_node(checkpoint).map(|node_id| &graph.nodes[node_id]);
        for record in trace.get_records(checkpoint) {
            let expected_width =
                node.map(
                    |node| if matches!(node.op, Op::Probs(_)) { node.width * record.get_end().pos } else { node.width },
                );
            let message = match record.width.zip(expected_width) {
                _ if checkpoint.get_layer().is_some_and(|layer| layer >= layer_count) => {
                    format!("{checkpoint} is not in {model_name}, which has {layer_count} layers, numbered from 0")
                }
                Some((width, expected))
                    if width != expected && record.row_count == 1 && width.is_multiple_of(expected) =>
                {
                    format!(
                        "{checkpoint} has one row of {width} values, and the model's rows have {expected}; a shape is [rows, width], with no batch dimension"
                    )
                }
                Some((width, expected)) if width > expected || !are_widths_compatible(checkpoint, width, expected) => {
                    format!(
                        "{checkpoint} width mismatch: expected {expected} (from {model_name}), found {width}; the trace is of another model, or its shape is wrong"
                    )
                }
                _ => continue,
            };
            return Err(trace.create_record_error(record, message).into());
        }
    }
    Ok(())
}

pub(super) fn check_model_hashes([candidate, reference]: [&Trace; 2]) -> Result<()> {
    if let (Some(candidate_hash), Some(reference_hash)) = (get_model_hash(candidate), get_model_hash(reference))
        && is_hash_mismatch(candidate_hash, reference_hash)
    {
        let message = format!(
            "model_hash mismatch: expected {reference_hash} (from {}), found {candidate_hash} in the trace header",
            reference.get_path().display()
        );
        return Err(candidate.create_header_error(message).into());
    }
    Ok(())
}

pub(super) fn check_record_widths(
    candidate_trace: &Trace,
    checkpoint: Checkpoint,
    [candidate, reference]: [&Record; 2],
) -> Result<()> {
    // A row of attention weights grows with the key count, so there the head counts must agree.
    let count_keys = |record: &Record| if checkpoint.is_ragged() { record.get_end().pos } else { 1 };
    if let (Some(width), Some(expected)) = (candidate.width, reference.width)
        && !are_widths_compatible(checkpoint, width / count_keys(candidate), expected / count_keys(reference))
    {
        let message = format!(
            "{checkpoint} width mismatch: expected {expected} (from the reference), found {width}; the traces are of different models"
        );
        return Err(candidate_trace.create_record_error(candidate, message).into());
    }
    Ok(())
}
