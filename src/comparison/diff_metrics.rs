//! Measures of the difference between the candidate's values and the reference's.

use schemars::JsonSchema;
use serde::Serialize;

use crate::numerics::simd;

/// Pairs with a non-finite value are counted, and excluded from the other measures.
#[derive(Clone, Copy, Debug, Default, Serialize, JsonSchema)]
pub struct DiffMetrics {
    /// The number of finite pairs.
    #[serde(rename = "values")]
    pub value_count: usize,
    pub max_abs: f64,
    pub mean_abs: f64,
    /// The L2 norm of the difference over that of the reference, in the worst row.
    pub relative_l2: f64,
    /// The cosine similarity, in the worst row.
    pub cosine: f64,
    pub non_finite_candidate: usize,
    pub non_finite_reference: usize,
}

impl DiffMetrics {
    pub fn is_finite(self) -> bool {
        self.non_finite_candidate + self.non_finite_reference == 0
    }

    pub(super) fn merge_with(self, other: Self) -> Self {
        let value_count = self.value_count + other.value_count;
        let abs_sum = self.mean_abs * self.value_count as f64 + other.mean_abs * other.value_count as f64;
        Self {
            value_count,
            max_abs: self.max_abs.max(other.max_abs),
            mean_abs: abs_sum / value_count.max(1) as f64,
            relative_l2: self.relative_l2.max(other.relative_l2),
            cosine: self.cosine.min(other.cosine),
            non_finite_candidate: self.non_finite_candidate + other.non_finite_candidate,
            non_finite_reference: self.non_finite_reference + other.non_finite_reference,
        }
    }
}

/// The measures of one pair of rows.
pub struct RowMeasures {
    pub metrics: DiffMetrics,
    pub difference_rms: f64,
    /// It is never 0, so that it can be a divisor.
    pub reference_rms: f64,
    pub max_abs_reference: f64,
}

impl RowMeasures {
    /// Excludes `masked_columns`, which are in ascending order.
    pub fn new(candidate: &[f32], reference: &[f32], masked_columns: &[usize]) -> Self {
        let measures = Self::from_finite_rows(candidate, reference);
        if measures.difference_rms.is_finite() && masked_columns.is_empty() {
            return measures;
        }
        let pairs = candidate.iter().copied().zip(reference.iter().copied()).enumerate();
        let pairs = pairs.filter(|(column, _)| masked_columns.binary_search(column).is_err()).map(|(_, pair)| pair);
        let (finite_candidate, finite_reference): (Vec<_>, Vec<_>) =
            pairs.clone().filter(|(a, b)| a.is_finite() && b.is_finite()).unzip();
        let mut measures = Self::from_finite_rows(&finite_candidate, &finite_reference);
        measures.metrics.non_finite_candidate = pairs.clone().filter(|(a, _)| !a.is_finite()).count();
        measures.metrics.non_finite_reference = pairs.filter(|(_, b)| !b.is_finite()).count();
        measures
    }

    fn from_finite_rows(candidate: &[f32], reference: &[f32]) -> Self {
        let ([abs_sum, difference_squares, candidate_squares, reference_squares], [max_abs, max_abs_reference]) =
            simd::reduce_pairs(candidate, reference, |a, b| {
                let (a, b) = (f64::from(a), f64::from(b));
                let difference = (a - b).abs();
                ([difference, difference * difference, a * a, b * b], [difference, b.abs()])
            });
        let value_count = candidate.len();
        let divisor = value_count.max(1) as f64;
        let difference_rms = (difference_squares / divisor).sqrt();
        let reference_rms = (reference_squares / divisor).sqrt().max(f32::MIN_POSITIVE.into());
        let norm_product = (candidate_squares * reference_squares).sqrt();
        let dot = (candidate_squares + reference_squares - difference_squares) / 2.0;
        let cosine = if norm_product > 0.0 {
            (dot / norm_product).clamp(-1.0, 1.0)
        } else {
            f64::from(difference_squares == 0.0 && value_count > 0)
        };
        let metrics = DiffMetrics {
            value_count,
            max_abs: max_abs.max(0.0),
            mean_abs: abs_sum / divisor,
            relative_l2: difference_rms / reference_rms,
            cosine,
            ..DiffMetrics::default()
        };
        Self { metrics, difference_rms, reference_rms, max_abs_reference: max_abs_reference.max(0.0) }
    }
}
