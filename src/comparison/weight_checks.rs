//! Checks the weights that an engine recorded against those of the model file.

use anyhow::Result;

use super::divergence::Phase;
use super::{Attribution, ComparisonInput, Divergence, Explanation, Side, WeightFault};
use crate::fault::{DequantizationFault, HeadLayout};
use crate::gguf::{Gguf, Weight};
use crate::graph::Graph;
use crate::numerics::statistics::{compute_max_abs, compute_rms, compute_rms_difference};
use crate::numerics::tolerance::diff::compute_weight_tolerance;
use crate::trace::{Checkpoint, Position, Record, Trace};

pub struct CheckedWeight {
    pub name: String,
    pub is_wrong: bool,
}

/// Checks every recorded weight that the model has, and adds each distinct fault to `divergences`.
pub fn check_weights(
    input: &ComparisonInput,
    model: &Gguf,
    graph: &Graph,
    divergences: &mut Vec<Divergence>,
) -> Result<Vec<CheckedWeight>> {
    let mut checked_weights = Vec::new();
    for side in Side::BOTH {
        let trace = input.sides[side].trace;
        for (name, record) in trace.get_weights() {
            let Some(weight) = model.get_weight(name).filter(|weight| weight.weight_type.can_dequantize()) else {
                continue;
            };
            let fault = find_weight_fault(trace, record, weight, model, graph)?;
            checked_weights.push(CheckedWeight { name: name.clone(), is_wrong: fault.is_some() });
            let Some(fault) = fault else { continue };
            let checkpoint = graph.find_weight_reader(name).map_or(Checkpoint::Embedding, |node| node.checkpoint);
            let attribution = if trace.has_original_weights() { Attribution::Model } else { side.into() };
            let explanation = Explanation::Weight { name: name.clone(), fault };
            let divergence = Divergence::new(checkpoint, Position::default(), attribution, explanation);
            // The weight is the earlier and more direct evidence of the fault at its checkpoint.
            let is_same_fault = |listed: &mut Divergence| {
                [side.into(), Attribution::Model].contains(&listed.attribution)
                    && (listed.checkpoint, listed.get_phase()) == (checkpoint, Phase::Values)
            };
            let replaces_divergence = divergences.extract_if(.., is_same_fault).count() > 0;
            let has_same_cause = |listed: &Divergence| {
                listed.get_phase() == Phase::Input && listed.get_cause() == divergence.get_cause()
            };
            if replaces_divergence || !divergences.iter().any(has_same_cause) {
                divergences.push(Divergence { origin: record.origin.clone(), ..divergence });
            }
        }
    }
    Ok(checked_weights)
}

/// Compares `record`, the first rows of a weight as the engine loaded them, with `weight`.
fn find_weight_fault(
    trace: &Trace,
    record: &Record,
    weight: &Weight,
    model: &Gguf,
    graph: &Graph,
) -> Result<Option<WeightFault>> {
    let recorded: Vec<f64> = trace.read_values(record)?.into_iter().map(f64::from).collect();
    if record.row_count > weight.row_count || record.width != Some(weight.width) {
        let recorded_width = record.width.unwrap_or(0);
        return Ok(Some(WeightFault::WrongShape { recorded_width, row_count: weight.row_count, width: weight.width }));
    }
    let matches_record = |values: &[f32]| {
        let rows = values.chunks(weight.width).take(record.row_count);
        let expected: Vec<f64> = rows.flat_map(|row| &row[..record.value_count]).map(|&value| value.into()).collect();
        let rms = compute_rms(&expected);
        let quantization_step = if trace.has_original_weights() {
            let compute_step = weight.weight_type.create_step_function();
            compute_step(rms as f32, compute_max_abs(values)).into()
        } else {
            0.0
        };
        compute_rms_difference(&expected, &recorded)
            <= compute_weight_tolerance(rms, record.print_precision.get_max_error(rms), quantization_step)
    };
    if matches_record(&weight.dequantize_rows(0..record.row_count)) {
        return Ok(None);
    }
    if recorded.iter().all(|&value| value == recorded[0]) {
        return Ok(Some(WeightFault::Constant { value: recorded[0] }));
    }
    let values = weight.dequantize_all();
    // Either layout of Q and K is correct with the matching RoPE pairing, which the replay checks.
    if let Some(rope) = graph.find_first_rope()
        && (weight.name.contains("attn_q.") || weight.name.contains("attn_k."))
    {
        let other_layout = HeadLayout::from_pairing(rope.pairing).get_opposite();
        let mut rows: Vec<&[f32]> = values.chunks(if weight.row_count == 1 { 1 } else { weight.width }).collect();
        rows.chunks_exact_mut(rope.head_size).for_each(|head| other_layout.permute_head(head));
        if matches_record(&rows.concat()) {
            return Ok(None);
        }
    }
    let value_count = record.row_count * weight.width;
    for fault in DequantizationFault::COMMON.into_iter().filter(|fault| fault.applies_to(weight.weight_type)) {
        let mut misread = vec![0.0; value_count];
        fault.read_rows(weight, 0..record.row_count, &mut misread);
        if matches_record(&misread) {
            return Ok(Some(WeightFault::Dequantization { weight_type: weight.weight_type.to_string(), fault }));
        }
    }
    let mut same_width_weights = model.iter_weights().filter(|other| {
        other.width == weight.width && other.row_count >= record.row_count && other.weight_type.can_dequantize()
    });
    if let Some(other) = same_width_weights.find(|other| matches_record(&other.dequantize_rows(0..record.row_count))) {
        return Ok(Some(WeightFault::OtherTensor { name: other.name.to_string() }));
    }
    let matches_values =
        |get_value: &dyn Fn(usize) -> f32| matches_record(&Vec::from_iter((0..value_count).map(get_value)));
    let is_transposed = matches_values(&|i| values[i % weight.width * weight.row_count + i / weight.width])
        || matches_values(&|i| values[i % weight.row_count * weight.width + i / weight.row_count]);
    Ok(Some(if is_transposed {
        WeightFault::Transposed
    } else if matches_values(&|i| values[i] + 1.0) {
        WeightFault::OffsetByOne
    } else {
        WeightFault::Unexplained
    }))
}
