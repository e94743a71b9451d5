//! Synthetic models with seeded random weights.
//!
//! A newly initialized model has norm weights of 1, biases of 0 and uniform attention, so an engine that computes all
//! three incorrectly can still match. These weights are sampled so that each of the three affects the output.

use std::path::Path;

use anyhow::{Result, ensure};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Architecture, Gguf, GgufWriter, MetadataValue, ModelShape, WeightStorage, WeightType};

/// The specification of a synthetic model. Equal fields produce identical files.
#[derive(Clone, Copy, Debug)]
pub struct Synth {
    pub architecture: Architecture,
    pub shape: ModelShape,
    pub storage: WeightStorage,
    pub seed: u64,
}

/// The gain of Q and of K. Attention scores then have a standard deviation of about 2, so that attention is neither
/// uniform nor one-hot.
const QK_GAIN: f32 = 1.3;
/// The standard deviation of norm weights, relative to their mean.
const NORM_STD_DEV: f32 = 0.25;
/// The standard deviation of biases at a gain of 1.
const BIAS_STD_DEV: f32 = 0.5;

impl Synth {
    /// Specifies a small F16 model with seed 0.
    pub fn new(architecture: Architecture) -> Self {
        Self {
            architecture,
            shape: ModelShape::new_small(architecture),
            storage: WeightStorage::Uniform(WeightType::F16),
            seed: 0,
        }
    }

    /// Returns whether `model` has the `general.name` that [`Self::write_file`] sets.
    pub fn is_synthetic(model: &Gguf) -> bool {
        model.get_string("general.name").is_some_and(|name| name == format!("synthetic {}", model.get_architecture()))
    }

    pub fn write_file(&self, path: &Path) -> Result<()> {
        self.validate_shape()?;
        let mut writer = GgufWriter::default();
        self.shape.write_metadata(self.architecture, &mut writer)?;
        writer.set_metadata("general.name", MetadataValue::String(format!("synthetic {}", self.architecture)))?;
        writer.set_metadata("tokenizer.ggml.model", MetadataValue::String("none".into()))?;
        self.add_weights(&mut writer);
        writer.write_file(path, self.storage)
    }

    fn validate_shape(&self) -> Result<()> {
        let architecture = self.architecture;
        let ModelShape { width, head_count, kv_head_count, rope_base, norm_epsilon: epsilon, .. } = self.shape;
        let (expert_count, used_expert_count) = self.shape.expert_counts;
        ensure!(
            (1.0..f32::INFINITY).contains(&rope_base),
            "expected a finite RoPE base of at least 1, found {rope_base}"
        );
        ensure!((0.0..1.0).contains(&epsilon), "expected an epsilon of at least 0 and below 1, found {epsilon}");
        ensure!(
            head_count.is_multiple_of(kv_head_count),
            "the head count ({head_count}) is not a multiple of the KV head count ({kv_head_count})"
        );
        ensure!(
            self.shape.head_size.is_some() || width.is_multiple_of(head_count),
            "the width ({width}) is not a multiple of the head count ({head_count})"
        );
        let head_size = self.shape.get_head_size();
        ensure!(head_size.is_multiple_of(2), "expected an even head size for RoPE, found {head_size}");
        ensure!(
            !self.shape.has_rope_factors || architecture == Architecture::Llama,
            "RoPE factors require architecture llama, found {architecture}"
        );
        if matches!(architecture, Architecture::Qwen2 | Architecture::Phi3 | Architecture::Gpt2) {
            ensure!(
                head_size * head_count == width,
                "{architecture} requires head count ({head_count}) * head size ({head_size}) to equal width ({width})"
            );
        }
        ensure!(self.shape.rope_scaling.is_none() || architecture != Architecture::Gpt2, "gpt2 has no RoPE to scale");
        ensure!(
            used_expert_count <= expert_count,
            "the used expert count ({used_expert_count}) exceeds the expert count ({expert_count})"
        );
        Ok(())
    }

    fn add_weights(&self, writer: &mut GgufWriter) {
        let ModelShape { layer_count, width, vocabulary_size, context_length, .. } = self.shape;
        let mut sampler =
            WeightSampler { writer, seed: self.seed, has_biases: self.architecture == Architecture::Gpt2 };
        sampler.add_matrix("token_embd", vocabulary_size, width, 1.0);
        if self.architecture == Architecture::Gpt2 {
            sampler.add_matrix("position_embd", context_length, width, 1.0);
        }
        for layer in 0..layer_count {
            self.add_layer(&mut sampler, layer);
        }
        sampler.add_norm("output_norm", width, 1.0);
        if !self.shape.has_tied_head {
            sampler.add_matrix("output", vocabulary_size, width, 1.0);
        }
        if self.shape.has_rope_factors {
            self.add_rope_factors(writer, "rope_freqs.weight", 8.0);
        } else if self.architecture == Architecture::Phi3 {
            self.add_rope_factors(writer, "rope_factors_short.weight", 1.5);
            self.add_rope_factors(writer, "rope_factors_long.weight", 8.0);
        }
    }

    /// Adds factors that rise from 1 to `max_factor`, as in Llama 3.1, but at frequencies that affect a short prompt.
    fn add_rope_factors(&self, writer: &mut GgufWriter, name: &str, max_factor: f32) {
        let pair_count = self.shape.get_n_rot(self.architecture) / 2;
        let compute_factor =
            move |pair_index| (28.0 * pair_index as f32 / pair_count as f32 - 3.0).clamp(1.0, max_factor);
        writer.add_tensor(name, 1, pair_count, move |_| (0..pair_count).map(compute_factor).collect());
    }

    fn add_layer(&self, sampler: &mut WeightSampler, layer: usize) {
        use Architecture::{Gemma3, Gpt2, Phi3, Qwen2, Qwen3, Qwen3moe};
        let ModelShape { layer_count, width, ffn_width, head_count, kv_head_count, .. } = self.shape;
        let head_size = self.shape.get_head_size();
        let query_width = head_count * head_size;
        let kv_width = kv_head_count * head_size;
        let format_stem = |name: &str| format!("blk.{layer}.{name}");
        // Each branch adds a similar variance to the residual stream, as in a trained model, which limits error growth.
        let branch_gain = (2.0 * layer_count as f32).sqrt().recip();
        sampler.add_norm(&format_stem("attn_norm"), width, 1.0);
        if matches!(self.architecture, Phi3 | Gpt2) {
            sampler.add_linear(&format_stem("attn_qkv"), query_width + 2 * kv_width, width, QK_GAIN);
        } else {
            for (name, row_count, gain) in
                [("attn_q", query_width, QK_GAIN), ("attn_k", kv_width, QK_GAIN), ("attn_v", kv_width, 1.0)]
            {
                sampler.add_matrix(&format_stem(name), row_count, width, gain);
                if self.architecture == Qwen2 {
                    sampler.add_bias(&format_stem(name), row_count, 1.0);
                }
            }
        }
        if matches!(self.architecture, Qwen3 | Qwen3moe | Gemma3) {
            sampler.add_norm(&format_stem("attn_q_norm"), head_size, QK_GAIN);
            sampler.add_norm(&format_stem("attn_k_norm"), head_size, QK_GAIN);
        }
        sampler.add_linear(&format_stem("attn_output"), width, query_width, branch_gain);
        sampler.add_norm(&format_stem("ffn_norm"), width, 1.0);
        if self.architecture == Qwen3moe {
            let (expert_count, _) = self.shape.expert_counts;
            sampler.add_matrix(&format_stem("ffn_gate_inp"), expert_count, width, 1.0);
            for (name, row_count, column_count, gain) in [
                ("ffn_gate_exps", ffn_width, width, 1.0),
                ("ffn_up_exps", ffn_width, width, 1.0),
                ("ffn_down_exps", width, ffn_width, branch_gain),
            ] {
                sampler.add_matrix(&format_stem(name), expert_count * row_count, column_count, gain);
                sampler.writer.reshape_last_tensor(expert_count);
            }
            return;
        }
        if !matches!(self.architecture, Phi3 | Gpt2) {
            sampler.add_matrix(&format_stem("ffn_gate"), ffn_width, width, 1.0);
        }
        let up_row_count = if self.architecture == Phi3 { 2 * ffn_width } else { ffn_width };
        sampler.add_linear(&format_stem("ffn_up"), up_row_count, width, 1.0);
        sampler.add_linear(&format_stem("ffn_down"), width, ffn_width, branch_gain);
        if self.architecture == Gemma3 {
            sampler.add_norm(&format_stem("post_attention_norm"), width, branch_gain);
            sampler.add_norm(&format_stem("post_ffw_norm"), width, branch_gain);
        }
    }
}

/// Adds normally distributed tensors to a writer. A `stem` is a tensor name without `.weight` or `.bias`.
struct WeightSampler<'a, 'b> {
    writer: &'a mut GgufWriter<'b>,
    seed: u64,
    /// Whether every norm and projection has a bias.
    has_biases: bool,
}

impl WeightSampler<'_, '_> {
    /// Adds a matrix that multiplies the RMS of its input by `gain`.
    fn add_matrix(&mut self, stem: &str, row_count: usize, width: usize, gain: f32) {
        self.add_normal_tensor(&format!("{stem}.weight"), row_count, width, 0.0, gain / (width as f32).sqrt());
    }

    fn add_linear(&mut self, stem: &str, row_count: usize, width: usize, gain: f32) {
        self.add_matrix(stem, row_count, width, gain);
        if self.has_biases {
            self.add_bias(stem, row_count, gain);
        }
    }

    fn add_bias(&mut self, stem: &str, width: usize, gain: f32) {
        self.add_normal_tensor(&format!("{stem}.bias"), 1, width, 0.0, gain * BIAS_STD_DEV);
    }

    fn add_norm(&mut self, stem: &str, width: usize, gain: f32) {
        self.add_normal_tensor(&format!("{stem}.weight"), 1, width, gain, gain * NORM_STD_DEV);
        if self.has_biases {
            self.add_bias(stem, width, NORM_STD_DEV);
        }
    }

    /// Each tensor has its own seed and each row its own stream, so the values do not depend on evaluation order.
    fn add_normal_tensor(&mut self, name: &str, row_count: usize, width: usize, mean: f32, std_dev: f32) {
        let seed = xxh3_64_with_seed(name.as_bytes(), self.seed);
        self.writer.add_tensor(name, row_count, width, move |row_index| {
            let mut rng = ChaCha8Rng::seed_from_u64(seed);
            rng.set_stream(row_index as u64);
            (0..width).map(|_| mean + std_dev * rng.sample::<f32, _>(StandardNormal)).collect()
        });
    }
}
