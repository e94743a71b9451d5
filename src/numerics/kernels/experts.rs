//! Mixture of experts: routing, and projection by the selected experts.

use itertools::Itertools;

use super::KernelRounding;
use super::softmax::apply_softmax;
use crate::gguf::Weight;
use crate::numerics::top_k::select_top_k;
use crate::numerics::{Matrix, Real};

#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The number of experts that each token selects.
    pub used_count: usize,
    /// Whether the selected routing weights are scaled to sum to 1.
    pub is_renormalized: bool,
}

/// A token has one slot for each expert that it selects, in ascending order of expert index.
#[derive(Clone, Debug)]
pub struct Experts {
    /// The matrices of all experts, concatenated along the row axis.
    pub weight: Weight,
    pub expert_count: usize,
    pub used_count: usize,
    /// If true, the input has one group of columns per slot, and the output is their sum under the routing weights.
    /// If false, the output has one group of columns per slot.
    pub sums_slots: bool,
}

impl Experts {
    pub fn count_rows_per_expert(&self) -> usize {
        self.weight.row_count / self.expert_count
    }
}

/// Turns each token's expert `scores` into routing weights: a softmax, zeroed outside the selected experts.
pub fn compute_routing_weights<T: Real>(
    route: Route,
    scores: &Matrix<T>,
    rounding: &dyn KernelRounding<T>,
) -> Matrix<T> {
    let mut output = scores.clone();
    for row in output.iter_rows_mut() {
        let mut ranking = select_top_k(&T::narrow_to_f32(row), row.len());
        rounding.perturb_expert_ranking(row, &mut ranking, route.used_count);
        apply_softmax(row);
        rounding.round_intermediates(row);
        let (selected, unselected) = ranking.split_at(route.used_count);
        let total = if route.is_renormalized { selected.iter().map(|&expert| row[expert]).sum() } else { T::one() };
        // Multiplication propagates a NaN, which assignment would hide.
        unselected.iter().for_each(|&expert| row[expert] *= T::zero());
        row.iter_mut().for_each(|routing_weight| *routing_weight /= total);
    }
    output
}

/// Projects each token by its selected experts. `project` multiplies the rows that select an expert by its matrix.
pub fn project_by_experts<T: Real>(
    experts: &Experts,
    input: &Matrix<T>,
    routing_weights: &Matrix<T>,
    project: impl Fn(Weight, &Matrix<T>) -> Matrix<T>,
    rounding: &dyn KernelRounding<T>,
) -> Matrix<T> {
    let input_width = experts.weight.width;
    let expert_width = experts.count_rows_per_expert();
    let assignments = routing_weights.iter_rows().enumerate().flat_map(|(token, weights)| {
        let selected = weights.iter().positions(|weight| !weight.is_zero()).take(experts.used_count);
        selected.enumerate().map(move |(slot, expert)| (expert, (token, slot)))
    });
    let output_width = if experts.sums_slots { expert_width } else { experts.used_count * expert_width };
    let mut output = Matrix::new_zeroed(input.count_rows(), output_width);
    for (expert, slots) in assignments.into_group_map().into_iter().sorted() {
        let rows = slots.iter().map(|&(token, slot)| {
            let first_column = if experts.sums_slots { slot * input_width } else { 0 };
            &input.get_row(token)[first_column..][..input_width]
        });
        let expert_input = Matrix { width: input_width, values: rows.collect_vec().concat() };
        let expert_weight = experts.weight.slice_range(expert * expert_width..(expert + 1) * expert_width);
        for (&(token, slot), projected) in slots.iter().zip(project(expert_weight, &expert_input).iter_rows()) {
            let first_column = if experts.sums_slots { 0 } else { slot * expert_width };
            let factor = if experts.sums_slots { routing_weights.get_row(token)[expert] } else { T::one() };
            let sums = &mut output.get_row_mut(token)[first_column..][..expert_width];
            sums.iter_mut().zip(projected).for_each(|(sum, &value)| *sum += factor * value);
            rounding.round_intermediates(sums);
        }
    }
    output
}
