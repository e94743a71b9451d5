//! Diff thresholds: how far two correct engines differ at a checkpoint, where no replay is possible.

use approx::abs_diff_eq;
use serde::Serialize;

use crate::gguf::WeightType;
use crate::numerics::format::OperandFormat;
use crate::numerics::statistics::compute_median;
use crate::trace::Dtype;

/// `--atol` and `--rtol`: each value must satisfy `|candidate - reference| <= absolute + relative * |reference|`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct FixedTolerance {
    pub absolute: f64,
    pub relative: f64,
}

impl FixedTolerance {
    pub fn accepts_row(self, candidate: &[f32], reference: &[f32]) -> bool {
        let mut pairs = candidate.iter().zip(reference).map(|(&a, &b)| (f64::from(a), f64::from(b)));
        pairs.all(|(a, b)| a == b || abs_diff_eq!(a, b, epsilon = self.absolute + self.relative * b.abs()))
    }
}

/// A branch's output can be mostly noise. But residual streams that differ by half their norm share too little to be the
/// same computation in any numeric format, so their threshold is capped here.
pub const UNCORRELATED_RELATIVE_L2: f64 = 0.5;

/// The matmuls in series in one layer: QKV, the attention output, up and down.
pub const MATMULS_PER_LAYER: f64 = 4.0;

/// The layer count that is assumed without a model file, unless a trace has more. It is that of a 7B or 8B model.
pub const DEFAULT_LAYER_COUNT: u32 = 32;

/// The roundoffs of error in one f16 matmul. A margin over its operands' rounding: some kernels also accumulate in f16.
const F16_MATMUL_ROUNDOFF_COUNT: f64 = 10.0;

/// No kernel accumulates in bf16, so it needs half of that.
const BF16_MATMUL_ROUNDOFF_COUNT: f64 = 5.0;

/// The relative error of one matmul with 8-bit activations. A block's step is 1/127 of its maximum, so an outlier of 44
/// times the RMS gives the other values an error of 44 / (127 × √12) = 0.1.
const INT8_MATMUL_RELATIVE_ERROR: f64 = 0.1;

/// The maximum of a block of normal weights is about this multiple of their RMS.
const BLOCK_MAX_TO_RMS_RATIO: f32 = 3.0;

/// An f32 RoPE angle has this many roundoffs per position: of the base's power, the scale, the frequency and the product.
const ROPE_ANGLE_ROUNDOFF_COUNT: f64 = 4.0;

/// Each side may round a checkpoint and its norm's intermediates to its working type, whatever type it records in: twice
/// on each of two sides.
const WORKING_TYPE_ROUNDOFF_COUNT: f64 = 4.0;

/// Of n equal terms in an f16 sum, a fraction of about (n × roundoff)² / this falls below the last bit and is lost.
const LOST_TERM_DIVISOR: f64 = 12.0;

/// The multiple of its threshold that an isolated row may have inside the layers. A margin: a trained model amplifies
/// rounding for a token that is close to becoming an attention sink.
const IN_LAYER_OUTLIER_FACTOR: f64 = 16.0;

/// The RMS of n recorded values falls below p^(1/n) of the complete row's with a probability of about p. This is 1 / p.
const PARTIAL_ROW_ODDS: f64 = 1000.0;

/// The roundings that two correct engines may differ by.
#[derive(Clone, Copy, Debug)]
pub struct RoundingAllowance {
    /// The coarsest operands that the weight types, cache types and recorded dtypes allow.
    pub operands: OperandFormat,
    /// The coarsest type that an engine may hold activations in.
    pub working_dtype: Dtype,
    /// The relative error of the GGUF's weights, if one side has the original weights, and otherwise 0.
    pub quantization_error: f64,
}

impl RoundingAllowance {
    /// Returns the threshold on `relative_l2` for a row at `position`, downstream of `matmul_count` matmuls in series.
    pub fn compute_threshold(self, matmul_count: f64, position: usize, is_main_path: bool) -> f64 {
        let position = position as f64;
        let matmul_error = match self.operands {
            OperandFormat::Int8(_) => INT8_MATMUL_RELATIVE_ERROR,
            OperandFormat::Bf16 => BF16_MATMUL_ROUNDOFF_COUNT * Dtype::Bf16.get_unit_roundoff(),
            _ => F16_MATMUL_ROUNDOFF_COUNT * Dtype::F16.get_unit_roundoff(),
        };
        let angle_error = if matmul_count > 0.0 {
            ROPE_ANGLE_ROUNDOFF_COUNT * position * Dtype::F32.get_unit_roundoff()
        } else {
            0.0
        };
        // Flash attention accumulates its values in f16, one key at a time.
        let attention_count = (matmul_count / MATMULS_PER_LAYER).floor();
        let lost_fraction = ((position * Dtype::F16.get_unit_roundoff()).powi(2) / LOST_TERM_DIVISOR).min(1.0);
        let attention_error =
            attention_count.sqrt() * (position.sqrt() * Dtype::F16.get_unit_roundoff() + lost_fraction);
        // Independent roundings add in quadrature.
        let threshold = matmul_error * matmul_count.sqrt()
            + self.quantization_error * (1.0 + matmul_count).sqrt()
            + angle_error
            + attention_error
            + WORKING_TYPE_ROUNDOFF_COUNT * self.working_dtype.get_unit_roundoff();
        if is_main_path { threshold.min(UNCORRELATED_RELATIVE_L2) } else { threshold }
    }
}

/// Returns the largest relative error of quantizing a weight to `weight_type`: half of a step.
pub fn compute_quantization_error(weight_type: WeightType) -> f64 {
    let compute_step = weight_type.create_step_function();
    f64::from(compute_step(1.0, BLOCK_MAX_TO_RMS_RATIO)) / 2.0
}

/// Returns the multiple of its threshold that an isolated row may have. Nothing amplifies rounding before the first
/// attention, and the final norm removes the amplification.
pub fn get_outlier_factor(is_in_layer: bool, matmul_count: f64) -> f64 {
    if is_in_layer && matmul_count >= MATMULS_PER_LAYER { IN_LAYER_OUTLIER_FACTOR } else { 1.0 }
}

/// Widens the `threshold` of a row of which only `value_count` values were recorded. The error follows the RMS of the
/// complete row, while `rms`, that of the recorded values, can be small by chance.
pub fn widen_for_partial_row(threshold: f64, value_count: usize, rms: f64, median_rms: f64) -> f64 {
    threshold * PARTIAL_ROW_ODDS.powf(1.0 / value_count as f64) * (median_rms / rms).max(1.0)
}

/// Returns the tolerance on the RMS difference between a recorded weight and the file's. An engine may hold any weight
/// in bf16. `quantization_step` is that of the file's type if the engine has the original weights, and otherwise 0.
pub fn compute_weight_tolerance(rms: f64, print_error: f64, quantization_step: f64) -> f64 {
    Dtype::Bf16.get_unit_roundoff() * rms + print_error + (quantization_step / 2.0).min(rms * UNCORRELATED_RELATIVE_L2)
}

/// The sums of one row's sketch on both sides.
pub struct SketchDiff {
    abs_differences: Vec<f64>,
    reference_magnitudes: Vec<f64>,
    median_magnitude: f64,
    /// The width of the row that was sketched.
    row_width: usize,
}

impl SketchDiff {
    pub fn new(candidate: &[f32], reference: &[f32], row_width: usize) -> Self {
        let reference_magnitudes: Vec<_> = reference.iter().map(|&sum| f64::from(sum).abs()).collect();
        Self {
            abs_differences: candidate.iter().zip(reference).map(|(&a, &b)| f64::from(a - b).abs()).collect(),
            median_magnitude: compute_median(reference_magnitudes.iter().copied()),
            reference_magnitudes,
            row_width,
        }
    }
}

/// Returns, for each row of a checkpoint, the largest difference in one sum that rounding does not explain. A single wrong
/// value shows in this way, and hardly changes the row's `relative_l2`.
pub fn find_sketch_outliers(rows: &[SketchDiff]) -> Vec<Option<f64>> {
    /// The median magnitude of a normal variable is 0.674 standard deviations, so this many medians are 11.
    const OUTLIER_MEDIAN_COUNT: f64 = 16.0;
    /// 3.4 standard deviations, which any sum reaches by chance over hundreds of rows.
    const CHANCE_MEDIAN_COUNT: f64 = 5.0;
    // A trained model has a few columns that are huge for some tokens, and these carry most of the rounding in all rows.
    let sum_count = rows.iter().map(|row| row.reference_magnitudes.len()).max().unwrap_or(0);
    let mut column_gains = vec![1.0f64; sum_count];
    for row in rows {
        for (gain, magnitude) in column_gains.iter_mut().zip(&row.reference_magnitudes) {
            *gain = gain.max(magnitude / row.median_magnitude / CHANCE_MEDIAN_COUNT);
        }
    }
    let find_outlier = |row: &SketchDiff| {
        let median_difference = compute_median(row.abs_differences.iter().copied());
        let median_value = row.median_magnitude * (row.reference_magnitudes.len() as f64 / row.row_width as f64).sqrt();
        let bounds = row.reference_magnitudes.iter().zip(&column_gains).map(|(magnitude, gain)| {
            OUTLIER_MEDIAN_COUNT * median_difference * gain.max(magnitude / row.median_magnitude)
                + median_value
                + Dtype::Bf16.get_unit_roundoff() * magnitude
        });
        let differences = row.abs_differences.iter().copied().zip(bounds);
        differences.filter(|(difference, bound)| difference > bound).map(|(difference, _)| difference).reduce(f64::max)
    };
    rows.iter().map(find_outlier).collect()
}
