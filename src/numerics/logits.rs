//! Measures on a pair of logit rows.

use itertools::Itertools;

use super::simd;
use super::tolerance::tokens::MAX_MASKED_LOGIT;

/// Returns the Kullback-Leibler divergence of the candidate's distribution from the reference's, in nats.
pub fn compute_kl_divergence(candidate: &[f32], candidate_max: f32, reference: &[f32], reference_max: f32) -> f64 {
    let ([candidate_total, reference_total, weighted_gap], []) = simd::reduce_pairs(
        candidate,
        reference,
        #[inline(always)]
        |candidate_logit, reference_logit| {
            let candidate_logit = candidate_logit - candidate_max;
            let reference_logit = reference_logit - reference_max;
            let weight = f64::from(simd::compute_exp(reference_logit));
            let gap = if weight == 0.0 { 0.0 } else { f64::from(reference_logit) - f64::from(candidate_logit) };
            ([simd::compute_exp(candidate_logit).into(), weight, weight * gap], [])
        },
    );
    (weighted_gap / reference_total + (candidate_total / reference_total).ln()).max(0.0)
}

/// Returns the columns that both rows mask, in ascending order. Their values would dominate any norm of the row.
///
/// If every column is masked the rows are wrong, so none is returned.
pub fn find_shared_mask(candidate: &[f32], reference: &[f32]) -> Vec<usize> {
    if !reference.iter().fold(false, |has_mask, &logit| has_mask | (logit <= MAX_MASKED_LOGIT)) {
        return Vec::new();
    }
    let pairs = candidate.iter().zip(reference);
    let column_count = pairs.len();
    let masked: Vec<_> = pairs.positions(|(&a, &b)| a <= MAX_MASKED_LOGIT && b <= MAX_MASKED_LOGIT).collect();
    if masked.len() < column_count { masked } else { Vec::new() }
}
