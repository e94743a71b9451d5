//! Evaluates ops with kernel faults: the fault kinds that no parameters or inputs express.

use super::ops::{OpArguments, apply_bias_and_cap, evaluate_op, evaluate_with_reader};
use crate::fault::{FaultKind, RoundedAngleTerm};
use crate::graph::{Attention, Experts, Op};
use crate::numerics::kernels::attention::compute_attention;
use crate::numerics::kernels::elementwise::map_pairs;
use crate::numerics::kernels::experts::project_by_experts;
use crate::numerics::kernels::norm::{compute_mean_square, compute_norm_divisor, normalize_groups};
use crate::numerics::kernels::rope::rotate_heads;
use crate::numerics::kernels::softmax::{apply_partial_softmax, apply_softmax, mask_scores};
use crate::numerics::rounding::round_to_bits;
use crate::numerics::{Matrix, Real};

/// Evaluates `op` with a kernel fault that applies to it, or correctly if `fault` is `None`.
pub fn evaluate_with_fault<T: Real>(op: &Op, fault: Option<&FaultKind>, arguments: OpArguments<T>) -> Matrix<T> {
    use FaultKind::*;
    let Some(fault) = fault else { return evaluate_op(op, arguments) };
    let OpArguments { inputs, positions, calls, rounding, .. } = arguments;
    match (fault, op) {
        (RopePositions(_) | RopePairLimit(_) | RopeAnglePrecision(..), Op::Rope(rope)) => {
            let compute_angle = |position: usize, pair: usize, frequency: f64| match *fault {
                RopePositions(fault) => fault.map_position(position, calls) * frequency,
                RopePairLimit(pair_count) if pair >= pair_count => 0.0,
                RopeAnglePrecision(dtype, term) => {
                    compute_rounded_angle(position as f64, frequency, dtype.get_significand_bits(), term)
                }
                _ => position as f64 * frequency,
            };
            rotate_heads(rope, inputs[0], positions, compute_angle, rounding)
        }
        (WeightTransposed, Op::Linear { weight, .. } | Op::Embed { weight, .. }) => {
            let stored = weight.dequantize_all();
            let read_transposed = |rows: std::ops::Range<usize>, buffer: &mut [f32]| {
                for column in 0..weight.width {
                    let source = &stored[column * weight.row_count..][rows.clone()];
                    buffer[column..].iter_mut().step_by(weight.width).zip(source).for_each(|(to, from)| *to = *from);
                }
            };
            evaluate_with_reader(op, &read_transposed, arguments)
        }
        (Dequantization(fault), Op::Linear { weight, .. } | Op::Embed { weight, .. }) => {
            evaluate_with_reader(op, &|rows, buffer| fault.read_rows(weight, rows, buffer), arguments)
        }
        (TruncatedSum(term_count), Op::Linear { .. }) => {
            let mut input = inputs[0].clone();
            input.iter_rows_mut().for_each(|row| row[*term_count..].fill(T::zero()));
            evaluate_op(op, OpArguments { inputs: &[&input], ..arguments })
        }
        (NormSkipped, _) => inputs[0].clone(),
        (
            TruncatedSum(_) | EpsilonOutsideRoot | NormWeightOffset(_) | NormWeightMissing | NormalizationMissing,
            Op::Norm { weight, epsilon, is_centered, .. },
        ) => {
            let weights = T::widen_from_f32(&weight.dequantize_all()).into_iter().map(|weight| match fault {
                NormWeightOffset(offset) => weight + T::from_f64(*offset),
                NormWeightMissing => T::one(),
                _ => weight,
            });
            let epsilon = T::from_f64((*epsilon).into());
            let compute_divisor = |group: &[T]| match fault {
                TruncatedSum(term_count) => (compute_mean_square(&group[..*term_count], group.len()) + epsilon).sqrt(),
                EpsilonOutsideRoot => compute_mean_square(group, group.len()).sqrt() + epsilon,
                NormalizationMissing => T::one(),
                _ => compute_norm_divisor(group, epsilon),
            };
            let output = normalize_groups(inputs[0], weights.collect(), *is_centered, compute_divisor, rounding);
            apply_bias_and_cap(op, output, rounding)
        }
        (
            KvHeadsTiled | KvHeadZero | SoftmaxSumLimit(_) | KeySelection(_),
            Op::Attention(attention) | Op::Probs(attention),
        ) => evaluate_faulty_attention(attention, fault, arguments),
        (_, Op::Experts(experts)) => evaluate_experts(experts, Some(fault), arguments, evaluate_with_fault),
        (ResidualScale(scale), _) => {
            map_pairs(inputs[0], inputs[1], |skip, branch| skip * T::from_f64(*scale) + branch)
        }
        _ => apply_output_fault(fault, evaluate_op(op, arguments)),
    }
}

/// Evaluates `experts`, with `evaluate_projection` for each expert. That receives `fault` if it is inside a projection.
pub fn evaluate_experts<T: Real>(
    experts: &Experts,
    fault: Option<&FaultKind>,
    arguments: OpArguments<T>,
    evaluate_projection: impl Fn(&Op, Option<&FaultKind>, OpArguments<T>) -> Matrix<T>,
) -> Matrix<T> {
    let projection_fault = fault.filter(|fault| {
        matches!(fault, FaultKind::WeightTransposed | FaultKind::Dequantization(_) | FaultKind::TruncatedSum(_))
    });
    let project = |weight, rows: &Matrix<T>| {
        evaluate_projection(&Op::new_linear(weight), projection_fault, OpArguments { inputs: &[rows], ..arguments })
    };
    let output = project_by_experts(experts, arguments.inputs[0], arguments.inputs[1], project, arguments.rounding);
    match fault {
        Some(fault) if projection_fault.is_none() => apply_output_fault(fault, output),
        _ => output,
    }
}

/// Applies a fault that changes only the output of an op.
fn apply_output_fault<T: Real>(fault: &FaultKind, mut output: Matrix<T>) -> Matrix<T> {
    match fault {
        FaultKind::OutputScale(scale) => output.values.iter_mut().for_each(|value| *value *= T::from_f64(*scale)),
        FaultKind::OutputRounding(bit_count) => {
            for value in &mut output.values {
                *value = T::from_f64(round_to_bits(value.to_f64().unwrap_or(f64::NAN), *bit_count));
            }
        }
        FaultKind::UnwrittenColumns(columns) => {
            output.iter_rows_mut().for_each(|row| row[columns.clone()].fill(T::zero()));
        }
        FaultKind::HeadPermutation { layout, head_size } => {
            output.values.chunks_exact_mut(*head_size).for_each(|head| layout.permute_head(head));
        }
        _ => unreachable!("{fault:?} is not a kernel fault of this op"),
    }
    output
}

fn compute_rounded_angle(position: f64, frequency: f64, bit_count: u32, term: RoundedAngleTerm) -> f64 {
    let round_term = |value| round_to_bits(value, bit_count);
    match term {
        RoundedAngleTerm::Product => round_term(position * frequency),
        RoundedAngleTerm::Frequency => position * round_term(frequency),
        RoundedAngleTerm::All => round_term(round_term(position) * round_term(frequency)),
    }
}

fn evaluate_faulty_attention<T: Real>(
    attention: &Attention,
    fault: &FaultKind,
    arguments: OpArguments<T>,
) -> Matrix<T> {
    let OpArguments { inputs, positions, calls, rounding, .. } = arguments;
    let get_kv_head = |head| match fault {
        FaultKind::KvHeadsTiled => head % attention.kv_head_count,
        FaultKind::KvHeadZero => 0,
        _ => attention.get_kv_head(head),
    };
    let convert_scores = |position, scores: &mut [T]| {
        let visible = attention.get_visible_keys(position);
        match fault {
            FaultKind::KeySelection(fault) => {
                apply_softmax_over_slots(&fault.list_attended_keys(position, calls, visible.start), scores);
            }
            FaultKind::SoftmaxSumLimit(count) => apply_partial_softmax(mask_scores(scores, visible), *count),
            _ => apply_softmax(mask_scores(scores, visible)),
        }
    };
    compute_attention(attention, inputs, positions, get_kv_head, convert_scores, rounding)
}

/// Replaces `scores`, which are indexed by key position, with a softmax over cache slots. Each of `slots` contains the key
/// of a position, or zeros.
fn apply_softmax_over_slots<T: Real>(slots: &[Option<usize>], scores: &mut [T]) {
    let mut weights: Vec<T> = slots.iter().map(|slot| slot.map_or(T::zero(), |key| scores[key])).collect();
    apply_softmax(&mut weights);
    scores.fill(T::zero());
    for (slot, weight) in slots.iter().zip(weights) {
        if let Some(key) = *slot {
            scores[key] += weight;
        }
    }
}
