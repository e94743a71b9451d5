//! The arguments that describe a synthetic model.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};

use crate::gguf::{Architecture, ModelShape, RopeScaling, Synth, WeightStorage};
use crate::source::arguments::create_count_parser;

/// An architecture, and the shape that the options modify.
#[derive(Clone, Copy)]
struct BaseModel {
    architecture: Architecture,
    shape: ModelShape,
}

const PRESETS: [(&str, BaseModel); 1] =
    [("qwen2.5-0.5b", BaseModel { architecture: Architecture::Qwen2, shape: ModelShape::QWEN2_5_0_5B })];

#[derive(Args)]
pub struct SynthOptions {
    /// An architecture, which selects the small shape, or the name of a published model, which selects its shape
    #[arg(value_name = "ARCH", ignore_case = true, value_parser = create_base_model_parser())]
    base_model: BaseModel,
    /// The type of the weight matrices, such as F32, BF16, Q8_0 or Q6_K, or a quantization mix such as Q4_K_M
    #[arg(long = "type", value_name = "TYPE", default_value = "F16")]
    storage: WeightStorage,
    /// The random seed. The same arguments always produce the same file
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The number of layers [small: 4]
    #[arg(long, help_heading = "Shape", value_parser = create_count_parser(512))]
    layers: Option<usize>,
    /// The width of the residual stream [small: 256]
    #[arg(long, help_heading = "Shape", value_parser = create_count_parser(1 << 16))]
    width: Option<usize>,
    /// The width of the feed-forward block [small: 512]
    #[arg(long, help_heading = "Shape", value_parser = create_count_parser(1 << 18))]
    ffn: Option<usize>,
    /// The number of query heads [small: 4]
    #[arg(long, help_heading = "Shape", value_parser = create_count_parser(1 << 10))]
    heads: Option<usize>,
    /// The number of key and value heads [small: 2]
    #[arg(long, help_heading = "Shape", value_parser = create_count_parser(1 << 10))]
    kv_heads: Option<usize>,
    /// The head dimension [default: width / heads]
    #[arg(long, help_heading = "Shape", value_parser = create_count_parser(1 << 12))]
    head_size: Option<usize>,
    /// The vocabulary size [small: 512]
    #[arg(long, help_heading = "Shape", value_parser = create_count_parser(1 << 22))]
    vocab: Option<usize>,
    /// The RoPE base frequency, theta [small: 10000]
    #[arg(long, help_heading = "Shape")]
    rope_base: Option<f32>,
    /// The normalization epsilon [small: 1e-5]
    #[arg(long, help_heading = "Shape")]
    epsilon: Option<f32>,
    /// Use the embedding table as the output head [small: false]
    #[arg(long, help_heading = "Shape", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    tied: Option<bool>,
    /// Add Llama 3's RoPE frequency factors
    #[arg(long, help_heading = "Shape")]
    rope_factors: bool,
    /// Scale RoPE to four times the original context length
    #[arg(long, help_heading = "Shape", value_name = "KIND")]
    rope_scaling: Option<RopeScaling>,
    /// The number of experts in each layer of qwen3moe [small: 8]
    #[arg(long, help_heading = "Shape", value_parser = create_count_parser(512))]
    experts: Option<usize>,
    /// The number of experts that each token is routed to [small: 2]
    #[arg(long, help_heading = "Shape", value_parser = create_count_parser(512))]
    experts_used: Option<usize>,
    /// The sliding window length in alternate layers of gemma3 [small: 16]
    #[arg(long, help_heading = "Shape", value_parser = create_count_parser(1 << 20))]
    window: Option<usize>,
}

impl SynthOptions {
    pub fn to_synth(&self) -> Synth {
        let BaseModel { architecture, shape: base } = self.base_model;
        let shape = ModelShape {
            layer_count: self.layers.unwrap_or(base.layer_count),
            width: self.width.unwrap_or(base.width),
            ffn_width: self.ffn.unwrap_or(base.ffn_width),
            head_count: self.heads.unwrap_or(base.head_count),
            kv_head_count: self.kv_heads.unwrap_or(base.kv_head_count),
            head_size: self.head_size.or(base.head_size),
            vocabulary_size: self.vocab.unwrap_or(base.vocabulary_size),
            rope_base: self.rope_base.unwrap_or(base.rope_base),
            norm_epsilon: self.epsilon.unwrap_or(base.norm_epsilon),
            has_tied_head: self.tied.unwrap_or(base.has_tied_head),
            has_rope_factors: self.rope_factors || base.has_rope_factors,
            rope_scaling: self.rope_scaling,
            expert_counts: (
                self.experts.unwrap_or(base.expert_counts.0),
                self.experts_used.unwrap_or(base.expert_counts.1),
            ),
            sliding_window: self.window.unwrap_or(base.sliding_window),
            ..base
        };
        Synth { architecture, shape, storage: self.storage, seed: self.seed }
    }
}

fn create_base_model_parser() -> impl TypedValueParser<Value = BaseModel> {
    let architecture_names = Architecture::value_variants().iter().filter_map(ValueEnum::to_possible_value);
    let preset_names = PRESETS.map(|(name, _)| name.into());
    PossibleValuesParser::new(architecture_names.chain(preset_names)).try_map(|name| find_base_model(&name))
}

fn find_base_model(name: &str) -> Result<BaseModel, String> {
    if let Some(&(_, preset)) = PRESETS.iter().find(|(preset_name, _)| preset_name.eq_ignore_ascii_case(name)) {
        return Ok(preset);
    }
    let architecture = Architecture::from_str(name, true)?;
    Ok(BaseModel { architecture, shape: ModelShape::new_small(architecture) })
}
