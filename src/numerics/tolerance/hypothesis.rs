//! Thresholds for accepting a fault hypothesis.
//!
//! The *residual ratio* of a row is its local error with a hypothesis applied, divided by its local error without.

use super::format::NEGLIGIBLE_ERROR_RATIO;
use super::local_error::NOISE_MARGIN;

/// A hypothesis explains an error if its median residual ratio is at most this. An error at its tolerance is twice the
/// noise, so removing the fault gives 0.5, and 0.6 allows for scatter.
pub const MAX_RESIDUAL_RATIO: f64 = 0.6;

/// A hypothesis is detected in a segment if its mean residual ratio is below this. For a fault whose RMS is 0.5 times the
/// rounding noise, the ratio is 1/√1.25 = 0.89 if the fault is present, and √1.25 = 1.12 if it is absent.
pub const DETECTION_RESIDUAL_RATIO: f64 = 0.9;

/// Rounding has structure too: one rounded factor can be most of a correct row's error. A hypothesis that only rescales
/// such a row must leave at most this ratio, which is negligible in quadrature (under 1%).
pub const MAX_RESCALING_RESIDUAL_RATIO: f64 = 1.0 / NEGLIGIBLE_ERROR_RATIO;

/// Two hypotheses fit noise better than one, so the second must leave at most this ratio of what the first left: the
/// square of the 0.5 that one leaves at the tolerance.
pub const MAX_SECOND_FAULT_RESIDUAL_RATIO: f64 = 0.25;

/// A row counts for at most this in a mean residual ratio, so that it offsets no more than one fully explained row.
pub const RESIDUAL_RATIO_CAP: f64 = 2.0;

/// A hypothesis within this factor of the best mean residual ratio is indistinguishable from it. It is the smallest
/// change that counts as a detection, 1 / [`DETECTION_RESIDUAL_RATIO`], rounded.
pub const TIE_RESIDUAL_FACTOR: f64 = 1.1;

/// Residual ratios that differ by less than this, about 16 f32 roundoffs, are tied even if both are near 0.
pub const TIE_RESIDUAL_EPSILON: f64 = 1e-6;

/// Two hypotheses are equivalent if their values differ by at most this fraction of the change that they make. A margin
/// over the f32 rounding of their parameters.
pub const EQUIVALENCE_RELATIVE_DIFFERENCE: f64 = 1e-5;

/// A fault in one of n heads has a cosine of 1/√n with the same fault in all heads. This allows for 40 heads.
pub const MIN_PARTIAL_MATCH_COSINE: f64 = 0.15;

/// Two rows to fit a parameter on, and two held-out rows to test it on.
pub const MIN_FIT_ROW_COUNT: usize = 4;

/// Six rows to fit on and six held-out rows, each enough for a median that one outlier cannot move.
pub const SAMPLE_ROW_COUNT: usize = 12;

/// Among hundreds of hypotheses, one fits fewer values than this by chance.
pub const MIN_VERIFICATION_ELEMENT_COUNT: usize = 16;

/// An RMS over n values varies by 1 / √(2n), so with this many, the 10% that detects a known fault is above that variation.
pub const MIN_DETECTION_ELEMENT_COUNT: usize = 100;

/// The error floor is an upper bound, about four times the usual f32 error. Below this fraction of it, an error is all
/// f32 rounding, and any small change can reduce it by chance.
pub const MIN_ERROR_TO_FLOOR_RATIO: f64 = 0.25;

/// A fault is ruled out in a row if applying it multiplies the error by more than this: the margin between two samples
/// of one noise.
pub const RULE_OUT_RESIDUAL_RATIO: f64 = NOISE_MARGIN;

/// Within tolerance, a constant that differs by at most this many roundoffs is only stored in the engine's own type: one
/// for the constant, and one for its product.
pub const STORED_CONSTANT_ROUNDOFF_COUNT: f64 = 2.0;

/// A fitted factor must differ by more than this many f32 roundoffs, since an engine computes its constants in f32. It is
/// half of the error floor.
pub const MIN_FACTOR_CHANGE_ROUNDOFF_COUNT: f64 = 32.0;

/// A fitted RoPE base or scale must differ by more than this fraction. Engines raise one rounded ratio to each pair's
/// power, which acts as a slightly different base.
pub const MIN_ROPE_RELATIVE_CHANGE: f64 = 1e-3;

/// A fitted epsilon must differ by more than this fraction. The epsilons that get confused are a factor of ten apart.
pub const MIN_EPSILON_RELATIVE_CHANGE: f64 = 0.1;

/// A fitted zero point must differ by more than this. The zero points that get confused are 0.5 or more apart.
pub const MIN_ZERO_POINT_CHANGE: f64 = 0.2;

/// A fitted output scale below this is no scale: it describes an output that was not written.
pub const MIN_OUTPUT_SCALE: f64 = 1e-2;

/// A fit stops when its next step would keep more than this fraction of the squared error. One free parameter removes 1/n
/// of pure noise in n values, and this allows for n = 32.
pub const MAX_FIT_LOSS_RATIO: f64 = 0.97;

/// A completed fit is rejected if its mean residual ratio exceeds this value. It keeps 0.97² = 0.94 of the squared error,
/// which is what a fit to pure noise keeps in a row of 16 values, the shortest representative one.
pub const MAX_FITTED_RESIDUAL_RATIO: f64 = 0.97;

/// A parameter is reported as a round number if that raises the loss by at most this factor, which is a quarter of the
/// change that counts as a detection.
pub const MAX_ROUND_PARAMETER_LOSS_RATIO: f64 = 1.05;

/// Constants in source code rarely have more significant digits than this.
pub const MAX_ROUND_DIGIT_COUNT: usize = 3;

/// A window first has an effect at the position that equals its size, and may take this many more to fail a row.
pub const MAX_WINDOW_DELAY: usize = 3;
