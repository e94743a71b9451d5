//! Builds a graph from a GGUF file. It validates each tensor's shape, and rejects unused tensors and metadata keys.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};

use super::{Attention, Graph, Node, NodeId, Op, OpClass, Pairing, Rope};
use crate::gguf::{Gguf, MetadataValue, Weight};
use crate::trace::{Checkpoint, Stage};

/// Its methods take metadata keys without the architecture prefix: `block_count` for `llama.block_count`.
pub(super) struct GraphBuilder<'a> {
    model: &'a Gguf,
    /// The architecture's name, followed by a dot.
    key_prefix: String,
    used_keys: HashSet<String>,
    used_tensors: HashSet<String>,
    nodes: Vec<Node>,
}

/// Returns whether an unused `key` with this `value` has no effect on the forward pass.
fn is_ignorable_key(key: &str, value: &MetadataValue) -> bool {
    match key {
        "context_length" | "vocab_size" | "tensor_data_layout" | "use_parallel_residual" | "pooling_type" => true,
        "rope.scaling.finetuned" | "rope.scaling.original_context_length" => true,
        "expert_count" | "expert_used_count" => *value == MetadataValue::Int(0),
        "attention.causal" => *value == MetadataValue::Bool(true),
        _ => false,
    }
}

impl<'a> GraphBuilder<'a> {
    pub fn new(model: &'a Gguf) -> Self {
        Self {
            model,
            key_prefix: format!("{}.", model.get_architecture()),
            used_keys: HashSet::new(),
            used_tensors: HashSet::new(),
            nodes: Vec::new(),
        }
    }

    /// Returns the graph, or an error if the file has a tensor or an architecture key that the graph does not use.
    pub fn into_graph(self) -> Result<Graph> {
        if let Some(weight) = self.model.iter_weights().find(|weight| !self.used_tensors.contains(&*weight.name)) {
            bail!("the graph does not use tensor {}", weight.name);
        }
        for full_key in self.model.list_keys() {
            if let Some(key) = full_key.strip_prefix(&self.key_prefix)
                && !self.used_keys.contains(key)
            {
                let is_ignorable =
                    self.model.get_metadata(&full_key).is_some_and(|value| is_ignorable_key(key, &value));
                ensure!(is_ignorable, "the graph does not use metadata key {full_key}");
            }
        }
        Ok(Graph { nodes: self.nodes })
    }

    fn read_metadata(&mut self, key: &str) -> Option<MetadataValue> {
        self.used_keys.insert(key.into());
        self.model.get_metadata(&format!("{}{key}", self.key_prefix))
    }

    /// Reads a positive integer. Returns `None` if `key` is missing or 0.
    pub fn read_optional_count(&mut self, key: &str) -> Result<Option<usize>> {
        match self.read_metadata(key) {
            Some(MetadataValue::Int(count @ 1..)) => Ok(Some(count as usize)),
            None | Some(MetadataValue::Int(0)) => Ok(None),
            Some(value) => {
                bail!("{}{key}: expected a positive integer, found {}", self.key_prefix, value.describe_value())
            }
        }
    }

    /// Reads a positive integer. If `key` is missing or 0, returns `default`, or an error if that is `None`.
    pub fn read_count(&mut self, key: &str, default: Option<usize>) -> Result<usize> {
        let count = self.read_optional_count(key)?.or(default);
        count.with_context(|| format!("metadata key {}{key} is missing or 0", self.key_prefix))
    }

    pub fn read_layer_count(&mut self) -> Result<usize> {
        let layer_count = self.read_count("block_count", None)?;
        let tensor_count = self.model.iter_weights().count();
        ensure!(layer_count <= tensor_count, "the file has {layer_count} layers, and only {tensor_count} tensors");
        Ok(layer_count)
    }

    /// Reads a finite, non-negative float. If `key` is missing, returns `default`, or an error if that is `None`.
    pub fn read_float(&mut self, key: &str, default: Option<f32>) -> Result<f32> {
        match self.read_metadata(key) {
            Some(MetadataValue::Float(value @ 0.0..f32::INFINITY)) => Ok(value),
            None => default.with_context(|| format!("metadata key {}{key} is missing", self.key_prefix)),
            Some(value) => {
                bail!(
                    "{}{key}: expected a finite, non-negative float, found {}",
                    self.key_prefix,
                    value.describe_value()
                )
            }
        }
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.model.get_weight(name).is_some()
    }

    fn read_optional_weight(&mut self, name: &str, row_count: usize, width: usize) -> Result<Option<Weight>> {
        let Some(weight) = self.model.get_weight(name) else { return Ok(None) };
        ensure!(
            weight.weight_type.can_dequantize(),
            "{name} has type {}, which ggml cannot dequantize",
            weight.weight_type
        );
        ensure!(
            weight.row_count == row_count && weight.width == width,
            "shape mismatch in {name}: expected {row_count} by {width} (from the metadata), found {} by {}",
            weight.row_count,
            weight.width
        );
        self.used_tensors.insert(name.into());
        Ok(Some(weight.clone()))
    }

    pub fn read_weight(&mut self, name: &str, row_count: usize, width: usize) -> Result<Weight> {
        self.read_optional_weight(name, row_count, width)?.with_context(|| format!("the file has no tensor {name}"))
    }

    /// Reads the attention parameters, with the standard scale and no sliding window.
    pub fn read_attention(&mut self) -> Result<Attention> {
        let head_count = self.read_count("attention.head_count", None)?;
        let kv_head_count = self.read_count("attention.head_count_kv", Some(head_count))?;
        ensure!(
            head_count.is_multiple_of(kv_head_count),
            "attention.head_count ({head_count}) is not a multiple of attention.head_count_kv ({kv_head_count})"
        );
        let default_head_size = self.read_count("embedding_length", None)? / head_count;
        let head_size = self.read_count("attention.key_length", Some(default_head_size))?;
        let value_size = self.read_count("attention.value_length", Some(default_head_size))?;
        ensure!(
            value_size == head_size,
            "attention.value_length ({value_size}) differs from attention.key_length ({head_size})"
        );
        Ok(Attention { head_count, kv_head_count, head_size, scale: (head_size as f64).sqrt().recip(), window: None })
    }

    /// Reads the RoPE parameters, including any linear or YaRN scaling.
    pub fn read_rope(&mut self, head_size: usize, pairing: Pairing) -> Result<Rope> {
        let n_rot = self.read_count("rope.dimension_count", Some(head_size))?;
        ensure!(
            n_rot <= head_size && n_rot.is_multiple_of(2) && head_size.is_multiple_of(2),
            "rope.dimension_count ({n_rot}) must not exceed the head size ({head_size}), and both must be even"
        );
        let rope = Rope {
            head_size,
            n_rot,
            pairing,
            base: self.read_float("rope.freq_base", Some(10_000.0))?,
            factors: None,
            long_factors: None,
            short_factors: None,
            magnitude: self.read_float("rope.scaling.attn_factor", Some(1.0))?.into(),
        };
        let legacy_factor = self.read_float("rope.scale_linear", Some(0.0))?;
        let factor = f64::from(self.read_float("rope.scaling.factor", Some(legacy_factor))?);
        Ok(match self.read_metadata("rope.scaling.type").unwrap_or(MetadataValue::String("linear".into())) {
            MetadataValue::String(name) if name == "none" || factor == 0.0 || factor == 1.0 => rope,
            MetadataValue::String(name) if name == "linear" => rope.divide_frequencies(|_, _| factor),
            MetadataValue::String(name) if name == "yarn" => {
                rope.apply_yarn_scaling(factor, self.read_original_context_length()?)
            }
            value => bail!(
                "{}rope.scaling.type: expected none, linear or yarn, found {}",
                self.key_prefix,
                value.describe_value()
            ),
        })
    }

    /// Reads the training context length before RoPE scaling.
    pub fn read_original_context_length(&mut self) -> Result<usize> {
        let context_length = self.read_optional_count("context_length")?;
        self.read_count("rope.scaling.original_context_length", context_length)
    }

    /// Returns `rope` with each frequency divided by its factor in `tensor_name`, or `None` if there is no such tensor.
    pub fn apply_rope_factors(&mut self, tensor_name: &str, rope: &Rope) -> Result<Option<Rope>> {
        let Some(weight) = self.read_optional_weight(tensor_name, 1, rope.n_rot / 2)? else { return Ok(None) };
        let factors = weight.dequantize_all();
        Ok(Some(rope.divide_frequencies(|pair_index, _| factors[pair_index].into())))
    }

    pub fn get_width(&self, node_id: NodeId) -> usize {
        self.nodes[node_id].width
    }

    /// Adds a node whose rows have `width` values.
    pub fn add_node_with_width(&mut self, checkpoint: Checkpoint, op: Op, inputs: &[NodeId], width: usize) -> NodeId {
        let class = OpClass::from_standard_name(checkpoint);
        self.nodes.push(Node { checkpoint, class, op, inputs: inputs.into(), width });
        self.nodes.len() - 1
    }

    /// Adds a node that has the width of its first input.
    pub fn add_node(&mut self, checkpoint: Checkpoint, op: Op, inputs: &[NodeId]) -> NodeId {
        self.add_node_with_width(checkpoint, op, inputs, self.get_width(inputs[0]))
    }

    pub fn add_embedding(&mut self, scale: f64, positions: Option<Weight>) -> Result<NodeId> {
        let width = self.read_count("embedding_length", None)?;
        let weight = self.read_weight("token_embd.weight", self.model.get_embedding_table()?.row_count, width)?;
        Ok(self.add_node_with_width(Checkpoint::Embedding, Op::Embed { weight, scale, positions }, &[], width))
    }

    /// Adds an RMS norm, or a LayerNorm if `is_centered`, over each group of `group_size` values.
    pub fn add_norm(
        &mut self,
        checkpoint: Checkpoint,
        input: NodeId,
        group_size: usize,
        is_centered: bool,
    ) -> Result<NodeId> {
        let stem = get_tensor_stem(checkpoint);
        let weight = self.read_weight(&format!("{stem}.weight"), 1, group_size)?;
        let bias = if is_centered { Some(self.read_weight(&format!("{stem}.bias"), 1, group_size)?) } else { None };
        let epsilon_key = if is_centered { "attention.layer_norm_epsilon" } else { "attention.layer_norm_rms_epsilon" };
        let epsilon = self.read_float(epsilon_key, None)?;
        Ok(self.add_node(checkpoint, Op::Norm { weight, bias, epsilon, is_centered }, &[input]))
    }

    /// Adds a projection to `width` values, with the weight and the optional bias that are named after `checkpoint`.
    pub fn add_linear(&mut self, checkpoint: Checkpoint, input: NodeId, width: usize) -> Result<NodeId> {
        let [node_id] = self.add_fused_linear(&get_tensor_stem(checkpoint), input, [(checkpoint, width)])?;
        Ok(node_id)
    }

    /// Adds a projection for each checkpoint and width in `outputs`. Their weights are consecutive row ranges of the
    /// tensor `{stem}.weight`.
    pub fn add_fused_linear<const N: usize>(
        &mut self,
        stem: &str,
        input: NodeId,
        outputs: [(Checkpoint, usize); N],
    ) -> Result<[NodeId; N]> {
        let row_count = outputs.iter().map(|(_, width)| width).sum();
        let weight = self.read_weight(&format!("{stem}.weight"), row_count, self.get_width(input))?;
        let bias = self.read_optional_weight(&format!("{stem}.bias"), 1, row_count)?;
        let mut first_row = 0;
        Ok(outputs.map(|(checkpoint, width)| {
            let slice_weight =
                |fused: &Weight| if N == 1 { fused.clone() } else { fused.slice_range(first_row..first_row + width) };
            let op = Op::Linear { weight: slice_weight(&weight), bias: bias.as_ref().map(slice_weight), cap: None };
            first_row += width;
            self.add_node_with_width(checkpoint, op, &[input], width)
        }))
    }

    /// Adds the output head. Its weight is the embedding table if the model has no `output.weight`.
    pub fn add_logits(&mut self, input: NodeId, cap: Option<f64>) -> Result<NodeId> {
        let table = self.model.get_embedding_table()?;
        let weight =
            self.read_optional_weight("output.weight", table.row_count, table.width)?.unwrap_or_else(|| table.clone());
        let bias = self.read_optional_weight("output.bias", 1, table.row_count)?;
        Ok(self.add_node_with_width(Checkpoint::Logits, Op::Linear { weight, bias, cap }, &[input], table.row_count))
    }
}

/// Returns the GGUF name of a checkpoint's tensors, without `.weight` or `.bias`.
fn get_tensor_stem(checkpoint: Checkpoint) -> String {
    match checkpoint {
        Checkpoint::Layer(layer, Stage::AttnPostNorm) => format!("blk.{layer}.post_attention_norm"),
        Checkpoint::Layer(layer, Stage::FfnPostNorm) => format!("blk.{layer}.post_ffw_norm"),
        Checkpoint::Layer(layer, Stage::FfnRouter) => format!("blk.{layer}.ffn_gate_inp"),
        _ => checkpoint.to_string(),
    }
}
