//! RMS norm and LayerNorm.

use super::KernelRounding;
use super::elementwise::add_broadcast;
use crate::numerics::{Matrix, Real, simd};

/// Returns the sum of the squares of `values`, divided by `count`.
pub fn compute_mean_square<T: Real>(values: &[T], count: usize) -> T {
    simd::sum_pairs(values, values, T::mul) / T::from_f64(count as f64)
}

/// Returns `sqrt(mean(group²) + epsilon)`.
pub fn compute_norm_divisor<T: Real>(group: &[T], epsilon: T) -> T {
    (compute_mean_square(group, group.len()) + epsilon).sqrt()
}

/// Normalizes each group of `weights.len()` values: subtracts its mean if `is_centered`, divides it by
/// `compute_divisor(group)`, and multiplies it by `weights`.
pub fn normalize_groups<T: Real>(
    input: &Matrix<T>,
    mut weights: Vec<T>,
    is_centered: bool,
    compute_divisor: impl Fn(&[T]) -> T,
    rounding: &dyn KernelRounding<T>,
) -> Matrix<T> {
    rounding.round_intermediates(&mut weights);
    let mut output = input.clone();
    for group in output.values.chunks_exact_mut(weights.len()) {
        if is_centered {
            let mean = simd::sum_pairs(group, group, |x, _| x) / T::from_f64(group.len() as f64);
            add_broadcast(group, vec![-mean; group.len()], rounding);
        }
        let mut scale = [compute_divisor(group).recip()];
        rounding.round_intermediates(&mut scale);
        group.iter_mut().for_each(|x| *x *= scale[0]);
        rounding.round_intermediates(group);
        group.iter_mut().zip(&weights).for_each(|(x, &weight)| *x *= weight);
    }
    output
}
