//! Rounds floats to fewer significant bits.

use num_traits::Float;

/// Rounds `value` to `bit_count` significant bits, ties to even. Unlike a cast, it neither overflows nor underflows.
pub fn round_to_bits(value: f64, bit_count: u32) -> f64 {
    round_by_splitting(value, compute_split_factor(f64::MANTISSA_DIGITS - bit_count))
}

/// Returns the factor with which [`round_by_splitting`] drops `dropped_bit_count` bits.
pub fn compute_split_factor<T: Float>(dropped_bit_count: u32) -> T {
    (T::one() + T::one()).powi(dropped_bit_count as i32) + T::one()
}

/// Veltkamp's splitting: the rounding of the product drops the low bits. It has no branch, so its loops vectorize.
pub fn round_by_splitting<T: Float>(value: T, split_factor: T) -> T {
    let product = value * split_factor;
    product - (product - value)
}
