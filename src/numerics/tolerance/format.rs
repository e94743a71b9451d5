//! Thresholds of format inference: selecting the numeric format of each op from its error.

use super::local_error::{NOISE_MARGIN, SegmentDepth};
use crate::numerics::statistics::compute_mean_and_variance;

/// A format fits if the median row's error is at most this multiple of its noise plus its error floor. The ratio of two
/// draws from one distribution is 1, and 1.3 allows for the scatter of a median over a few rows.
pub const MAX_ERROR_TO_NOISE_RATIO: f64 = 1.3;

/// An error below this fraction of a format's noise, where the emulation also reproduces it, hides no coarser format.
/// It is the reciprocal of the margin between two samples of one noise.
pub const CLOSE_FIT_ERROR_TO_NOISE_RATIO: f64 = 1.0 / NOISE_MARGIN;

/// Coarser formats leave some rows exact, above all position 0. So plain f32 must fit this quantile of the rows, and not
/// only the median.
pub const F32_FIT_QUANTILE: f64 = 0.75;

/// A checkpoint that fits a coarser format than the same op in other layers may have this multiple of their format's
/// tolerance. A margin: it is the step between adjacent fine formats.
pub const MAX_PEER_TOLERANCE_RATIO: f64 = 3.0;

/// The fewest checkpoints whose median format is not decided by a single one.
pub const MIN_PEER_COUNT: usize = 3;

/// Two int8 schemes with different block sizes round most values differently, so their errors do not reach this cosine
/// similarity.
pub const FORMAT_MATCH_COSINE: f64 = 0.95;

/// An emulation of one op repeats the engine's roundings, which gives a cosine near 1. This leaves room for accumulation
/// noise 1.3 times as large as the operands' rounding: 1 / √(1 + 1.3²).
const MIN_SINGLE_OP_COSINE: f64 = 0.6;

/// Across a layer, only the first of four matmuls sees the engine's own inputs, and so repeats a quarter of the variance.
const MIN_MULTI_OP_COSINE: f64 = 0.25;

/// The cosine of two independent vectors of n values has a standard deviation of 1 / √n. A match needs this many.
const CHANCE_COSINE_DEVIATION_COUNT: f64 = 5.0;

/// With this many values, [`MIN_SINGLE_OP_COSINE`] is 0.6 × √256, about ten standard deviations from chance.
pub const MIN_INT8_DETECTION_ELEMENT_COUNT: usize = 256;

/// An error this many times below another is negligible beside it, since it adds under 1% in quadrature. Rows rule out f16
/// if their error is that far below f16's noise, and printing is harmless if it is that far below the rounding under test.
pub const NEGLIGIBLE_ERROR_RATIO: f64 = 8.0;

/// The fewest distinct values that show an engine's storage type. An f32 lies on f16's grid, to within a print error of an
/// eighth of its roundoff, with a probability of 1/4 or less, so 64 do not by chance.
pub const MIN_GRID_VALUE_COUNT: usize = 64;

/// An engine that accumulates in f16 term by term does so in all matmuls, though not all of them show it. So each that
/// shows it outweighs this many that do not, and a third of the matmuls suffice.
pub const PER_TERM_ACCUMULATOR_VOTE_WEIGHT: isize = 2;

/// Q and K are taken to be in the other head layout if the replay in that layout has less than this fraction of the error.
/// The wrong layout gives an error of √2 times the row's RMS, so any clear reduction decides.
pub const MAX_OTHER_LAYOUT_ERROR_RATIO: f64 = 0.5;

/// Returns whether an emulation reproduces the engine's rounding, given the `cosine` between their errors over
/// `element_count` values.
pub fn is_reproduced(depth: SegmentDepth, cosine: f64, element_count: usize) -> bool {
    let min_cosine = if depth == SegmentDepth::SingleOp { MIN_SINGLE_OP_COSINE } else { MIN_MULTI_OP_COSINE };
    cosine >= min_cosine.max(CHANCE_COSINE_DEVIATION_COUNT / (element_count as f64).sqrt())
}

/// Returns a 99.9% lower confidence bound on the mean of `cosines`, or 0 if there are too few for a variance.
///
/// A matmul's rounding is spread over its row. In other ops one rounded factor can scale a whole row, and then
/// correlates with any fault of that shape in half of the rows by chance.
pub fn compute_mean_lower_bound(cosines: &[f64]) -> f64 {
    const MIN_COSINE_COUNT: usize = 3;
    /// Student's t for 0.001 is close to `T_LIMIT + T_SLOPE / (n - 1)`: 10 for four values, and 3 for many.
    const T_LIMIT: f64 = 3.0;
    const T_SLOPE: f64 = 20.0;
    if cosines.len() < MIN_COSINE_COUNT {
        return 0.0;
    }
    let count = cosines.len() as f64;
    let (mean, variance) = compute_mean_and_variance(cosines);
    mean - (T_LIMIT + T_SLOPE / (count - 1.0)) * (variance / count).sqrt()
}
