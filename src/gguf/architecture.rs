//! The architectures that have a graph builder.

use clap::ValueEnum;
use strum::{Display, EnumString, VariantNames};

/// The string form is the value of `general.architecture`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, ValueEnum, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum Architecture {
    Llama,
    Qwen2,
    Qwen3,
    Qwen3moe,
    Gemma3,
    Phi3,
    Gpt2,
}
