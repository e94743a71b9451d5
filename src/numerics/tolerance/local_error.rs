//! The tolerance on a row's local error: the RMS of its recorded values minus their f64 replay.

use serde::Serialize;

use crate::numerics::statistics::{compute_mean_and_variance, is_majority};
use crate::trace::Dtype;

/// How much of the model lies between a replayed checkpoint and its recorded inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum SegmentDepth {
    /// At most one matmul or one attention.
    SingleOp,
    SingleLayer,
    MultiLayer,
}

/// An f32 sum of 4,096 terms rounds once per term, and independent roundings add in quadrature: √4096.
const F32_ROUNDING_COUNT: f64 = 64.0;

/// A correct engine's error and a rounding sample are two draws from one distribution. Over a row, the RMS of neither is
/// twice that of the other.
pub(super) const NOISE_MARGIN: f64 = 2.0;

/// Where one direction carries a row's noise, its RMS varies between samples. This many samples estimate that standard
/// deviation to 1 / √(2 × 11), about 20%.
const MAX_SAMPLE_COUNT: usize = 12;

/// The standard deviations of that variation to allow. A normal variable exceeds 6 once in 10⁹ rows.
const SAMPLE_DEVIATION_COUNT: f64 = 6.0;

/// The RMS of n normal values has a relative standard deviation of 1 / √(2n). `RMS_SCATTER` / √n is 2.8 of those.
const RMS_SCATTER: f64 = 2.0;

/// A sample can fall on the rounding grid by chance, so a row's relative noise is at least this fraction of the median
/// over rows: the reciprocal of [`NOISE_MARGIN`].
const MIN_NOISE_TO_MEDIAN_RATIO: f64 = 1.0 / NOISE_MARGIN;

/// With fewer values than this, the relative standard deviation of an RMS exceeds 1 / √32 = 18%, so they are not
/// representative of their row. The same applies to a count of rows.
pub const MIN_REPRESENTATIVE_COUNT: usize = 16;

/// Sampling stops once the rows exceed their tolerance by this factor. A margin: further samples widen a tolerance by a
/// small factor only.
const EARLY_STOP_ERROR_RATIO: f64 = 16.0;

/// After this many samples, further ones do not widen most rows' tolerances by [`NOISE_MARGIN`] at once.
const MAJORITY_STOP_SAMPLE_COUNT: usize = 3;

/// A row whose error is below this multiple of its error floor has nothing that a fault hypothesis could remove.
pub const MIN_SUSPECT_ERROR_TO_FLOOR_RATIO: f64 = NOISE_MARGIN;

impl SegmentDepth {
    /// Returns the multiple of its tolerance that an isolated row may have. Several ops can amplify rounding for one
    /// token in a way that no sample shows. A margin, which grows with the depth.
    pub fn get_outlier_factor(self) -> f64 {
        const SINGLE_LAYER_OUTLIER_FACTOR: f64 = 2.0;
        const MULTI_LAYER_OUTLIER_FACTOR: f64 = 8.0;
        match self {
            Self::SingleOp => 1.0,
            Self::SingleLayer => SINGLE_LAYER_OUTLIER_FACTOR,
            Self::MultiLayer => MULTI_LAYER_OUTLIER_FACTOR,
        }
    }
}

/// Returns the error floor of a row: the error of f32 arithmetic, of a record that is narrower than the engine's storage,
/// and of decimal printing.
///
/// `rms` is that of the recorded columns, and `full_row_rms` that of the complete row.
pub fn compute_error_floor(rms: f64, full_row_rms: f64, narrower_dtype: Option<Dtype>, print_error: f64) -> f64 {
    let record_roundoff = narrower_dtype.map_or(0.0, Dtype::get_unit_roundoff);
    F32_ROUNDING_COUNT * Dtype::F32.get_unit_roundoff() * rms.max(full_row_rms) + record_roundoff * rms + print_error
}

/// Returns a row's rounding noise, from the mean RMS of its samples and from `median_noise`, which is the median relative
/// noise of the checkpoint's rows times this row's RMS.
pub fn compute_rounding_noise(mean_sample_rms: f64, median_noise: f64, column_count: usize) -> f64 {
    let min_noise =
        if column_count > MIN_REPRESENTATIVE_COUNT { median_noise * MIN_NOISE_TO_MEDIAN_RATIO } else { 0.0 };
    mean_sample_rms.max(min_noise)
}

/// Returns the tolerance of a row of `column_count` values, from the RMS of each of its rounding samples.
pub fn compute_tolerance(sample_rms: &[f64], noise: f64, error_floor: f64, column_count: usize) -> f64 {
    let mut bound = NOISE_MARGIN * sample_rms.iter().copied().fold(noise, f64::max);
    if sample_rms.len() == MAX_SAMPLE_COUNT {
        let (_, variance) = compute_mean_and_variance(sample_rms);
        bound = bound.max(NOISE_MARGIN * noise + SAMPLE_DEVIATION_COUNT * variance.sqrt());
    }
    bound * (1.0 + RMS_SCATTER / (column_count as f64).sqrt()) + error_floor
}

/// Returns whether another rounding sample could bring a row within its tolerance. `count_exceeding(factor)` counts the
/// rows whose error exceeds `factor` times their tolerance.
pub fn needs_another_sample(
    sample_count: usize,
    row_count: usize,
    has_routing: bool,
    count_exceeding: impl Fn(f64) -> usize,
) -> bool {
    let exceeding_count = count_exceeding(1.0);
    let early_stop_count = count_exceeding(EARLY_STOP_ERROR_RATIO);
    // Sample 0 omits roundings that later samples have. With routing, any sample can be the first to select the experts
    // that the engine did.
    let can_stop_early = sample_count > 1
        && (early_stop_count == exceeding_count && !has_routing || is_majority(early_stop_count, row_count));
    let does_majority_exceed = sample_count >= MAJORITY_STOP_SAMPLE_COUNT
        && row_count >= MIN_REPRESENTATIVE_COUNT
        && is_majority(count_exceeding(NOISE_MARGIN), row_count);
    exceeding_count > 0 && sample_count < MAX_SAMPLE_COUNT && !can_stop_early && !does_majority_exceed
}
