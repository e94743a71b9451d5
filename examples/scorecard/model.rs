//! The test engine's weights and hyperparameters.

use std::collections::HashMap;

use llama_parity::gguf::{Gguf, MetadataValue, Weight};

/// A dequantized weight, in row-major order.
pub struct Tensor {
    pub name: String,
    pub values: Vec<f32>,
    pub column_count: usize,
    /// The type in the GGUF file, such as `Q8_0`.
    pub weight_type: String,
}

impl Tensor {
    pub fn from_weight(weight: &Weight) -> Self {
        Self {
            name: weight.name.to_string(),
            values: weight.dequantize_all(),
            column_count: weight.width,
            weight_type: weight.weight_type.to_string(),
        }
    }

    pub fn is_quantized(&self) -> bool {
        self.weight_type.starts_with('Q')
    }

    /// Returns the values that result from reading the buffer in column-major order.
    pub fn read_column_major(&self) -> Vec<f32> {
        let row_count = self.values.len() / self.column_count;
        (0..self.values.len())
            .map(|index| self.values[index % self.column_count * row_count + index / self.column_count])
            .collect()
    }
}

pub struct Model {
    pub tensors: HashMap<String, Tensor>,
    pub layer_count: usize,
    pub head_count: usize,
    pub kv_head_count: usize,
    pub head_size: usize,
    pub rope_base: f32,
    pub epsilon: f32,
    /// Whether RoPE pairs adjacent columns, instead of the two halves of a head.
    pub is_rope_interleaved: bool,
}

impl Model {
    pub fn load(file: &Gguf) -> Self {
        let get_count = |key| file.get_count(key).unwrap_or_else(|| panic!("missing integer metadata key {key}"));
        let get_float = |key: &str| match file.get_metadata(&format!("{}.{key}", file.get_architecture())) {
            Some(MetadataValue::Float(value)) => value,
            _ => panic!("missing float metadata key {key}"),
        };
        Self {
            tensors: file.iter_weights().map(|weight| (weight.name.to_string(), Tensor::from_weight(weight))).collect(),
            layer_count: get_count("block_count"),
            head_count: get_count("attention.head_count"),
            kv_head_count: get_count("attention.head_count_kv"),
            head_size: get_count("attention.key_length"),
            rope_base: get_float("rope.freq_base"),
            epsilon: get_float("attention.layer_norm_rms_epsilon"),
            is_rope_interleaved: file.get_architecture() == "llama",
        }
    }
}

/// Returns the source of element `index` when the heads of Q or K are permuted to the other RoPE layout.
/// `is_interleaved` describes the source.
pub fn permute_qk_index(index: usize, head_size: usize, is_interleaved: bool) -> usize {
    let offset = index % head_size;
    let source_offset = if is_interleaved {
        offset % (head_size / 2) * 2 + offset / (head_size / 2)
    } else {
        offset / 2 + offset % 2 * head_size / 2
    };
    index - offset + source_offset
}
