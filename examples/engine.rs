//! A minimal engine for a GGUF model of the llama architecture with F32 weights. It evaluates one token per forward
//! call. The `tap::` calls are the only instrumentation.

use std::collections::HashMap;
use std::{env, fs};

use llama_parity::tap;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let get_path = |variable| env::var(variable).map_err(|_| format!("{variable} must be set to a file path"));
    let model = Model::from_gguf(&fs::read(get_path("PARITY_MODEL")?)?);
    let mut caches = vec![KvCache::new(); model.get_integer("block_count")];
    let probe = fs::read_to_string(get_path("PARITY_PROBE")?)?;
    let first_sequence = probe.lines().filter_map(|line| line.split('|').next()).flat_map(str::split_whitespace);
    for (pos, token) in first_sequence.enumerate() {
        model.forward(token.parse()?, pos, &mut caches);
    }
    Ok(())
}

/// The keys and values of one layer, indexed by position.
type KvCache = Vec<[Vec<f32>; 2]>;

struct Model {
    /// The bit pattern of each numeric metadata value.
    metadata: HashMap<String, u32>,
    weights: HashMap<String, Vec<f32>>,
}

impl Model {
    fn forward(&self, token: usize, pos: usize, caches: &mut [KvCache]) -> Vec<f32> {
        let width = self.get_integer("embedding_length");
        tap::begin(pos, &[token]);
        let mut x = self.weights["token_embd"][token * width..][..width].to_vec();
        tap::record("embedding", width, &x);
        for (layer, cache) in caches.iter_mut().enumerate() {
            let format_name = |suffix: &str| format!("blk.{layer}.{suffix}");
            let normed = self.apply_rms_norm(&x, &format_name("attn_norm"));
            let [q, k, v] =
                ["attn_q", "attn_k", "attn_v"].map(|suffix| self.apply_matmul(&normed, &format_name(suffix)));
            cache.push([self.apply_rope(&k, pos), v]);
            let attention = self.compute_attention(&self.apply_rope(&q, pos), cache);
            x = add(&x, &self.apply_matmul(&attention, &format_name("attn_output")));
            let normed = self.apply_rms_norm(&x, &format_name("ffn_norm"));
            let [gate, up] = ["ffn_gate", "ffn_up"].map(|suffix| self.apply_matmul(&normed, &format_name(suffix)));
            let swiglu: Vec<_> = gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
            x = add(&x, &self.apply_matmul(&swiglu, &format_name("ffn_down")));
            tap::record(format_args!("blk.{layer}.out"), width, &x);
        }
        let normed = self.apply_rms_norm(&x, "output_norm");
        tap::record("output_norm", width, &normed);
        let logits =
            self.apply_matmul(&normed, if self.weights.contains_key("output") { "output" } else { "token_embd" });
        tap::record("logits", logits.len(), &logits);
        tap::end();
        logits
    }

    fn get_integer(&self, key: &str) -> usize {
        self.metadata[&format!("llama.{key}")] as usize
    }

    fn get_float(&self, key: &str) -> f32 {
        f32::from_bits(self.get_integer(key) as u32)
    }

    fn get_head_size(&self) -> usize {
        self.get_integer("embedding_length") / self.get_integer("attention.head_count")
    }

    fn apply_rms_norm(&self, x: &[f32], weight_name: &str) -> Vec<f32> {
        let rms = (compute_dot(x, x) / x.len() as f32 + self.get_float("attention.layer_norm_rms_epsilon")).sqrt();
        x.iter().zip(&self.weights[weight_name]).map(|(x, weight)| x / rms * weight).collect()
    }

    fn apply_matmul(&self, x: &[f32], weight_name: &str) -> Vec<f32> {
        self.weights[weight_name].chunks(x.len()).map(|row| compute_dot(row, x)).collect()
    }

    fn apply_rope(&self, x: &[f32], pos: usize) -> Vec<f32> {
        let head_size = self.get_head_size();
        let base = self.get_float("rope.freq_base");
        let rotated = x.chunks(2).enumerate().flat_map(|(pair_index, pair)| {
            let frequency = base.powf(-((2 * pair_index % head_size) as f32) / head_size as f32);
            let (sin, cos) = (pos as f32 * frequency).sin_cos();
            [pair[0] * cos - pair[1] * sin, pair[0] * sin + pair[1] * cos]
        });
        rotated.collect()
    }

    fn compute_attention(&self, q: &[f32], cache: &KvCache) -> Vec<f32> {
        let head_size = self.get_head_size();
        let heads_per_kv_head = q.len() / cache[0][0].len();
        let output = q.chunks(head_size).enumerate().flat_map(|(head, q)| {
            let kv_offset = head / heads_per_kv_head * head_size;
            let scores: Vec<_> =
                cache.iter().map(|[k, _]| compute_dot(q, &k[kv_offset..]) / (head_size as f32).sqrt()).collect();
            let max_score = scores.iter().copied().fold(f32::MIN, f32::max);
            let exp_scores: Vec<_> = scores.iter().map(|score| (score - max_score).exp()).collect();
            let exp_sum: f32 = exp_scores.iter().sum();
            (kv_offset..kv_offset + head_size).map(move |column| {
                cache.iter().zip(&exp_scores).map(|([_, v], exp_score)| exp_score / exp_sum * v[column]).sum::<f32>()
            })
        });
        output.collect()
    }

    fn from_gguf(bytes: &[u8]) -> Self {
        let mut reader = GgufReader { remaining: bytes };
        assert!(reader.read_bytes(8) == b"GGUF\x03\0\0\0", "the model must be a GGUF file of version 3");
        let tensor_count = reader.read_integer(8);
        let metadata_count = reader.read_integer(8);
        let metadata = (0..metadata_count).map(|_| (reader.read_string(), reader.read_typed_value() as u32)).collect();
        let tensor_infos = Vec::from_iter((0..tensor_count).map(|_| {
            let name = reader.read_string().replace(".weight", "");
            let dimension_count = reader.read_integer(4);
            let value_count: usize = (0..dimension_count).map(|_| reader.read_integer(8)).product();
            assert!(reader.read_integer(4) == 0, "tensor {name} must have type F32");
            let offset = reader.read_integer(8);
            (name, offset..offset + value_count * size_of::<f32>())
        }));
        let data = &bytes[(bytes.len() - reader.remaining.len()).next_multiple_of(32)..];
        let decode_f32 = |bytes: &[u8]| bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect();
        let weights = tensor_infos.into_iter().map(|(name, range)| (name, decode_f32(&data[range]))).collect();
        Self { metadata, weights }
    }
}

fn compute_dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

const GGUF_TYPE_STRING: usize = 8;
const GGUF_TYPE_ARRAY: usize = 9;
/// The size in bytes of each scalar GGUF type, indexed by type id.
const GGUF_TYPE_SIZES: [usize; 13] = [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8];

struct GgufReader<'a> {
    remaining: &'a [u8],
}

impl GgufReader<'_> {
    fn read_bytes(&mut self, byte_count: usize) -> &[u8] {
        self.remaining.split_off(..byte_count).expect("the GGUF file is truncated")
    }

    fn read_integer(&mut self, byte_count: usize) -> usize {
        self.read_bytes(byte_count).iter().rfold(0, |value, &byte| value << 8 | usize::from(byte))
    }

    fn read_string(&mut self) -> String {
        let length = self.read_integer(8);
        String::from_utf8_lossy(self.read_bytes(length)).into()
    }

    fn read_typed_value(&mut self) -> usize {
        let type_id = self.read_integer(4);
        self.read_value(type_id)
    }

    /// Returns the bit pattern of a scalar, or the length of a string or an array.
    fn read_value(&mut self, type_id: usize) -> usize {
        match type_id {
            GGUF_TYPE_STRING => self.read_string().len(),
            GGUF_TYPE_ARRAY => {
                let element_type_id = self.read_integer(4);
                let length = self.read_integer(8);
                for _ in 0..length {
                    self.read_value(element_type_id);
                }
                length
            }
            _ => self.read_integer(GGUF_TYPE_SIZES[type_id]),
        }
    }
}
