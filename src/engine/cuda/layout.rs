//! Assigns a graph's weights, activations and scratch space to device buffers. This requires no GPU.

use std::collections::HashMap;
use std::sync::Arc;

use super::weights::WeightFormat;
use crate::engine::EngineConfig;
use crate::gguf::Weight;
use crate::graph::{Graph, NodeId, Op, Rope};

/// The maximum number of thread blocks among which the keys of one head are split.
pub const MAX_SPLIT_COUNT: usize = 16;
/// The maximum size of [`Layout::dequantized_weights`]. A larger matrix is dequantized in tiles of rows.
pub const MAX_DEQUANTIZED_BYTES: usize = 128 << 20;

/// A byte offset into one of [`Layout::buffers`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BufferOffset {
    pub buffer_index: usize,
    pub byte_offset: usize,
}

impl BufferOffset {
    pub fn add_bytes(self, byte_count: usize) -> Self {
        Self { byte_offset: self.byte_offset + byte_count, ..self }
    }

    pub fn add_floats(self, float_count: usize) -> Self {
        self.add_bytes(float_count * size_of::<f32>())
    }
}

/// The initial contents of a buffer.
pub enum BufferContents {
    /// This number of zeroed 4-byte elements.
    Zeros(usize),
    /// A matrix in its [`WeightFormat`].
    PackedMatrix(Weight),
    /// A weight converted to f32.
    F32Weight(Weight),
    /// The cosine and sine at each position, for pairs with these frequencies and magnitudes.
    RopeTable(Vec<(f64, f64)>),
}

#[derive(Default)]
pub struct Layout {
    pub buffers: Vec<BufferContents>,
    pub context_length: usize,
    /// The `ForwardCall` of `cuda/common.cuh`.
    pub forward_call: BufferOffset,
    /// Scratch space for the input of a GEMM, converted to f16 or bf16.
    pub converted_input: BufferOffset,
    /// Scratch space for the quantized weights of a GEMM, converted to f16.
    pub dequantized_weights: BufferOffset,
    /// The `PartialAttention` of each head and split.
    pub split_partials: BufferOffset,
    /// The number of finished splits of each head.
    pub arrival_counters: BufferOffset,
    /// The recorded nodes whose single-token outputs are contiguous, so that one copy transfers all of them.
    pub packed_nodes: Vec<NodeId>,
    /// Each node's output in a single-token call. No other node overwrites it.
    single_token_outputs: Vec<BufferOffset>,
    /// Each node's output in a multi-token call. Nodes with disjoint lifetimes share buffers.
    multi_token_outputs: Vec<BufferOffset>,
    weights: HashMap<(Arc<str>, usize), BufferOffset>,
    rope_tables: HashMap<NodeId, BufferOffset>,
}

impl Layout {
    /// `is_recorded` is indexed by node id.
    pub fn new(graph: &Graph, config: &EngineConfig, is_recorded: &[bool]) -> Self {
        let mut layout = Self { context_length: config.context_length, ..Self::default() };
        layout.allocate_scratch(graph, config);
        layout.allocate_multi_token_outputs(graph, config, is_recorded);
        layout.allocate_single_token_outputs(graph, is_recorded);
        for (node_id, node) in graph.nodes.iter().enumerate() {
            if let Some(bias) = node.op.get_bias() {
                layout.allocate_weight(bias, BufferContents::F32Weight);
            }
            match &node.op {
                Op::Embed { weight, positions, .. } => {
                    layout.allocate_weight(weight, BufferContents::PackedMatrix);
                    if let Some(position_table) = positions {
                        layout.allocate_weight(position_table, BufferContents::F32Weight);
                    }
                }
                Op::Norm { weight, .. } => layout.allocate_weight(weight, BufferContents::F32Weight),
                Op::Rope(rope) => layout.allocate_rope_table(node_id, rope),
                op => {
                    if let Some(weight) = op.get_matrix() {
                        layout.allocate_weight(weight, BufferContents::PackedMatrix);
                    }
                }
            }
        }
        layout
    }

    /// Returns a node's output in a call of `token_count` tokens. A cache node's output contains all cache slots.
    pub fn get_output(&self, node_id: NodeId, token_count: usize) -> BufferOffset {
        if token_count == 1 { self.single_token_outputs[node_id] } else { self.multi_token_outputs[node_id] }
    }

    pub fn get_weight(&self, weight: &Weight) -> BufferOffset {
        self.weights[&weight.get_key()]
    }

    pub fn get_rope_table(&self, node_id: NodeId) -> BufferOffset {
        self.rope_tables[&node_id]
    }

    fn add_buffer(&mut self, contents: BufferContents) -> BufferOffset {
        self.buffers.push(contents);
        BufferOffset { buffer_index: self.buffers.len() - 1, byte_offset: 0 }
    }

    fn add_zeroed_buffer(&mut self, element_count: usize) -> BufferOffset {
        self.add_buffer(BufferContents::Zeros(element_count))
    }

    /// Allocates a buffer for `weight`, unless it already has one.
    fn allocate_weight(&mut self, weight: &Weight, to_contents: fn(Weight) -> BufferContents) {
        if !self.weights.contains_key(&weight.get_key()) {
            let offset = self.add_buffer(to_contents(weight.clone()));
            self.weights.insert(weight.get_key(), offset);
        }
    }

    /// Allocates the table of a RoPE node, or reuses an identical one. Pairs beyond `n_rot` get the identity rotation.
    fn allocate_rope_table(&mut self, node_id: NodeId, rope: &Rope) {
        let mut pairs: Vec<_> =
            rope.compute_frequencies().into_iter().map(|frequency| (frequency, rope.magnitude)).collect();
        pairs.resize(rope.head_size / 2, (0.0, 1.0));
        let identical_table = self.rope_tables.values().copied().find(
            |table| matches!(&self.buffers[table.buffer_index], BufferContents::RopeTable(other) if *other == pairs),
        );
        let table = identical_table.unwrap_or_else(|| self.add_buffer(BufferContents::RopeTable(pairs)));
        self.rope_tables.insert(node_id, table);
    }

    fn allocate_scratch(&mut self, graph: &Graph, config: &EngineConfig) {
        let mut max_column_count = 0;
        let mut dequantized_bytes = 0;
        let mut max_head_count = 0;
        let mut max_head_size = 0;
        for node in &graph.nodes {
            match &node.op {
                Op::Linear { weight, .. } => {
                    max_column_count = weight.width.max(max_column_count);
                    if WeightFormat::from_weight(weight).weight_type.is_quantized() {
                        dequantized_bytes = (weight.row_count * weight.width * size_of::<u16>()).max(dequantized_bytes);
                    }
                }
                Op::Attention(attention) => {
                    max_head_count = attention.head_count.max(max_head_count);
                    max_head_size = attention.head_size.max(max_head_size);
                }
                _ => {}
            }
        }
        self.forward_call = self.add_zeroed_buffer(2 + config.max_batch_size);
        self.converted_input = self.add_zeroed_buffer((config.max_batch_size * max_column_count).div_ceil(2));
        self.dequantized_weights = self.add_zeroed_buffer(dequantized_bytes.min(MAX_DEQUANTIZED_BYTES) / 4);
        self.split_partials = self.add_zeroed_buffer(max_head_count * MAX_SPLIT_COUNT * (2 + max_head_size));
        self.arrival_counters = self.add_zeroed_buffer(max_head_count);
    }

    /// After the last reader of a node has run, a later node of the same size may reuse its buffer. Caches are never
    /// shared.
    fn allocate_multi_token_outputs(&mut self, graph: &Graph, config: &EngineConfig, is_recorded: &[bool]) {
        let last_readers = graph.compute_last_readers();
        let mut free_list = Vec::<BufferOffset>::new();
        let is_cache = |node_id: NodeId| matches!(graph.nodes[node_id].op, Op::Cache);
        for (node_id, node) in graph.nodes.iter().enumerate() {
            let element_count = match node.op {
                Op::Cache => config.sequence_count * config.context_length * node.width,
                Op::Probs(_) if is_recorded[node_id] => config.max_batch_size * node.width * config.context_length,
                _ => config.max_batch_size * node.width,
            };
            let free_index = free_list.iter().position(
                |free| matches!(self.buffers[free.buffer_index], BufferContents::Zeros(size) if size == element_count),
            );
            let output = match free_index {
                Some(index) if !is_cache(node_id) => free_list.swap_remove(index),
                _ => self.add_zeroed_buffer(element_count),
            };
            self.multi_token_outputs.push(output);
            for operand in node.inputs.iter().copied().chain([node_id]) {
                if last_readers[operand] == node_id && !is_cache(operand) {
                    free_list.push(self.multi_token_outputs[operand]);
                }
            }
        }
    }

    fn allocate_single_token_outputs(&mut self, graph: &Graph, is_recorded: &[bool]) {
        let is_context_sized = |node_id: NodeId| matches!(graph.nodes[node_id].op, Op::Cache | Op::Probs(_));
        self.packed_nodes =
            (0..graph.nodes.len()).filter(|&node_id| is_recorded[node_id] && !is_context_sized(node_id)).collect();
        let packed_element_count = self.packed_nodes.iter().map(|&node_id| graph.nodes[node_id].width).sum();
        let mut next_packed_offset = self.add_zeroed_buffer(packed_element_count);
        for (node_id, node) in graph.nodes.iter().enumerate() {
            let output = if is_context_sized(node_id) {
                self.multi_token_outputs[node_id]
            } else if is_recorded[node_id] {
                let offset = next_packed_offset;
                next_packed_offset = offset.add_floats(node.width);
                offset
            } else {
                self.add_zeroed_buffer(node.width)
            };
            self.single_token_outputs.push(output);
        }
    }
}
