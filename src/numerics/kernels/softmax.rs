//! Softmax.

use std::ops::Range;

use crate::numerics::{Real, simd};

pub fn apply_softmax<T: Real>(scores: &mut [T]) {
    apply_partial_softmax(scores, usize::MAX);
}

/// Exponentiates `scores`, and divides them by the sum of the first `summed_count`, or by 1 if that is 0.
pub fn apply_partial_softmax<T: Real>(scores: &mut [T], summed_count: usize) {
    simd::dispatch_simd(
        #[inline(always)]
        || {
            let select_max = |a, b| if b > a { b } else { a };
            let max_score = simd::fold_pairs(scores, scores, T::neg_infinity(), |score, _| score, select_max);
            scores.iter_mut().for_each(|score| *score = (*score - max_score).compute_exp());
            let terms = &scores[..summed_count.min(scores.len())];
            let scale =
                if summed_count == 0 { T::one() } else { simd::sum_pairs(terms, terms, |term, _| term).recip() };
            scores.iter_mut().for_each(|weight| *weight *= scale);
        },
    );
}

/// Zeroes the `scores` outside `visible`, and returns those inside.
pub fn mask_scores<T: Real>(scores: &mut [T], visible: Range<usize>) -> &mut [T] {
    scores[..visible.start].fill(T::zero());
    scores[visible.end..].fill(T::zero());
    &mut scores[visible]
}
