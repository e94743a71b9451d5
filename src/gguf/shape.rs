//! The hyperparameters of a model to write, and their GGUF metadata keys.

use anyhow::Result;

use super::{Architecture, GgufWriter, MetadataValue};

#[derive(Clone, Copy, Debug)]
pub struct ModelShape {
    pub layer_count: usize,
    pub width: usize,
    pub ffn_width: usize,
    pub head_count: usize,
    pub kv_head_count: usize,
    /// Defaults to `width / head_count`.
    pub head_size: Option<usize>,
    pub vocabulary_size: usize,
    pub context_length: usize,
    pub rope_base: f32,
    pub norm_epsilon: f32,
    /// Whether the embedding table is also the output head.
    pub has_tied_head: bool,
    /// Whether RoPE's low frequencies are divided by per-frequency factors, as in Llama 3.1.
    pub has_rope_factors: bool,
    /// The RoPE scaling method. Its factor is always 4.
    pub rope_scaling: Option<RopeScaling>,
    /// The number of experts per layer and per token. Only `qwen3moe` uses it.
    pub expert_counts: (usize, usize),
    /// The sliding window in tokens. Only `gemma3` uses it.
    pub sliding_window: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum RopeScaling {
    Linear,
    Yarn,
}

impl ModelShape {
    /// A small shape whose widths are multiples of every weight type's block size.
    pub const SMALL: Self = Self {
        layer_count: 4,
        width: 256,
        ffn_width: 512,
        head_count: 4,
        kv_head_count: 2,
        head_size: None,
        vocabulary_size: 512,
        context_length: 32_768,
        rope_base: 10_000.0,
        norm_epsilon: 1e-5,
        has_tied_head: false,
        has_rope_factors: false,
        rope_scaling: None,
        expert_counts: (8, 2),
        sliding_window: 16,
    };

    pub const QWEN2_5_0_5B: Self = Self {
        layer_count: 24,
        width: 896,
        ffn_width: 4864,
        head_count: 14,
        kv_head_count: 2,
        vocabulary_size: 151_936,
        rope_base: 1e6,
        norm_epsilon: 1e-6,
        has_tied_head: true,
        ..Self::SMALL
    };

    /// Returns [`Self::SMALL`], adjusted to the conventions of `architecture`.
    pub fn new_small(architecture: Architecture) -> Self {
        match architecture {
            Architecture::Gpt2 => Self { kv_head_count: 4, context_length: 4096, has_tied_head: true, ..Self::SMALL },
            Architecture::Gemma3 => Self { rope_base: 1e6, has_tied_head: true, ..Self::SMALL },
            _ => Self::SMALL,
        }
    }

    /// Returns the number of rotated values per head. For `phi3` it is three quarters of the head, as in Phi-4-mini.
    pub(super) fn get_n_rot(&self, architecture: Architecture) -> usize {
        if architecture == Architecture::Phi3 {
            (self.get_head_size() * 3 / 8).max(1) * 2
        } else {
            self.get_head_size()
        }
    }

    pub fn get_head_size(&self) -> usize {
        self.head_size.unwrap_or(self.width / self.head_count)
    }

    /// Sets `general.architecture` and the metadata keys of this shape.
    pub fn write_metadata(&self, architecture: Architecture, writer: &mut GgufWriter) -> Result<()> {
        let name = architecture.to_string();
        let to_integer = |count: usize| MetadataValue::Int(count as i64);
        let mut entries = vec![
            ("block_count", to_integer(self.layer_count)),
            ("context_length", to_integer(self.context_length)),
            ("embedding_length", to_integer(self.width)),
            ("feed_forward_length", to_integer(self.ffn_width)),
            ("vocab_size", to_integer(self.vocabulary_size)),
            ("attention.head_count", to_integer(self.head_count)),
            ("attention.head_count_kv", to_integer(self.kv_head_count)),
            ("attention.key_length", to_integer(self.get_head_size())),
            ("attention.value_length", to_integer(self.get_head_size())),
        ];
        if architecture != Architecture::Gpt2 {
            entries.extend([
                ("attention.layer_norm_rms_epsilon", MetadataValue::Float(self.norm_epsilon)),
                ("rope.dimension_count", to_integer(self.get_n_rot(architecture))),
                ("rope.freq_base", MetadataValue::Float(self.rope_base)),
            ]);
        }
        // These values are chosen to have a measurable effect on a short prompt.
        entries.extend(match architecture {
            Architecture::Gpt2 => vec![("attention.layer_norm_epsilon", MetadataValue::Float(self.norm_epsilon))],
            Architecture::Gemma3 => vec![
                ("attention.sliding_window", to_integer(self.sliding_window)),
                ("attention.sliding_window_pattern", to_integer(2)),
                ("final_logit_softcapping", MetadataValue::Float(5.0)),
            ],
            Architecture::Phi3 => vec![("rope.scaling.attn_factor", MetadataValue::Float(1.19))],
            Architecture::Qwen3moe => vec![
                ("expert_count", to_integer(self.expert_counts.0)),
                ("expert_used_count", to_integer(self.expert_counts.1)),
                ("expert_feed_forward_length", to_integer(self.ffn_width)),
            ],
            Architecture::Llama | Architecture::Qwen2 | Architecture::Qwen3 => Vec::new(),
        });
        if let Some(scaling) = self.rope_scaling {
            entries.extend([
                ("rope.scaling.type", MetadataValue::String(scaling.to_string())),
                ("rope.scaling.factor", MetadataValue::Float(4.0)),
            ]);
        }
        if self.rope_scaling.is_some() || architecture == Architecture::Phi3 {
            entries.push(("rope.scaling.original_context_length", to_integer(256)));
        }
        writer.set_metadata("general.architecture", MetadataValue::String(name.clone()))?;
        for (key, value) in entries {
            writer.set_metadata(&format!("{name}.{key}"), value)?;
        }
        Ok(())
    }
}
