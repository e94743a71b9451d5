//! The names of the scorecard's models, and modified copies of GGUF files.

use std::path::Path;

use anyhow::Result;
use llama_parity::gguf::{Gguf, GgufWriter, MetadataValue};

use crate::model::Tensor;

// Model names are part of case labels, which are seeds: see `Runner::create_rng`. The name of a synthetic model is its
// arguments to `llama-parity synth`.
pub const LLAMA: &str = "llama --rope-factors";
pub const QWEN2: &str = "qwen2 --layers 6 --rope-base 1e6 --tied";
pub const QWEN3: &str = "qwen3 --head-size 128 --epsilon 1e-6";
/// The model given by `--real`.
pub const REAL: &str = "real";
/// The first [`TRUNCATED_LAYER_COUNT`] layers of [`REAL`].
pub const TRUNCATED: &str = "slice";
pub const TRUNCATED_LAYER_COUNT: usize = 6;

/// Copies up to `max_layer_count` layers of `source` as `weight_type`. Applies `edit_tensor` to each tensor, and sets
/// `metadata`, whose keys have no architecture prefix.
pub fn copy_model(
    source: &Path,
    destination: &Path,
    weight_type: &str,
    max_layer_count: usize,
    edit_tensor: impl Fn(&Gguf, &mut Tensor),
    metadata: &[(&str, MetadataValue)],
) -> Result<()> {
    let model = Gguf::open(source)?;
    let layer_count = max_layer_count.min(model.get_count("block_count").unwrap_or(0));
    let mut writer = GgufWriter::with_metadata_from(&model);
    for (key, value) in metadata.iter().cloned().chain([("block_count", MetadataValue::Int(layer_count as i64))]) {
        writer.set_metadata(&format!("{}.{key}", model.get_architecture()), value)?;
    }
    for weight in model.iter_weights() {
        if parse_layer_index(&weight.name).is_some_and(|layer| layer >= layer_count) {
            continue;
        }
        let mut tensor = Tensor::from_weight(weight);
        edit_tensor(&model, &mut tensor);
        writer.add_tensor(&weight.name, weight.row_count, weight.width, move |row| {
            tensor.values[row * tensor.column_count..][..tensor.column_count].to_vec()
        });
    }
    writer.write_file(destination, weight_type.parse().map_err(anyhow::Error::msg)?)
}

/// Returns N for a weight or checkpoint name of the form `blk.N.*`.
pub fn parse_layer_index(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}
