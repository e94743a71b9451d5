//! Elementwise and broadcast arithmetic.

use rayon::prelude::*;

use super::KernelRounding;
use crate::gguf::Weight;
use crate::numerics::{Matrix, Real, simd};

/// Applies `function` to each pair of elements of two matrices of one shape.
pub fn map_pairs<T: Real>(left: &Matrix<T>, right: &Matrix<T>, function: impl Fn(T, T) -> T + Sync) -> Matrix<T> {
    /// A shorter chunk takes less time to compute than to pass to another thread.
    const CHUNK_LENGTH: usize = 1 << 14;
    let mut output = Matrix::new_zeroed(left.count_rows(), left.width);
    let inputs = left.values.par_chunks(CHUNK_LENGTH).zip(right.values.par_chunks(CHUNK_LENGTH));
    output.values.par_chunks_mut(CHUNK_LENGTH).zip(inputs).for_each(|(output, (left, right))| {
        simd::dispatch_simd(
            #[inline(always)]
            || output.iter_mut().zip(left).zip(right).for_each(|((value, &a), &b)| *value = function(a, b)),
        );
    });
    output
}

/// Adds `addend` to each chunk of `values` that has its length.
pub fn add_broadcast<T: Real>(values: &mut [T], mut addend: Vec<T>, rounding: &dyn KernelRounding<T>) {
    rounding.round_intermediates(&mut addend);
    rounding.round_intermediates(values);
    for chunk in values.chunks_exact_mut(addend.len()) {
        chunk.iter_mut().zip(&addend).for_each(|(value, &added)| *value += added);
    }
}

pub fn add_bias<T: Real>(output: &mut Matrix<T>, bias: Option<&Weight>, rounding: &dyn KernelRounding<T>) {
    if let Some(bias) = bias {
        add_broadcast(&mut output.values, T::widen_from_f32(&bias.dequantize_all()), rounding);
    }
}

/// Returns `cap × tanh(input / cap)`.
pub fn apply_soft_cap<T: Real>(mut input: Matrix<T>, cap: f64, rounding: &dyn KernelRounding<T>) -> Matrix<T> {
    let cap = T::from_f64(cap);
    rounding.round_intermediates(&mut input.values);
    map_pairs(&input, &input, |x, _| cap * (x / cap).tanh())
}
