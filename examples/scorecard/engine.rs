//! A conventional transformer forward pass, with faults that can be enabled individually.
//!
//! It reads its weights as f32 through the library's GGUF reader, and shares no other code with llama-parity.

use half::bf16;
use rayon::prelude::*;

use crate::faults::{Fault, InjectedFault};
use crate::model::{Model, Tensor, permute_qk_index};
use crate::numeric_format::{NumericFormat, round_to_f16};
use crate::traces::{Checkpoints, Rows};

#[derive(Clone, Copy)]
pub struct RunConfig<'a> {
    pub model: &'a Model,
    pub format: NumericFormat,
    pub faults: &'a [InjectedFault],
    /// Whether to permute Q and K to the other RoPE layout, as Hugging Face does for Llama, and pair RoPE to match.
    pub permutes_qk: bool,
    /// A checkpoint name, or a prefix that ends in `.`, to compute in f32. This measures the rounding noise there.
    pub f32_checkpoints: Option<&'a str>,
    /// If set, the forward pass stops after this layer.
    pub last_layer: Option<usize>,
}

impl<'a> RunConfig<'a> {
    /// Creates the configuration of a complete run without faults.
    pub fn new(model: &'a Model, format: NumericFormat) -> Self {
        Self { model, format, faults: &[], permutes_qk: false, f32_checkpoints: None, last_layer: None }
    }
}

struct Engine<'a> {
    config: RunConfig<'a>,
    /// The keys and values of each layer.
    kv_caches: Vec<(Rows, Rows)>,
    checkpoints: Checkpoints,
    /// The index of the next checkpoint in the current forward call.
    checkpoint_index: usize,
    layer: Option<usize>,
    /// The first position of the current forward call.
    start_position: usize,
    /// The length of the current forward call.
    token_count: usize,
}

/// Evaluates one sequence, given the tokens of each forward call.
pub fn run_sequence(config: RunConfig, calls: &[Vec<u32>]) -> Checkpoints {
    let mut engine = Engine {
        config,
        kv_caches: vec![Default::default(); config.model.layer_count],
        checkpoints: Checkpoints::new(),
        checkpoint_index: 0,
        layer: None,
        start_position: 0,
        token_count: 0,
    };
    for tokens in calls {
        engine.checkpoint_index = 0;
        engine.layer = None;
        engine.token_count = tokens.len();
        engine.forward(tokens);
        engine.start_position += tokens.len();
    }
    engine.checkpoints
}

impl Engine<'_> {
    fn has_fault(&self, fault: Fault) -> bool {
        self.config
            .faults
            .iter()
            .any(|injected| injected.fault == fault && injected.is_active(self.layer, self.token_count))
    }

    /// Returns `stage` with the prefix of the current layer.
    fn qualify_name(&self, stage: &str) -> String {
        self.layer.map_or(stage.into(), |layer| format!("blk.{layer}.{stage}"))
    }

    fn get_format(&self, stage: &str) -> NumericFormat {
        let name = self.qualify_name(stage);
        let matches_name = |pattern: &str| name == pattern || pattern.ends_with('.') && name.starts_with(pattern);
        if self.config.f32_checkpoints.is_some_and(matches_name) { NumericFormat::F32 } else { self.config.format }
    }

    /// Rounds `rows` to the storage dtype, appends them to the checkpoint of `stage`, and returns them.
    fn store_output(&mut self, stage: &str, mut rows: Rows) -> Rows {
        let format = self.get_format(stage);
        rows.iter_mut().flatten().for_each(|x| *x = format.round_to_storage(*x));
        let name = self.qualify_name(stage);
        self.checkpoints.entry(self.checkpoint_index).or_insert((name, Vec::new())).1.extend(rows.iter().cloned());
        self.checkpoint_index += 1;
        rows
    }

    fn forward(&mut self, tokens: &[u32]) {
        let model = self.config.model;
        let table = &model.tensors["token_embd.weight"];
        let scale = if self.has_fault(Fault::EmbeddingScaled) { (table.column_count as f32).sqrt() } else { 1.0 };
        let embeddings = tokens.iter().map(|&token| {
            let row = &table.values[token as usize * table.column_count..][..table.column_count];
            row.iter().map(|x| x * scale).collect()
        });
        let mut hidden = self.store_output("embedding", embeddings.collect());
        for layer in 0..self.config.last_layer.map_or(model.layer_count, |last| last + 1) {
            self.layer = Some(layer);
            let normalized = self.apply_norm("attn_norm", &hidden);
            let [mut q, mut k, v] = ["attn_q", "attn_k", "attn_v"].map(|stage| self.apply_linear(stage, &normalized));
            if model.tensors.contains_key("blk.0.attn_q_norm.weight") {
                q = self.apply_norm("attn_q_norm", &q);
                k = self.apply_norm("attn_k_norm", &k);
            }
            let q = self.apply_rope("q_rope", q);
            let k = self.apply_rope("k_rope", k);
            let attention = self.compute_attention(&q, k, v);
            let projected = self.apply_linear("attn_output", &attention);
            let residual = if self.has_fault(Fault::ResidualFromNormed) { &normalized } else { &hidden };
            let residual_scale = if self.has_fault(Fault::MissingResidual) { 0.0 } else { 1.0 };
            hidden = self.add_residual("ffn_inp", residual, &projected, residual_scale);
            let normalized = self.apply_norm("ffn_norm", &hidden);
            let [gate, up] = ["ffn_gate", "ffn_up"].map(|stage| self.apply_linear(stage, &normalized));
            let gated = self.apply_activation(&gate, &up);
            let down = self.apply_linear("ffn_down", &gated);
            let residual_scale = if self.has_fault(Fault::ResidualTwice) { 2.0 } else { 1.0 };
            hidden = self.add_residual("out", &hidden, &down, residual_scale);
        }
        self.layer = None;
        if self.config.last_layer.is_none() {
            let normalized = self.apply_norm("output_norm", &hidden);
            self.apply_linear("logits", &normalized);
        }
    }

    fn add_residual(&mut self, stage: &str, residual: &Rows, branch: &Rows, residual_scale: f32) -> Rows {
        let rows =
            residual.iter().zip(branch).map(|(a, b)| a.iter().zip(b).map(|(a, b)| residual_scale * a + b).collect());
        self.store_output(stage, rows.collect())
    }

    fn apply_norm(&mut self, stage: &str, input: &Rows) -> Rows {
        let model = self.config.model;
        let format = self.get_format(stage);
        let weight_stage =
            if stage == "ffn_norm" && self.has_fault(Fault::SharedNormWeight) { "attn_norm" } else { stage };
        let weights = &model.tensors[&format!("{}.weight", self.qualify_name(weight_stage))].values;
        let epsilon = match () {
            _ if self.has_fault(Fault::EpsilonTooSmall) => model.epsilon / 10.0,
            _ if self.has_fault(Fault::EpsilonTooLarge) => 1e-3,
            _ => model.epsilon,
        };
        let weight_offset = f32::from(self.has_fault(Fault::OnePlusWeight));
        let mut rows = input.clone();
        if weights.len() == model.head_size && self.has_fault(Fault::MissingQkNorm)
            || stage == "output_norm" && self.has_fault(Fault::MissingFinalNorm)
        {
            return self.store_output(stage, rows);
        }
        for group in rows.iter_mut().flat_map(|row| row.chunks_mut(weights.len())) {
            let element_count = group.len() as f32 - f32::from(self.has_fault(Fault::NormCountOffByOne));
            let mean =
                if self.has_fault(Fault::LayerNormForRms) { group.iter().sum::<f32>() / element_count } else { 0.0 };
            let divisor = if self.has_fault(Fault::MeanAbsoluteNorm) {
                group.iter().map(|x| x.abs()).sum::<f32>() / element_count + epsilon
            } else {
                (group.iter().map(|x| (x - mean) * (x - mean)).sum::<f32>() / element_count + epsilon).sqrt()
            };
            for (x, weight) in group.iter_mut().zip(weights) {
                *x = format.round_to_storage((*x - mean) / divisor) * format.round_to_storage(weight + weight_offset);
            }
        }
        self.store_output(stage, rows)
    }

    /// Returns the matrix of `stage` with faults and operand rounding applied, and the tensor that it was read from.
    fn load_matrix(&self, stage: &str) -> (Vec<f32>, &Tensor) {
        let model = self.config.model;
        let format = self.get_format(stage);
        let name = match stage {
            "logits" if self.has_fault(Fault::WronglyTiedOutput) || !model.tensors.contains_key("output.weight") => {
                "token_embd".into()
            }
            "logits" => "output".into(),
            "ffn_down" if self.has_fault(Fault::ConstantLayerIndex) => "blk.0.ffn_down".into(),
            "attn_v" if self.has_fault(Fault::KeyWeightForValues) => self.qualify_name("attn_k"),
            _ => self.qualify_name(stage),
        };
        let tensor = &model.tensors[&format!("{name}.weight")];
        let is_transposed = stage == "attn_output" && self.has_fault(Fault::SquareTransposed)
            || stage == "ffn_up" && self.has_fault(Fault::LeadingDimension);
        let mut values = if is_transposed { tensor.read_column_major() } else { tensor.values.clone() };
        if self.layer.is_some() && tensor.weight_type == "Q4_0" {
            for (block, original) in values.chunks_mut(32).zip(tensor.values.chunks(32)) {
                let scale = original.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap_or(0.0) / -8.0;
                for (index, value) in block.iter_mut().enumerate() {
                    if self.has_fault(Fault::InterleavedNibbles) {
                        *value = original[index / 2 + index % 2 * 16];
                    }
                    *value += if self.has_fault(Fault::ZeroPointSeven) { scale } else { 0.0 };
                }
            }
        }
        if !(tensor.is_quantized() && format.has_int8_activations()) && format != NumericFormat::F32 {
            values.par_iter_mut().for_each(|value| *value = format.round_operand(*value));
        }
        (values, tensor)
    }

    /// Returns `input` rounded or quantized as the operand of a matmul with `matrix`.
    fn round_activations(&self, stage: &str, input: &Rows, matrix: &Tensor) -> Rows {
        let format = self.get_format(stage);
        let is_4_bit = stage == "ffn_down" && self.has_fault(Fault::FourBitActivations);
        let is_quantized = is_4_bit || matrix.is_quantized() && format.has_int8_activations();
        let max_quant = if is_4_bit { 7.0 } else { 127.0 };
        let mut rows = input.clone();
        for block in rows.iter_mut().flat_map(|row| row.chunks_mut(32)) {
            let scale = block.iter().fold(0f32, |max_abs, x| max_abs.max(x.abs())) / max_quant;
            for x in block {
                *x = if is_quantized && scale > 0.0 {
                    (*x / scale).round() * round_to_f16(scale)
                } else {
                    format.round_operand(*x)
                };
            }
        }
        rows
    }

    fn apply_linear(&mut self, stage: &str, input: &Rows) -> Rows {
        let model = self.config.model;
        let format = self.get_format(stage);
        let (weights, tensor) = self.load_matrix(stage);
        let input = self.round_activations(stage, input, tensor);
        let term_count = match stage {
            "ffn_down" if self.has_fault(Fault::MissingLastTile) => tensor.column_count - 64,
            "attn_v" if self.has_fault(Fault::MissingLastTerm) => tensor.column_count - 1,
            _ => tensor.column_count,
        };
        let accumulates_in_f16 = format == NumericFormat::F16Accumulator;
        let compute_column = |weight_row: &[f32]| -> Vec<f32> {
            let weight_row = &weight_row[..term_count];
            input.iter().map(|row| compute_dot_product(&row[..term_count], weight_row, accumulates_in_f16)).collect()
        };
        let columns: Vec<_> = weights.par_chunks(tensor.column_count).map(compute_column).collect();
        let mut rows: Rows = (0..input.len()).map(|row| columns.iter().map(|column| column[row]).collect()).collect();
        let omits_bias =
            self.has_fault(Fault::MissingBiases) || stage == "attn_v" && self.has_fault(Fault::MissingValueBias);
        let bias = if omits_bias { None } else { model.tensors.get(&format!("{}.bias", self.qualify_name(stage))) };
        let bias_scale = if self.has_fault(Fault::BiasTwice) { 2.0 } else { 1.0 };
        for (row_index, row) in rows.iter_mut().enumerate() {
            if let Some(bias) = bias {
                row.iter_mut()
                    .zip(&bias.values)
                    .for_each(|(x, bias)| *x += bias_scale * format.round_to_storage(*bias));
            }
            let column_count = row.len();
            match stage {
                "attn_q" | "attn_k" if self.config.permutes_qk || self.has_fault(Fault::WrongQkLayout) => {
                    *row = (0..column_count)
                        .map(|column| row[permute_qk_index(column, model.head_size, model.is_rope_interleaved)])
                        .collect();
                }
                "attn_output" if self.has_fault(Fault::AlphaNotOne) => row.iter_mut().for_each(|x| *x *= 1.06),
                "ffn_gate" if self.has_fault(Fault::GateScaledOnePercent) => row.iter_mut().for_each(|x| *x *= 1.01),
                "ffn_down" if self.has_fault(Fault::GridTooSmall) => row[column_count - 32..].fill(0.0),
                "ffn_up" if self.has_fault(Fault::LastRowSkipped) && row_index + 1 == input.len() && row_index > 0 => {
                    row.fill(0.0)
                }
                "attn_v" if self.has_fault(Fault::OutputOffByOne) => row.rotate_left(1),
                "ffn_down" if self.has_fault(Fault::Overflow) && self.start_position + row_index == 5 => {
                    row[3] = f32::INFINITY
                }
                _ => {}
            }
        }
        self.store_output(stage, rows)
    }

    fn apply_rope(&mut self, stage: &str, mut rows: Rows) -> Rows {
        if stage == "k_rope" && self.has_fault(Fault::MissingKeyRope) {
            return self.store_output(stage, rows);
        }
        let model = self.config.model;
        let format = self.get_format(stage);
        let n_rot = if self.has_fault(Fault::HalvedRotationCount) { model.head_size / 2 } else { model.head_size };
        let base = match () {
            _ if self.has_fault(Fault::HardCodedRopeBase) && model.rope_base == 1e4 => 5e5,
            _ if self.has_fault(Fault::HardCodedRopeBase) => 1e4,
            _ if self.has_fault(Fault::PerturbedRopeBase) => model.rope_base * 1.3,
            _ => model.rope_base,
        };
        let factors =
            if self.has_fault(Fault::MissingRopeFactors) { None } else { model.tensors.get("rope_freqs.weight") };
        let is_interleaved =
            model.is_rope_interleaved ^ self.config.permutes_qk ^ self.has_fault(Fault::WrongRopePairing);
        for (row_index, row) in rows.iter_mut().enumerate() {
            let correct_position = self.start_position + row_index;
            let position = match () {
                _ if self.has_fault(Fault::MissingPositionOffset) => row_index as f32,
                _ if stage == "q_rope" && self.has_fault(Fault::QueryPositionPlusOne) => (correct_position + 1) as f32,
                _ if self.has_fault(Fault::PositionsScaled) => correct_position as f32 / 4.0,
                _ if self.has_fault(Fault::NegatedRopeAngle) => -(correct_position as f32),
                _ => correct_position as f32,
            };
            for pair in 0..n_rot / 2 {
                let frequency =
                    base.powf(-2.0 * pair as f32 / n_rot as f32) / factors.map_or(1.0, |factors| factors.values[pair]);
                let angle = if self.has_fault(Fault::AnglesInBf16) {
                    bf16::from_f32(position * frequency).to_f32()
                } else {
                    position * frequency
                };
                let (sin, cos) = (format.round_to_storage(angle.sin()), format.round_to_storage(angle.cos()));
                let (i, j) = if is_interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + n_rot / 2) };
                for head in row.chunks_mut(model.head_size) {
                    (head[i], head[j]) = (head[i] * cos - head[j] * sin, head[i] * sin + head[j] * cos);
                }
            }
        }
        self.store_output(stage, rows)
    }

    fn compute_attention(&mut self, q: &Rows, k: Rows, v: Rows) -> Rows {
        let model = self.config.model;
        let format = self.get_format("attn");
        let first_slot = match () {
            _ if self.has_fault(Fault::WritesAtSlotZero) => 0,
            _ if self.has_fault(Fault::WritesOneSlotEarly) => self.start_position.saturating_sub(1),
            _ => self.start_position,
        };
        let clears_cache = self.has_fault(Fault::CacheClearedEachCall);
        let round_for_cache = |x| if format == NumericFormat::Int8 { round_to_f16(x) } else { format.round_operand(x) };
        let (key_cache, value_cache) = &mut self.kv_caches[self.layer.unwrap_or(0)];
        for (cache, rows) in [(key_cache, k), (value_cache, v)] {
            if clears_cache {
                cache.clear();
            }
            cache.resize(self.start_position + self.token_count, vec![0.0; model.kv_head_count * model.head_size]);
            for (row_index, row) in rows.into_iter().enumerate() {
                cache[first_slot + row_index] = row.into_iter().map(round_for_cache).collect();
            }
        }
        let rows = q.par_iter().enumerate().map(|(row_index, q_row)| {
            (0..model.head_count).flat_map(|head| self.compute_head(format, row_index, head, q_row)).collect()
        });
        self.store_output("attn", rows.collect())
    }

    fn compute_head(&self, format: NumericFormat, row_index: usize, head: usize, q_row: &[f32]) -> Vec<f32> {
        let &Model { head_count, kv_head_count, head_size, .. } = self.config.model;
        let mut output = vec![0.0; head_size];
        if self.has_fault(Fault::LastHeadSkipped) && head + 1 == head_count {
            return output;
        }
        let (key_cache, value_cache) = &self.kv_caches[self.layer.unwrap_or(0)];
        let position = self.start_position + row_index;
        let kv_head =
            if self.has_fault(Fault::HeadsModulo) { head % kv_head_count } else { head / (head_count / kv_head_count) };
        let key_positions = match () {
            _ if self.has_fault(Fault::NoMask) => 0..key_cache.len(),
            _ if self.has_fault(Fault::MaskIgnoresCache) => 0..row_index + 1,
            _ if self.has_fault(Fault::MaskOneTooWide) => 0..key_cache.len().min(position + 2),
            _ if self.has_fault(Fault::SpuriousSlidingWindow) => (position + 1).saturating_sub(16)..position + 1,
            _ if self.has_fault(Fault::OneWarpOfKeys) => 0..(position + 1).min(32),
            _ => 0..position + 1,
        };
        let scale = match () {
            _ if self.has_fault(Fault::ScaleByWidth) => ((head_size * head_count) as f32).sqrt().recip(),
            _ if self.has_fault(Fault::PerturbedAttentionScale) => 1.06 / (head_size as f32).sqrt(),
            _ if self.has_fault(Fault::OneHeadUnscaled) && head == 1 => 1.0,
            _ => (head_size as f32).sqrt().recip(),
        };
        let query = &q_row[head * head_size..][..head_size];
        let compute_score = |key_position: usize| {
            let key = &key_cache[key_position][kv_head * head_size..][..head_size];
            let score = format.round_to_storage(compute_dot_product(query, key, false) * scale);
            match () {
                _ if self.has_fault(Fault::ScoresCapped) => 4.0 * (score / 4.0).tanh(),
                _ if self.has_fault(Fault::DistancePenalty) => score - 0.1 * (position - key_position) as f32,
                _ => score,
            }
        };
        let scores: Vec<f32> = key_positions.clone().map(compute_score).collect();
        let max_score = scores.iter().copied().fold(f32::MIN, f32::max);
        let exponentials: Vec<f32> = scores.iter().map(|score| (score - max_score).exp()).collect();
        let exp_sum = if self.has_fault(Fault::UnnormalizedSoftmax) { 1.0 } else { exponentials.iter().sum() };
        for (key_position, exponential) in key_positions.zip(exponentials) {
            let probability = format.round_to_storage(exponential / exp_sum);
            for (sum, value) in output.iter_mut().zip(&value_cache[key_position][kv_head * head_size..]) {
                *sum += probability * value;
                if format == NumericFormat::F16Accumulator {
                    *sum = round_to_f16(*sum);
                }
            }
        }
        output
    }

    fn apply_activation(&mut self, gate: &Rows, up: &Rows) -> Rows {
        let (gate, up) = if self.has_fault(Fault::GateAndUpSwapped) { (up, gate) } else { (gate, up) };
        let format = self.get_format("ffn_act");
        let compute_element = |gate: f32, up: f32| match () {
            _ if self.has_fault(Fault::Gelu) => {
                0.5 * gate * (1.0 + (0.797_884_6 * (gate + 0.044715 * gate.powi(3))).tanh()) * up
            }
            _ if self.has_fault(Fault::Relu) => gate.max(0.0) * up,
            _ if self.has_fault(Fault::SigmoidSignFlipped) => gate / (1.0 + gate.exp()) * up,
            _ if self.has_fault(Fault::ActivationClamped) => (gate / (1.0 + (-gate).exp()) * up).clamp(-1.0, 1.0),
            _ => format.round_to_storage(gate / (1.0 + (-gate).exp())) * up,
        };
        let rows = gate
            .iter()
            .zip(up)
            .map(|(gate, up)| gate.iter().zip(up).map(|(&gate, &up)| compute_element(gate, up)).collect())
            .collect();
        self.store_output("ffn_act", rows)
    }
}

fn compute_dot_product(a: &[f32], b: &[f32], accumulates_in_f16: bool) -> f32 {
    if accumulates_in_f16 {
        return a.iter().zip(b).fold(0.0, |sum, (a, b)| round_to_f16(sum + a * b));
    }
    let mut lane_sums = [0.0; 16];
    let (a_chunks, a_remainder) = a.as_chunks::<16>();
    let (b_chunks, b_remainder) = b.as_chunks::<16>();
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        (0..16).for_each(|lane| lane_sums[lane] += a[lane] * b[lane]);
    }
    lane_sums.iter().sum::<f32>() + a_remainder.iter().zip(b_remainder).map(|(a, b)| a * b).sum::<f32>()
}
