//! Thresholds on logits, sampled tokens and embeddings.

use std::f64::consts::{LN_2, SQRT_2};

/// The logits of a trained model stay within a few hundred, so one beyond this was read from the wrong memory.
pub const MAX_PLAUSIBLE_LOGIT: f64 = 1e4;

/// The highest value in common use for masking a token.
pub const MAX_MASKED_LOGIT: f32 = -1e4;

/// Logits may omit the padding of the vocabulary, which is under a tenth of it.
pub const MIN_LOGIT_WIDTH_PERCENT: usize = 90;

/// Two tokens are a near tie if noise could close their margin: four standard deviations of the difference of two logits.
pub const NEAR_TIE_NOISE_COUNT: f64 = 4.0 * SQRT_2;

/// Whatever the noise, a near tie requires that the reference finds the second token at least half as likely as the first.
pub const MAX_NEAR_TIE_MARGIN: f64 = LN_2;

/// A correct sampler selects a token with a smaller tail probability than this once in 100,000 draws.
pub const MIN_TAIL_PROBABILITY: f64 = 1e-5;

/// A correct sampler falls below this in most of [`MIN_REPEATED_SAMPLE_COUNT`] draws three times in a million.
pub const MIN_REPEATED_TAIL_PROBABILITY: f64 = 1e-3;

/// The fewest draws in which a majority is more than one draw and less than all.
pub const MIN_REPEATED_SAMPLE_COUNT: usize = 3;

/// An embedding is a token's if its cosine with that row of the table is at least this: 1 / √(1 + 0.05²). bf16 and three
/// printed digits give a relative error well below 0.05.
pub const MIN_EMBEDDING_COSINE: f32 = 0.9988;

/// With fewer values than this, some row of a large table reaches [`MIN_EMBEDDING_COSINE`] by chance.
pub const MIN_EMBEDDING_VALUE_COUNT: usize = 8;

/// This many values distinguish any two embeddings, so more are not compared.
pub const MAX_EMBEDDING_VALUE_COUNT: usize = 64;
