//! Whether the two sides' logits select the same tokens.

use schemars::JsonSchema;
use serde::Serialize;

use crate::numerics::logits::compute_kl_divergence;
use crate::numerics::tolerance::tokens::{MAX_NEAR_TIE_MARGIN, NEAR_TIE_NOISE_COUNT};
use crate::numerics::top_k::select_top_k;
use crate::trace::{Position, Token};

/// The number of most likely tokens that are compared and shown. The report key `top5` fixes it.
pub(super) const TOP_TOKEN_COUNT: usize = 5;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct LogitAgreement {
    #[serde(skip)]
    pub row_count: usize,
    /// The mean Kullback-Leibler divergence of the candidate from the reference, in nats.
    pub kl: f64,
    pub max_kl: f64,
    /// The fraction of rows with the same top token.
    pub top1: f64,
    /// The fraction of the reference's top five tokens that are among the candidate's.
    pub top5: f64,
    pub flips: Vec<TopTokenFlip>,
}

/// A position at which the sides' top tokens differ.
#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct TopTokenFlip {
    pub position: usize,
    pub seq: u32,
    pub candidate: Token,
    pub reference: Token,
    /// The reference's logit for its own top token, minus its logit for the candidate's.
    pub margin: f64,
    pub near_tie: bool,
}

impl LogitAgreement {
    /// `noise` is the RMS of the rows' difference if rounding explains that, and otherwise 0.
    pub(super) fn new(position: Position, candidate: &[f32], reference: &[f32], noise: f64) -> Self {
        let candidate_top = select_top_k(candidate, TOP_TOKEN_COUNT);
        let reference_top = select_top_k(reference, TOP_TOKEN_COUNT);
        let margin = f64::from(reference[reference_top[0]] - reference[candidate_top[0]]);
        let flip = (candidate_top[0] != reference_top[0]).then(|| TopTokenFlip {
            position: position.pos,
            seq: position.seq,
            candidate: candidate_top[0] as Token,
            reference: reference_top[0] as Token,
            margin,
            near_tie: margin <= MAX_NEAR_TIE_MARGIN.min(NEAR_TIE_NOISE_COUNT * noise),
        });
        let kl = compute_kl_divergence(candidate, candidate[candidate_top[0]], reference, reference[reference_top[0]]);
        let top5 = reference_top.iter().filter(|token| candidate_top.contains(token)).count() as f64
            / reference_top.len() as f64;
        Self { row_count: 1, kl, max_kl: kl, top1: f64::from(flip.is_none()), top5, flips: flip.into_iter().collect() }
    }

    pub(super) fn merge_with(mut self, other: Self) -> Self {
        let row_count = self.row_count + other.row_count;
        let compute_mean = |a: f64, b: f64| (a * self.row_count as f64 + b * other.row_count as f64) / row_count as f64;
        self.flips.extend(other.flips);
        Self {
            row_count,
            kl: compute_mean(self.kl, other.kl),
            max_kl: self.max_kl.max(other.max_kl),
            top1: compute_mean(self.top1, other.top1),
            top5: compute_mean(self.top5, other.top5),
            flips: self.flips,
        }
    }

    pub fn count_near_ties(&self) -> usize {
        self.flips.iter().filter(|flip| flip.near_tie).count()
    }
}
