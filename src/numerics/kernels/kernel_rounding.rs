//! The hooks through which an emulation rounds inside a kernel.

use faer::MatRef;

use crate::numerics::Matrix;

/// The roundings of a lower-precision engine. Each hook does nothing by default.
pub trait KernelRounding<T>: Sync {
    /// Returns whether no hook changes a value.
    fn is_exact(&self) -> bool {
        false
    }

    /// Returns whether the rounding is so much coarser than f32 that a matmul may sum in f32, which is twice as fast.
    fn allows_f32_sums(&self) -> bool {
        false
    }

    /// Rounds values that the engine stores between the stages of an op.
    fn round_intermediates(&self, _values: &mut [T]) {}

    /// Rounds dequantized rows of a weight.
    fn round_weights(&self, _rows: &mut [f32]) {}

    /// Reorders a token's experts, sorted by descending score, before the first `used_count` are selected.
    fn perturb_expert_ranking(&self, _scores: &[T], _ranking: &mut [usize], _used_count: usize) {}

    /// Returns `attention_weights × values` for one head, if the engine's accumulator is not exact.
    fn accumulate_values(&self, _attention_weights: &Matrix<T>, _values: MatRef<T>) -> Option<Matrix<T>> {
        None
    }
}

/// No rounding beyond that of `T`.
pub struct NoRounding;

impl<T> KernelRounding<T> for NoRounding {
    fn is_exact(&self) -> bool {
        true
    }
}
