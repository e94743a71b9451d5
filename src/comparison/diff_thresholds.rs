//! Applies the diff thresholds of the tolerance model to the checkpoints of one comparison.

use super::ComparisonInput;
use crate::gguf::WeightType;
use crate::graph::{CheckpointOrder, OpClass};
use crate::numerics::format::{Int8Scheme, OperandFormat};
use crate::numerics::tolerance::diff::{
    DEFAULT_LAYER_COUNT, MATMULS_PER_LAYER, RoundingAllowance, UNCORRELATED_RELATIVE_L2, compute_quantization_error,
    get_outlier_factor,
};
use crate::trace::{Checkpoint, Dtype, Trace};

pub struct DiffThresholds<'a> {
    order: &'a CheckpointOrder,
    allowance: RoundingAllowance,
    /// If no weight types are known, the allowance is that for quantized weights.
    has_known_weight_types: bool,
    layer_count: u32,
    has_experts: bool,
}

impl<'a> DiffThresholds<'a> {
    pub fn new(input: &ComparisonInput, order: &'a CheckpointOrder) -> Self {
        let traces = input.get_traces();
        let headers = traces.into_iter().filter_map(Trace::get_header);
        let iter_checkpoints = || traces.into_iter().flat_map(Trace::iter_checkpoints);
        let declared_types =
            headers.clone().flat_map(|header| &header.weight_types).filter_map(|name| name.parse().ok());
        let weight_types: Vec<WeightType> =
            declared_types.chain(input.model.iter().flat_map(|model| model.list_weight_types())).collect();
        let cache_types = headers.clone().filter_map(|header| header.get_cache_type()?.parse().ok());
        let has_bf16 = traces.into_iter().flat_map(Trace::iter_records).any(|record| record.dtype == Dtype::Bf16);

        let weight_operands = weight_types.iter().copied().map(OperandFormat::from_weight_type).max();
        let other_operands =
            cache_types.map(OperandFormat::from_weight_type).chain(has_bf16.then_some(OperandFormat::Bf16));
        let quantization_error = if traces.into_iter().any(Trace::has_original_weights) {
            weight_types
                .iter()
                .copied()
                .map(compute_quantization_error)
                .reduce(f64::max)
                .unwrap_or(UNCORRELATED_RELATIVE_L2)
        } else {
            0.0
        };
        let allowance = RoundingAllowance {
            operands: other_operands
                .fold(weight_operands.unwrap_or(OperandFormat::Int8(Int8Scheme::WeightBlocks)), Ord::max),
            working_dtype: if has_bf16 { Dtype::Bf16 } else { Dtype::F16 },
            quantization_error,
        };

        let recorded_layer_count =
            iter_checkpoints().filter_map(Checkpoint::get_layer).max().map_or(0, |last| last.saturating_add(1));
        let model_layer_count = input.model.and_then(|model| model.get_count("block_count"));
        let has_experts = input.model.is_some_and(|model| model.get_count("expert_count") > Some(0))
            || headers.clone().any(|header| header.settings.contains_key("experts"))
            || iter_checkpoints()
                .any(|checkpoint| matches!(order.get_class(checkpoint), OpClass::Router | OpClass::Routing));
        Self {
            order,
            allowance,
            has_known_weight_types: weight_operands.is_some(),
            layer_count: model_layer_count.map_or(recorded_layer_count.max(DEFAULT_LAYER_COUNT), |count| count as u32),
            has_experts,
        }
    }

    /// Returns the coarsest operand format that the thresholds allow for, if the weight types are known.
    pub fn get_operand_format(&self) -> Option<OperandFormat> {
        self.has_known_weight_types.then_some(self.allowance.operands)
    }

    /// Counts the matmuls in series upstream of `checkpoint`.
    fn count_upstream_matmuls(&self, checkpoint: Checkpoint) -> f64 {
        match (self.order.get_class(checkpoint), checkpoint.get_layer()) {
            (OpClass::Embedding, _) | (OpClass::AttentionNorm, Some(0)) => 0.0,
            (class, Some(layer)) if class.is_before_attention() => MATMULS_PER_LAYER * f64::from(layer) + 1.0,
            (_, Some(layer)) => MATMULS_PER_LAYER * (f64::from(layer) + 1.0),
            (_, None) => MATMULS_PER_LAYER * f64::from(self.layer_count),
        }
    }

    /// Returns a function from a position to the threshold on `relative_l2` at `checkpoint`, excluding print errors.
    pub fn create_threshold_function(&self, checkpoint: Checkpoint) -> impl Fn(usize) -> f64 {
        let matmul_count = self.count_upstream_matmuls(checkpoint);
        let is_main_path = self.order.get_class(checkpoint).is_main_path();
        move |position| self.allowance.compute_threshold(matmul_count, position, is_main_path)
    }

    pub fn get_outlier_factor(&self, checkpoint: Checkpoint) -> f64 {
        get_outlier_factor(checkpoint.get_layer().is_some(), self.count_upstream_matmuls(checkpoint))
    }

    /// Returns whether a near tie between experts can have changed a correct row of `checkpoint` arbitrarily.
    pub fn follows_routing(&self, checkpoint: Checkpoint) -> bool {
        self.has_experts && self.order.get_rank(checkpoint) >= self.order.get_first_routing_rank()
    }
}
