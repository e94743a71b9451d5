//! Converts Llama weights, which must be bf16. RoPE scaling is not supported.

use anyhow::{Result, ensure};
use llama_parity::gguf::{Architecture, GgufWriter, ModelShape, WeightType};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Config {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    max_position_embeddings: usize,
    rope_theta: f32,
    rope_scaling: Option<serde_json::Value>,
    rms_norm_eps: f32,
    tie_word_embeddings: bool,
}

/// The GGUF name and the Hugging Face name of each module in a layer.
const LAYER_TENSORS: [(&str, &str); 9] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

pub fn to_model_shape(config: Config) -> Result<ModelShape> {
    ensure!(config.rope_scaling.is_none(), "config.json sets rope_scaling, which is not supported");
    Ok(ModelShape {
        layer_count: config.num_hidden_layers,
        width: config.hidden_size,
        ffn_width: config.intermediate_size,
        head_count: config.num_attention_heads,
        kv_head_count: config.num_key_value_heads,
        context_length: config.max_position_embeddings,
        rope_base: config.rope_theta,
        norm_epsilon: config.rms_norm_eps,
        has_tied_head: config.tie_word_embeddings,
        ..ModelShape::SMALL
    })
}

pub fn add_model<'a>(writer: &mut GgufWriter<'a>, shape: &ModelShape, weights: &'a SafeTensors) -> Result<()> {
    shape.write_metadata(Architecture::Llama, writer)?;
    let mut stems =
        vec![("token_embd".to_owned(), "model.embed_tokens".to_owned()), ("output_norm".into(), "model.norm".into())];
    if !shape.has_tied_head {
        stems.push(("output".into(), "lm_head".into()));
    }
    for layer in 0..shape.layer_count {
        stems.extend(LAYER_TENSORS.map(|(gguf_stem, hf_stem)| {
            (format!("blk.{layer}.{gguf_stem}"), format!("model.layers.{layer}.{hf_stem}"))
        }));
    }
    for (gguf_stem, hf_stem) in stems {
        let tensor = weights.tensor(&format!("{hf_stem}.weight"))?;
        ensure!(tensor.dtype() == Dtype::BF16, "{hf_stem}: expected dtype BF16, found {:?}", tensor.dtype());
        let (row_count, width) = match *tensor.shape() {
            [_, width] if gguf_stem == "token_embd" || gguf_stem == "output" => (shape.vocabulary_size, width),
            [row_count, width] => (row_count, width),
            _ => (1, shape.width),
        };
        // Hugging Face's RoPE pairs the two halves of a head. GGUF interleaves them, so RoPE pairs adjacent values.
        let is_permuted = gguf_stem.ends_with("attn_q") || gguf_stem.ends_with("attn_k");
        let head_size = shape.get_head_size();
        writer.add_tensor(&format!("{gguf_stem}.weight"), row_count, width, move |row| {
            let row_in_head = row % head_size;
            let hf_row = if is_permuted { row - row_in_head + row_in_head / 2 + row % 2 * head_size / 2 } else { row };
            let mut values = vec![0.0; width];
            WeightType::BF16.dequantize_values(&tensor.data()[hf_row * width * 2..][..width * 2], &mut values);
            values
        });
    }
    Ok(())
}
