//! Evaluates each op with its kernel.

use crate::fault::CallBoundaries;
use crate::graph::Op;
use crate::numerics::kernels::KernelRounding;
use crate::numerics::kernels::activation::apply_activation;
use crate::numerics::kernels::attention::compute_attention;
use crate::numerics::kernels::elementwise::{add_bias, apply_soft_cap, map_pairs};
use crate::numerics::kernels::embedding::{add_position_embeddings, look_up_tokens};
use crate::numerics::kernels::experts::{compute_routing_weights, project_by_experts};
use crate::numerics::kernels::linear::{WeightReader, multiply_by_weight, try_multiply_f16_vector};
use crate::numerics::kernels::norm::{compute_norm_divisor, normalize_groups};
use crate::numerics::kernels::rope::rotate_heads;
use crate::numerics::kernels::softmax::{apply_softmax, mask_scores};
use crate::numerics::{Matrix, Real};
use crate::trace::Token;

/// The arguments of one evaluation of an op.
#[derive(Clone, Copy)]
pub struct OpArguments<'a, T> {
    /// A cache has one row for every position so far. Any other input has one row per token.
    pub inputs: &'a [&'a Matrix<T>],
    /// The token of each row. Only the embedding reads these.
    pub tokens: &'a [Token],
    /// The position of each row.
    pub positions: &'a [usize],
    pub calls: CallBoundaries<'a>,
    pub rounding: &'a dyn KernelRounding<T>,
}

pub fn evaluate_op<T: Real>(op: &Op, arguments: OpArguments<T>) -> Matrix<T> {
    let OpArguments { inputs, positions, rounding, .. } = arguments;
    match op {
        Op::Linear { weight, .. }
            if rounding.is_exact()
                && let Some(product) = try_multiply_f16_vector(inputs[0], weight) =>
        {
            apply_bias_and_cap(op, product, rounding)
        }
        Op::Embed { weight, .. } | Op::Linear { weight, .. } => evaluate_with_reader(
            op,
            &|rows, buffer| weight.weight_type.dequantize_values(weight.get_row_bytes(rows), buffer),
            arguments,
        ),
        Op::Norm { weight, epsilon, is_centered, .. } => {
            let weights = T::widen_from_f32(&weight.dequantize_all());
            let compute_divisor = |group: &[T]| compute_norm_divisor(group, T::from_f64((*epsilon).into()));
            let output = normalize_groups(inputs[0], weights, *is_centered, compute_divisor, rounding);
            apply_bias_and_cap(op, output, rounding)
        }
        Op::Rope(rope) => {
            rotate_heads(rope, inputs[0], positions, |position, _, frequency| position as f64 * frequency, rounding)
        }
        Op::Cache => inputs[0].clone(),
        Op::Probs(attention) | Op::Attention(attention) => compute_attention(
            attention,
            inputs,
            positions,
            |head| attention.get_kv_head(head),
            |position, scores| apply_softmax(mask_scores(scores, attention.get_visible_keys(position))),
            rounding,
        ),
        Op::Add => map_pairs(inputs[0], inputs[1], |skip, branch| skip + branch),
        Op::Activation(activation) => apply_activation(*activation, inputs[0], inputs.get(1).copied(), rounding),
        Op::Route(route) => compute_routing_weights(*route, inputs[0], rounding),
        Op::Experts(experts) => {
            let project = |weight, rows: &Matrix<T>| {
                evaluate_op(&Op::new_linear(weight), OpArguments { inputs: &[rows], ..arguments })
            };
            project_by_experts(experts, inputs[0], inputs[1], project, rounding)
        }
    }
}

/// Evaluates an embedding or a projection, with the weight rows that `read_rows` gives.
pub fn evaluate_with_reader<T: Real>(op: &Op, read_rows: WeightReader, arguments: OpArguments<T>) -> Matrix<T> {
    let rounding = arguments.rounding;
    match op {
        Op::Embed { weight, scale, positions } => {
            let mut output = look_up_tokens(arguments.tokens, weight.width, read_rows, *scale, rounding);
            if let Some(table) = positions {
                add_position_embeddings(&mut output, table, arguments.positions, rounding);
            }
            output
        }
        Op::Linear { weight, .. } => {
            apply_bias_and_cap(op, multiply_by_weight(arguments.inputs[0], weight, read_rows, rounding), rounding)
        }
        _ => unreachable!("only an embedding or a projection reads its weight by rows"),
    }
}

pub fn apply_bias_and_cap<T: Real>(op: &Op, mut output: Matrix<T>, rounding: &dyn KernelRounding<T>) -> Matrix<T> {
    add_bias(&mut output, op.get_bias(), rounding);
    if let &Op::Linear { cap: Some(cap), .. } = op { apply_soft_cap(output, cap, rounding) } else { output }
}
