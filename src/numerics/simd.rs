//! Loops that compile to the widest vector instructions of the processor they run on.

use std::ops::Add;

/// Independent accumulators for four AVX-512 registers of f32, so that no addition waits for the previous one.
const LANE_COUNT: usize = 64;

/// Runs `function`, with the code that is inlined into it compiled for this processor.
#[inline(always)]
pub fn dispatch_simd<R>(function: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(function)
}

/// Folds `map(a[i], b[i])` with `combine`, in an unspecified order.
#[inline(always)]
pub fn fold_pairs<T: Copy>(a: &[T], b: &[T], identity: T, map: impl Fn(T, T) -> T, combine: impl Fn(T, T) -> T) -> T {
    let (a_chunks, a_tail) = a.as_chunks::<LANE_COUNT>();
    let (b_chunks, b_tail) = b.as_chunks::<LANE_COUNT>();
    let mut lanes = [identity; LANE_COUNT];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        (0..LANE_COUNT).for_each(|lane| lanes[lane] = combine(lanes[lane], map(a[lane], b[lane])));
    }
    for half in [32, 16, 8, 4, 2, 1] {
        (0..half).for_each(|lane| lanes[lane] = combine(lanes[lane], lanes[lane + half]));
    }
    a_tail.iter().zip(b_tail).fold(lanes[0], |total, (&a, &b)| combine(total, map(a, b)))
}

#[inline(always)]
pub fn sum_pairs<T: Copy + Default + Add<Output = T>>(a: &[T], b: &[T], map: impl Fn(T, T) -> T) -> T {
    fold_pairs(a, b, T::default(), map, T::add)
}

/// Computes several sums and maxima in one pass. `map(a[i], b[i])` gives a term for each. A maximum ignores NaN.
#[inline(always)]
pub fn reduce_pairs<const SUM_COUNT: usize, const MAX_COUNT: usize>(
    a: &[f32],
    b: &[f32],
    map: impl Fn(f32, f32) -> ([f64; SUM_COUNT], [f64; MAX_COUNT]),
) -> ([f64; SUM_COUNT], [f64; MAX_COUNT]) {
    /// With this many lanes the accumulators stay in memory, and the inner loop vectorizes reliably.
    const CHUNK_LENGTH: usize = 128;
    let select_max = |current: f64, new: f64| if new > current { new } else { current };
    dispatch_simd(
        #[inline(always)]
        || {
            let mut lane_sums = [[0.0; CHUNK_LENGTH]; SUM_COUNT];
            let mut lane_maxima = [[f64::NEG_INFINITY; CHUNK_LENGTH]; MAX_COUNT];
            for (a, b) in a.chunks(CHUNK_LENGTH).zip(b.chunks(CHUNK_LENGTH)) {
                for lane in 0..CHUNK_LENGTH.min(a.len()).min(b.len()) {
                    let (sum_terms, max_terms) = map(a[lane], b[lane]);
                    (0..SUM_COUNT).for_each(|index| lane_sums[index][lane] += sum_terms[index]);
                    (0..MAX_COUNT).for_each(|index| {
                        lane_maxima[index][lane] = select_max(lane_maxima[index][lane], max_terms[index]);
                    });
                }
            }
            let mut sums = [0.0; SUM_COUNT];
            for (sum, lanes) in sums.iter_mut().zip(&lane_sums) {
                *sum = sum_pairs(lanes, lanes, |value, _| value);
            }
            let mut maxima = [0.0; MAX_COUNT];
            for (maximum, lanes) in maxima.iter_mut().zip(&lane_maxima) {
                *maximum = fold_pairs(lanes, lanes, f64::NEG_INFINITY, |value, _| value, select_max);
            }
            (sums, maxima)
        },
    )
}

/// Returns eˣ within two roundings, with no branch or call. It is 0 below -87, and saturates at 88.
#[inline(always)]
pub fn compute_exp(x: f32) -> f32 {
    /// Adding this leaves the nearest integer in the low bits of the significand.
    const ROUNDING_SHIFT: f32 = 1.5 * (1 << 23) as f32;
    /// ln 2 in two parts. The first has so few bits that its product with the exponent is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
    let clamped = x.clamp(-87.0, 88.0);
    let shifted = clamped * std::f32::consts::LOG2_E + ROUNDING_SHIFT;
    let exponent = shifted - ROUNDING_SHIFT;
    let remainder = clamped - exponent * LN_2_HIGH - exponent * LN_2_LOW;
    let series = [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0]
        .iter()
        .fold(1.0 / 5040.0, |sum, factorial| sum * remainder + 1.0 / factorial);
    if x < -87.0 { 0.0 } else { series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23) }
}

/// Multiplies each row of an f16 matrix, given as bytes, by `input`.
pub type F16Matvec = fn(input: &[f32], matrix: &[u8], output: &mut [f32]);

/// Returns a kernel that converts the weights as it multiplies them, if this processor has the instructions for one.
pub fn select_f16_matvec() -> Option<F16Matvec> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("f16c") && is_x86_feature_detected!("fma") {
        // SAFETY: the processor has both features.
        return Some(|input, matrix, output| unsafe { multiply_f16_matrix_x86(input, matrix, output) });
    }
    None
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "f16c,fma")]
fn multiply_f16_matrix_x86(input: &[f32], matrix: &[u8], output: &mut [f32]) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch, _mm256_cvtph_ps, _mm256_fmadd_ps, _mm256_setzero_ps};

    use bytemuck::{cast, pod_read_unaligned};
    /// One page, because the hardware prefetcher stops at each page boundary.
    const PREFETCH_DISTANCE: usize = 4096;
    let (input_chunks, input_tail) = input.as_chunks::<32>();
    for (row, result) in matrix.chunks_exact(2 * input.len()).zip(output) {
        let (cache_lines, row_tail) = row.as_chunks::<64>();
        let mut sums = [_mm256_setzero_ps(); 4];
        for (input_chunk, cache_line) in input_chunks.iter().zip(cache_lines) {
            _mm_prefetch::<_MM_HINT_T0>(cache_line.as_ptr().wrapping_add(PREFETCH_DISTANCE).cast());
            let inputs: [_; 4] = cast(*input_chunk);
            let weights: [_; 4] = cast(*cache_line);
            (0..4).for_each(|i| sums[i] = _mm256_fmadd_ps(inputs[i], _mm256_cvtph_ps(weights[i]), sums[i]));
        }
        let [a, b, c, d]: [[f32; 8]; 4] = cast(sums);
        let lanes: [f32; 8] = std::array::from_fn(|lane| (a[lane] + b[lane]) + (c[lane] + d[lane]));
        let tail_weights = row_tail.chunks(2).map(|bytes| pod_read_unaligned::<half::f16>(bytes).to_f32());
        let tail_sum: f32 = input_tail.iter().zip(tail_weights).map(|(x, weight)| x * weight).sum();
        *result = lanes.iter().sum::<f32>() + tail_sum;
    }
}

#[cfg(test)]
mod tests {
    use super::compute_exp;

    #[test]
    fn exp_is_within_two_roundings_and_propagates_nan() {
        for x in (-87_000..88_000).map(|step| step as f32 / 1000.0) {
            assert!((f64::from(compute_exp(x)) / f64::from(x).exp() - 1.0).abs() < f64::from(f32::EPSILON), "{x}");
        }
        assert!(compute_exp(f32::NAN).is_nan());
        assert_eq!((compute_exp(f32::NEG_INFINITY), compute_exp(0.0)), (0.0, 1.0));
    }
}
