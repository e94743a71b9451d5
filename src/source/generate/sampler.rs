//! Samples a token from logits.

use anyhow::{Result, ensure};
use rand::SeedableRng;
use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;
use rand_chacha::ChaCha8Rng;

use crate::numerics::top_k::select_top_k;
use crate::trace::Token;

#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingOptions {
    /// The softmax temperature; 0 selects the most probable token (greedy decoding)
    #[arg(long, default_value_t = 0.0)]
    pub temperature: f64,
    /// Sample from this many of the most probable tokens; 0 for all
    #[arg(long, default_value_t = 0)]
    pub top_k: usize,
    /// Sample from the smallest set of tokens that has this cumulative probability
    #[arg(long, default_value_t = 1.0)]
    pub top_p: f64,
    /// The random seed. The same seed produces the same text
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

pub struct Sampler {
    sampling: SamplingOptions,
    rng: ChaCha8Rng,
}

impl Sampler {
    pub fn new(sampling: SamplingOptions) -> Result<Self> {
        ensure!(
            (0.0..f64::INFINITY).contains(&sampling.temperature),
            "--temperature must be finite and non-negative, found {}",
            sampling.temperature
        );
        ensure!(
            sampling.top_p > 0.0 && sampling.top_p <= 1.0,
            "--top-p must be greater than 0 and at most 1, found {}",
            sampling.top_p
        );
        Ok(Self { sampling, rng: ChaCha8Rng::seed_from_u64(sampling.seed) })
    }

    /// Applies the temperature, then top-k, then top-p.
    pub fn sample(&mut self, logits: &[f32]) -> Result<Token> {
        let SamplingOptions { temperature, top_k, top_p, .. } = self.sampling;
        ensure!(
            logits.iter().all(|&logit| logit < f32::INFINITY),
            "the logits are not finite; run `compare` to find the first non-finite checkpoint"
        );
        let candidate_count = match top_k {
            _ if temperature == 0.0 => 1,
            0 => logits.len(),
            top_k => top_k,
        };
        let ranked_tokens = select_top_k(logits, candidate_count);
        if let [token] = ranked_tokens[..] {
            return Ok(token as Token);
        }
        let weights: Vec<f64> = ranked_tokens
            .iter()
            .map(|&token| (f64::from(logits[token] - logits[ranked_tokens[0]]) / temperature).exp())
            .collect();
        let mut remaining_mass = top_p * weights.iter().sum::<f64>();
        let nucleus = weights.iter().take_while(|&&weight| {
            let is_in_nucleus = remaining_mass > 0.0;
            remaining_mass -= weight;
            is_in_nucleus
        });
        Ok(ranked_tokens[WeightedIndex::new(nucleus)?.sample(&mut self.rng)] as Token)
    }
}
