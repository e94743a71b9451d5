//! Converts GPT-2 weights, which must be f32.

use anyhow::{Result, ensure};
use llama_parity::gguf::{Architecture, GgufWriter, ModelShape};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Config {
    n_layer: usize,
    n_embd: usize,
    n_head: usize,
    n_positions: usize,
    layer_norm_epsilon: f32,
}

/// The GGUF name and the Hugging Face name of each module in a layer.
const LAYER_TENSORS: [(&str, &str); 6] = [
    ("attn_norm", "ln_1"),
    ("attn_qkv", "attn.c_attn"),
    ("attn_output", "attn.c_proj"),
    ("ffn_norm", "ln_2"),
    ("ffn_up", "mlp.c_fc"),
    ("ffn_down", "mlp.c_proj"),
];

pub fn to_model_shape(config: Config) -> ModelShape {
    ModelShape {
        layer_count: config.n_layer,
        width: config.n_embd,
        ffn_width: 4 * config.n_embd,
        head_count: config.n_head,
        kv_head_count: config.n_head,
        context_length: config.n_positions,
        norm_epsilon: config.layer_norm_epsilon,
        ..ModelShape::SMALL
    }
}

/// Lists the GGUF name and the Hugging Face name of each tensor, in file order.
fn list_tensor_names(layer_count: usize) -> Vec<(String, String)> {
    let mut stems = Vec::new();
    for layer in 0..layer_count {
        for (gguf_stem, hf_stem) in LAYER_TENSORS {
            stems.push((format!("blk.{layer}.{gguf_stem}"), format!("h.{layer}.{hf_stem}")));
        }
    }
    stems.push(("output_norm".into(), "ln_f".into()));
    let mut names = Vec::new();
    for (gguf_stem, hf_stem) in stems {
        names.extend(["weight", "bias"].map(|suffix| (format!("{gguf_stem}.{suffix}"), format!("{hf_stem}.{suffix}"))));
    }
    names.push(("token_embd.weight".into(), "wte.weight".into()));
    names.push(("position_embd.weight".into(), "wpe.weight".into()));
    names
}

pub fn add_model<'a>(writer: &mut GgufWriter<'a>, shape: &ModelShape, weights: &'a SafeTensors) -> Result<()> {
    shape.write_metadata(Architecture::Gpt2, writer)?;
    for (gguf_name, hf_name) in list_tensor_names(shape.layer_count) {
        let tensor = weights.tensor(&hf_name)?;
        ensure!(tensor.dtype() == Dtype::F32, "{hf_name}: expected dtype F32, found {:?}", tensor.dtype());
        let (row_count, width, [row_stride, column_stride]) = match *tensor.shape() {
            // GPT-2's Conv1D modules store their weights transposed.
            [width, row_count] if gguf_name.starts_with("blk.") => (row_count, width, [1, row_count]),
            [_, width] if hf_name == "wte.weight" => (shape.vocabulary_size, width, [width, 1]),
            [row_count, width] => (row_count, width, [width, 1]),
            ref dimensions => (1, dimensions.iter().product(), [0, 1]),
        };
        writer.add_tensor(&gguf_name, row_count, width, move |row| {
            let values = tensor.data().as_chunks().0;
            (0..width).map(|column| f32::from_le_bytes(values[row * row_stride + column * column_stride])).collect()
        });
    }
    Ok(())
}
