//! Converts a small Hugging Face Llama with a byte-level BPE tokenizer, such as SmolLM2, or a GPT-2, to GGUF.
//!
//! `scripts/models` runs this to create the trained models that the tests use.

mod config;
mod gpt2;
mod llama;
mod tokenizer;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Parser;
use llama_parity::gguf::{GgufWriter, MetadataValue, ModelShape, WeightStorage};
use safetensors::SafeTensors;
use serde::de::DeserializeOwned;

use crate::config::CommonConfig;

#[derive(Parser)]
struct Options {
    /// The repository on Hugging Face, as OWNER/NAME
    repository: String,
    output: PathBuf,
    #[arg(long = "type", default_value = "F16")]
    storage: WeightStorage,
    /// llama.cpp's name for the pre-tokenizer
    #[arg(long, default_value = "smollm")]
    pre_tokenizer: String,
    /// Keep only the first LAYERS layers
    #[arg(long)]
    layers: Option<usize>,
    /// Keep only the first VOCAB tokens, and omit the tokenizer
    #[arg(long)]
    vocab: Option<usize>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (owner, name) = options
        .repository
        .split_once('/')
        .with_context(|| format!("expected a repository as OWNER/NAME, found {:?}", options.repository))?;
    let repository = hf_hub::HFClientSync::new()?.model(owner, name);
    let download_file = |file: &str| {
        repository.download_file().filename(file).send().with_context(|| format!("cannot download {file}"))
    };

    let config_path = download_file("config.json")?;
    let weight_bytes = fs::read(download_file("model.safetensors")?)?;
    let common_config: CommonConfig = read_json(&config_path)?;
    let weights = SafeTensors::deserialize(&weight_bytes)?;
    let truncate_shape = |shape: ModelShape| ModelShape {
        layer_count: options.layers.unwrap_or(shape.layer_count),
        vocabulary_size: options.vocab.unwrap_or(common_config.vocab_size),
        ..shape
    };
    let mut writer = GgufWriter::default();
    match common_config.model_type.as_str() {
        "llama" => {
            llama::add_model(&mut writer, &truncate_shape(llama::to_model_shape(read_json(&config_path)?)?), &weights)
        }
        "gpt2" => {
            gpt2::add_model(&mut writer, &truncate_shape(gpt2::to_model_shape(read_json(&config_path)?)), &weights)
        }
        model_type => bail!("expected model_type llama or gpt2, found {model_type}"),
    }?;
    writer.set_metadata("general.name", MetadataValue::String(name.into()))?;
    if options.vocab.is_some() {
        writer.set_metadata("tokenizer.ggml.model", MetadataValue::String("none".into()))?;
    } else {
        writer.set_metadata("tokenizer.ggml.pre", MetadataValue::String(options.pre_tokenizer))?;
        tokenizer::add_tokenizer(
            &mut writer,
            &common_config,
            read_json(&download_file("tokenizer.json")?)?,
            read_json(&download_file("tokenizer_config.json")?)?,
        )?;
    }
    writer.write_file(&options.output, options.storage)
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_slice(&fs::read(path)?).with_context(|| format!("cannot parse {}", path.display()))
}
