//! Evaluates an op with the roundings of a numeric format.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::RecordedSequence;
use super::intermediate_rounding::{IntermediateRounding, QuantizationNoise, RoundingGrid};
use crate::engine::cpu::{OpArguments, evaluate_experts, evaluate_op, evaluate_with_fault};
use crate::fault::FaultKind;
use crate::gguf::WeightType;
use crate::graph::{Activation, NodeId, Op, Rope};
use crate::numerics::Matrix;
use crate::numerics::format::{Accumulator, INT8_BLOCK_SIZE, NumericFormat, OperandFormat};
use crate::numerics::statistics::compute_max_abs;
use crate::numerics::tolerance::emulation::{
    CACHE_JITTER_RANGE, EXPERT_TIE_ROUNDOFF_COUNT, FAST_F32_BIT_COUNT, INT8_LEVEL_JITTER_EXPONENT, INT8_MAX_LEVEL,
    INT8_UNIT_ROUNDOFF, RMS_TO_UNIT_ROUNDOFF_RATIO, ROPE_FREQUENCY_ROUNDOFF_COUNT, TENSOR_CORE_TILE_SIZE,
    UNIT_UNIFORM_BOUND,
};
use crate::trace::Dtype;

/// One rounding sample of a format. Sample 0 rounds as an engine does. Each later sample perturbs every rounding grid,
/// and so gives another error that the same format could have produced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Emulation {
    pub format: NumericFormat,
    pub sample_index: u64,
}

/// The independent random streams of one node in one sample.
#[derive(Clone, Copy)]
enum RandomStream {
    RecordingNoise,
    AccumulationNoise,
    RopeFrequencies,
    CacheJitter,
}

impl Emulation {
    fn create_rng(self, node_id: NodeId, stream: RandomStream) -> ChaCha8Rng {
        ChaCha8Rng::seed_from_u64(self.sample_index << 40 | (node_id as u64) << 8 | stream as u64)
    }

    /// Multiples of the golden ratio spread the samples' scales evenly over one binade.
    fn get_grid(self, dtype: Dtype) -> RoundingGrid {
        const GOLDEN_RATIO_FRACTION: f64 = 0.618_034;
        RoundingGrid { dtype, scale: (self.sample_index as f64 * GOLDEN_RATIO_FRACTION).fract().exp2() }
    }

    /// A few samples of rounding alone would rarely repeat an engine's choice in a near tie between experts. So every odd
    /// sample reverses every near tie.
    fn get_expert_tie_margin(self) -> f64 {
        let unit_roundoff = if self.format.is_int8() {
            INT8_UNIT_ROUNDOFF
        } else {
            self.format.get_coarsest_dtype().get_unit_roundoff().max(2f64.powi(-FAST_F32_BIT_COUNT.cast_signed()))
        };
        if self.sample_index % 2 == 1 { EXPERT_TIE_ROUNDOFF_COUNT * unit_roundoff } else { 0.0 }
    }

    /// Adds to the rows at `indices` the precision that recording removed. The engine computed with more digits than it
    /// printed, and a fused kernel with more bits than it stored.
    pub fn add_recording_noise(
        self,
        node_id: NodeId,
        sequence: &RecordedSequence,
        indices: &[usize],
        values: &mut Matrix<f64>,
    ) {
        let info = sequence.get_tensor_info(node_id);
        let record_roundoff = match info.dtype {
            Some(dtype) if dtype != Dtype::F32 && self.sample_index > 0 => dtype.get_unit_roundoff(),
            _ => 0.0,
        };
        if record_roundoff == 0.0 && info.print_precision.get_max_error(1.0) == 0.0 {
            return;
        }
        let mut rng = self.create_rng(node_id, RandomStream::RecordingNoise);
        // A routing weight of 0 marks an unselected expert, and is exact.
        let is_routing = matches!(sequence.graph.nodes[node_id].op, Op::Route(_));
        for &index in indices {
            for value in values.get_row_mut(index).iter_mut().filter(|value| !is_routing || **value != 0.0) {
                let bound = info.print_precision.get_max_error(*value)
                    + RMS_TO_UNIT_ROUNDOFF_RATIO * UNIT_UNIFORM_BOUND * record_roundoff * value.abs();
                *value += bound * rng.random_range(-1.0..1.0);
            }
        }
    }

    pub fn emulate_op(
        self,
        node_id: NodeId,
        op: &Op,
        fault: Option<&FaultKind>,
        arguments: OpArguments<f64>,
        sequence: &RecordedSequence,
    ) -> Matrix<f64> {
        let NumericFormat { storage, operands, accumulator } = self.format;
        let quantization_noise = match op.get_weight() {
            Some(weight) if sequence.trace.has_original_weights() => {
                Some(QuantizationNoise { weight_type: weight.weight_type, seed: self.sample_index })
            }
            _ => None,
        };
        // An engine with f16 attention inputs may also accumulate in f16, which shows in few rows. So later samples do.
        let has_narrow_inputs = storage != Dtype::F32 || operands != OperandFormat::Storage;
        let rounding = IntermediateRounding {
            storage_grid: self.get_grid(storage),
            weight_grid: None,
            quantization_noise,
            has_f16_attention_sums: accumulator != Accumulator::F32 || (has_narrow_inputs && self.sample_index > 0),
            allows_f32_sums: false,
            expert_tie_margin: self.get_expert_tie_margin(),
        };
        let arguments = OpArguments { rounding: &rounding, ..arguments };
        let emulate_projection = |op: &Op, fault: Option<&FaultKind>, arguments: OpArguments<f64>| {
            self.emulate_matmul(node_id, op, fault, arguments, quantization_noise)
        };
        let evaluate_with_first_input = |first_input: &Matrix<f64>| {
            let inputs = [&[first_input], &arguments.inputs[1..]].concat();
            evaluate_with_fault(op, fault, OpArguments { inputs: &inputs, ..arguments })
        };
        let mut output = match op {
            Op::Linear { .. } => emulate_projection(op, fault, arguments),
            Op::Experts(experts) => evaluate_experts(experts, fault, arguments, emulate_projection),
            // ggml looks up GELU in a table that is indexed by the input in f16.
            Op::Activation(Activation::Gelu) if storage == Dtype::F16 => {
                let mut input = arguments.inputs[0].clone();
                rounding.storage_grid.round_values(&mut input.values);
                evaluate_with_first_input(&input)
            }
            Op::Rope(rope) => {
                evaluate_with_fault(&Op::Rope(self.perturb_rope_frequencies(node_id, rope)), fault, arguments)
            }
            Op::Cache => {
                let mut rows = evaluate_with_fault(op, fault, arguments);
                self.round_cache_rows(&mut rows, sequence.cache_type);
                rows
            }
            Op::Attention(attention) | Op::Probs(attention) => {
                let mut queries = arguments.inputs[0].clone();
                self.round_queries(&mut queries, sequence.cache_type);
                let mut output = evaluate_with_first_input(&queries);
                if matches!(op, Op::Attention(_)) {
                    let count_terms = |row: usize| (arguments.positions[row] + 1) as f64;
                    self.add_accumulation_noise(
                        node_id,
                        &mut output,
                        Dtype::F32,
                        attention.head_size,
                        count_terms,
                        |_| 0.0,
                    );
                }
                output
            }
            _ => evaluate_with_fault(op, fault, arguments),
        };
        rounding.storage_grid.round_values(&mut output.values);
        output
    }

    /// Returns the type of attention's inputs, where the header declares no cache type.
    fn get_attention_dtype(self) -> Dtype {
        match self.format.operands {
            OperandFormat::Storage | OperandFormat::F16Cache => self.format.storage,
            OperandFormat::Bf16 => Dtype::Bf16,
            OperandFormat::F16 | OperandFormat::Int8(_) => Dtype::F16,
        }
    }

    fn round_cache_rows(self, rows: &mut Matrix<f64>, cache_type: Option<WeightType>) {
        match cache_type {
            Some(cache_type) if rows.width.is_multiple_of(cache_type.get_block_size()) => {
                self.quantize_cache_rows(rows, cache_type)
            }
            _ if self.format.operands == OperandFormat::F16Cache => {
                self.get_grid(Dtype::F16).round_values(&mut rows.values)
            }
            _ => self.get_grid(self.get_attention_dtype()).round_values(&mut rows.values),
        }
    }

    fn round_queries(self, queries: &mut Matrix<f64>, cache_type: Option<WeightType>) {
        match cache_type {
            Some(cache_type) if cache_type.is_quantized() => self.round_to_int8(queries, INT8_BLOCK_SIZE),
            Some(_) => self.get_grid(Dtype::Bf16).round_values(&mut queries.values),
            None => self.get_grid(self.get_attention_dtype()).round_values(&mut queries.values),
        }
    }

    fn emulate_matmul(
        self,
        node_id: NodeId,
        op: &Op,
        fault: Option<&FaultKind>,
        arguments: OpArguments<f64>,
        quantization_noise: Option<QuantizationNoise>,
    ) -> Matrix<f64> {
        let weight = op.get_matrix().expect("a projection has a matrix");
        let exact_input = arguments.inputs[0];
        let NumericFormat { storage, operands, accumulator } = self.format;
        let weight_dtype = match weight.weight_type {
            WeightType::F16 => Some(Dtype::F16),
            WeightType::BF16 => Some(Dtype::Bf16),
            _ => None,
        };
        let (operand_dtype, int8_scheme) = match operands {
            OperandFormat::Int8(scheme) if weight.weight_type.is_quantized() => (Dtype::F32, Some(scheme)),
            OperandFormat::Int8(_) => (storage.max(weight_dtype.unwrap_or(Dtype::F32)), None),
            OperandFormat::Storage | OperandFormat::F16Cache => (storage, None),
            OperandFormat::F16 => (storage.max(Dtype::F16), None),
            OperandFormat::Bf16 => (Dtype::Bf16, None),
        };
        let operand_grid = (operand_dtype != Dtype::F32).then(|| self.get_grid(operand_dtype));
        let mut input = exact_input.clone();
        if let Some(grid) = operand_grid {
            grid.round_values(&mut input.values);
        }
        if let Some(scheme) = int8_scheme {
            self.round_to_int8(&mut input, scheme.get_block_size(weight.weight_type));
        }
        let rounding = IntermediateRounding {
            storage_grid: self.get_grid(storage),
            weight_grid: if weight_dtype == Some(operand_dtype) { None } else { operand_grid },
            quantization_noise,
            has_f16_attention_sums: false,
            allows_f32_sums: operand_grid.is_some() || int8_scheme.is_some(),
            expert_tie_margin: 0.0,
        };
        let mut output =
            evaluate_with_fault(op, fault, OpArguments { inputs: &[&input], rounding: &rounding, ..arguments });

        if let Some(offset) = int8_scheme.and_then(|scheme| scheme.get_block_offset(weight.weight_type)) {
            // The block offsets multiply the unrounded input, so add their product with the input's rounding error.
            input.values.iter_mut().zip(&exact_input.values).for_each(|(rounded, exact)| *rounded = exact - *rounded);
            let correction_arguments = OpArguments { inputs: &[&input], rounding: &offset, ..arguments };
            let correction = evaluate_op(&Op::new_linear(weight.clone()), correction_arguments);
            output.values.iter_mut().zip(correction.values).for_each(|(value, correction)| *value += correction);
        }

        // Partial sums are as large as a random walk of the terms, even where the complete sum cancels.
        let weight_sample = weight.dequantize_rows(0..weight.row_count.min(TENSOR_CORE_TILE_SIZE));
        let weight_mean_square =
            weight_sample.iter().map(|&weight| f64::from(weight).powi(2)).sum::<f64>() / weight_sample.len() as f64;
        let compute_walk_variance =
            |row: usize| weight_mean_square * exact_input.get_row(row).iter().map(|x| x * x).sum::<f64>();
        // A coarse format is recognized by its values, so its sample 0 omits the f16 sums, which would obscure them.
        let accumulator =
            if self.format.is_coarse() && self.sample_index > 0 { Accumulator::F16PerTile } else { accumulator };
        let (sum_dtype, rounding_count) = match accumulator {
            Accumulator::F32 => (Dtype::F32, weight.width),
            Accumulator::F16PerTile => (Dtype::F16, weight.width.div_ceil(TENSOR_CORE_TILE_SIZE)),
            Accumulator::F16PerTerm => (Dtype::F16, weight.width),
        };
        let count_roundings = |_| rounding_count as f64;
        self.add_accumulation_noise(
            node_id,
            &mut output,
            sum_dtype,
            weight.row_count,
            count_roundings,
            compute_walk_variance,
        );
        output
    }

    /// Kernels differ in their order of summation, so its error is drawn at random. Each of `count_roundings(row)` roundings
    /// applies to a partial sum whose mean square is that of the result, averaged with that of its `group_size` neighbors.
    /// The latter is at least `get_min_mean_square(row)`.
    fn add_accumulation_noise(
        self,
        node_id: NodeId,
        output: &mut Matrix<f64>,
        sum_dtype: Dtype,
        group_size: usize,
        count_roundings: impl Fn(usize) -> f64,
        get_min_mean_square: impl Fn(usize) -> f64,
    ) {
        let mut rng = self.create_rng(node_id, RandomStream::AccumulationNoise);
        for (index, row) in output.iter_rows_mut().enumerate() {
            let scale = UNIT_UNIFORM_BOUND
                * RMS_TO_UNIT_ROUNDOFF_RATIO
                * sum_dtype.get_unit_roundoff()
                * count_roundings(index).sqrt();
            let min_mean_square = get_min_mean_square(index);
            for group in row.chunks_mut(group_size) {
                let mean_square = min_mean_square.max(group.iter().map(|x| x * x).sum::<f64>() / group.len() as f64);
                for value in group {
                    *value += scale
                        * ((*value * *value + mean_square) / 2.0).sqrt()
                        * f64::from(rng.random_range(-1f32..1.0));
                }
            }
        }
    }

    /// Adds the error of f32 frequencies, which the position then multiplies.
    fn perturb_rope_frequencies(self, node_id: NodeId, rope: &Rope) -> Rope {
        let mut rng = self.create_rng(node_id, RandomStream::RopeFrequencies);
        let bound = (ROPE_FREQUENCY_ROUNDOFF_COUNT * Dtype::F32.get_unit_roundoff()) as f32;
        rope.divide_frequencies(|_, _| (1.0 + rng.random_range(-bound..bound)).into())
    }

    fn round_to_int8(self, values: &mut Matrix<f64>, block_size: usize) {
        let max_level = INT8_MAX_LEVEL * self.get_grid(Dtype::F32).scale.powf(INT8_LEVEL_JITTER_EXPONENT);
        for block in values.iter_rows_mut().flat_map(|row| row.chunks_mut(block_size)) {
            let max_abs = compute_max_abs(block);
            for value in block.iter_mut().filter(|value| value.abs() < max_abs) {
                *value = (*value * max_level / max_abs).round_ties_even() * max_abs / max_level;
            }
        }
    }

    fn quantize_cache_rows(self, rows: &mut Matrix<f64>, cache_type: WeightType) {
        let mut rng = self.create_rng(0, RandomStream::CacheJitter);
        let sample_factor = |_| if self.sample_index > 0 { rng.random_range(CACHE_JITTER_RANGE) } else { 1.0 };
        let factors: Vec<f64> = (0..rows.width).map(sample_factor).collect();
        let mut scaled: Vec<f32> =
            rows.values.iter().zip(factors.iter().cycle()).map(|(value, factor)| (value * factor) as f32).collect();
        cache_type.dequantize_values(&cache_type.quantize_rows(&scaled, rows.width), &mut scaled);
        rows.values =
            scaled.into_iter().zip(factors.iter().cycle()).map(|(value, factor)| f64::from(value) / factor).collect();
    }
}
