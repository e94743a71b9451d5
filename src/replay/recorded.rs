//! One sequence of one trace, indexed by the nodes of a graph.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;

use crate::fault::{CallBoundaries, HeadLayout};
use crate::gguf::WeightType;
use crate::graph::{Graph, Node, NodeId, Op};
use crate::numerics::Matrix;
use crate::numerics::logits::find_shared_mask;
use crate::numerics::rounding::round_to_bits;
use crate::numerics::tolerance::format::{MIN_GRID_VALUE_COUNT, NEGLIGIBLE_ERROR_RATIO};
use crate::trace::{Checkpoint, Dtype, Position, PrintPrecision, Selection, Token, Trace};

/// Decoded rows stay cached while the replay is within this many nodes of them, which is more than one layer.
const DECODED_CACHE_NODE_DISTANCE: usize = 24;

/// The inputs of a replay that both sides share.
#[derive(Clone, Copy)]
pub struct ReplayContext<'a> {
    pub graph: &'a Graph,
    pub selection: &'a Selection,
    /// The ids that the model marks unused, in ascending order. An engine may mask or omit their logits.
    pub unused_tokens: &'a [Token],
    /// The candidate and the reference. Logits that both mask are not replayed.
    pub traces: [&'a Trace; 2],
}

/// What a trace contains of one node.
#[derive(Clone, Default)]
pub struct RecordedTensorInfo {
    positions: Vec<usize>,
    /// The positions whose rows are complete, and so can be inputs of a replay.
    complete_positions: Vec<usize>,
    /// The number of leading columns that every row has.
    pub column_count: usize,
    pub dtype: Option<Dtype>,
    pub print_precision: PrintPrecision,
}

pub struct RecordedSequence<'a> {
    pub trace: &'a Trace,
    pub graph: &'a Graph,
    pub seq: u32,
    /// The tokens from position 0 up to the first unknown one.
    pub tokens: Vec<Token>,
    /// The engine's storage type: the one it declares, or a coarser one that its values show.
    pub storage: Dtype,
    /// The type of the KV cache, if the header declares bf16 or a quantized one.
    pub cache_type: Option<WeightType>,
    /// The engine's layout of Q and K, if it is not the graph's.
    pub head_layout: Option<HeadLayout>,
    pub(super) last_readers: Vec<NodeId>,
    context: ReplayContext<'a>,
    call_ends: Vec<usize>,
    tensors: Vec<RecordedTensorInfo>,
    /// The complete rows of recently read nodes. Parsing text for each evaluation would cost more than the evaluation.
    decoded_cache: Mutex<BTreeMap<NodeId, Arc<Matrix<f64>>>>,
}

impl RecordedTensorInfo {
    fn new(trace: &Trace, seq: u32, node: &Node, selection: &Selection) -> Self {
        let mut info = Self { column_count: usize::MAX, ..Self::default() };
        if !selection.covers_checkpoint(node.checkpoint) {
            return info;
        }
        let is_probs = matches!(node.op, Op::Probs(_));
        let records = trace.get_records(node.checkpoint).iter();
        for record in records.filter(|record| record.start.seq == seq && !record.is_sketch) {
            let positions =
                record.start.pos.max(info.positions.last().map_or(0, |last| last + 1))..record.get_end().pos;
            let value_count = selection.count_selected_values(record.value_count);
            if value_count >= node.width && !is_probs {
                info.complete_positions.extend(positions.clone());
            }
            info.positions.extend(positions);
            let column_count = match is_probs {
                true if Some(value_count) == record.width => usize::MAX,
                true => value_count.min(record.get_end().pos),
                false => value_count.min(node.width),
            };
            info.column_count = info.column_count.min(column_count);
            info.dtype = info.dtype.max(Some(record.dtype));
            info.print_precision = info.print_precision.max(record.print_precision);
        }
        info
    }
}

impl<'a> RecordedSequence<'a> {
    pub fn new(
        context: ReplayContext<'a>,
        trace: &'a Trace,
        seq: u32,
        tokens: &BTreeMap<Position, Token>,
    ) -> Result<Self> {
        let graph = context.graph;
        let tensors: Vec<_> =
            graph.nodes.iter().map(|node| RecordedTensorInfo::new(trace, seq, node, context.selection)).collect();
        let length = tensors.iter().filter_map(|info| info.positions.last()).max().map_or(0, |last| last + 1);
        let call_ends =
            trace.list_call_boundaries().into_iter().filter(|end| end.seq == seq && (1..length).contains(&end.pos));
        let is_in_vocabulary = |&token: &Token| (token as usize) < graph.get_vocabulary_size();
        let find_token = |pos| tokens.get(&Position { seq, pos }).copied().filter(is_in_vocabulary);
        let cache_type = trace.get_header().and_then(|header| header.get_cache_type()?.parse::<WeightType>().ok());
        let mut sequence = Self {
            trace,
            graph,
            seq,
            tokens: (0..length).map_while(find_token).collect(),
            storage: Dtype::F32,
            cache_type: cache_type.filter(|&cache_type| cache_type.is_quantized() || cache_type == WeightType::BF16),
            head_layout: None,
            last_readers: graph.compute_last_readers(),
            context,
            call_ends: call_ends.map(|end| end.pos).chain([length]).collect(),
            tensors,
            decoded_cache: Mutex::default(),
        };
        sequence.storage = sequence.infer_storage()?;
        sequence.exclude_ambiguous_routings()?;
        Ok(sequence)
    }

    /// A routing weight that prints as 0 hides which expert was selected, so its row is not used as an input.
    fn exclude_ambiguous_routings(&mut self) -> Result<()> {
        for (node_id, node) in self.graph.nodes.iter().enumerate() {
            if let Op::Route(route) = node.op
                && self.tensors[node_id].print_precision.absolute > 0.0
            {
                let weights = self.read_rows(node_id, &self.tensors[node_id].complete_positions, node.width)?;
                let mut selected_counts = weights.iter_rows().map(|row| row.iter().filter(|&&x| x != 0.0).count());
                self.tensors[node_id].complete_positions.retain(|_| selected_counts.next() >= Some(route.used_count));
            }
        }
        Ok(())
    }

    /// Returns this sequence with only its tokens as inputs, so that each replay runs through the entire model.
    pub fn into_end_to_end(mut self) -> Self {
        self.tensors.iter_mut().for_each(|info| info.complete_positions.clear());
        self
    }

    /// Engines often convert a tensor to f32 to record it. Its values then still lie on the grid of the narrower type.
    fn infer_storage(&self) -> Result<Dtype> {
        let mut storage = Dtype::F32;
        let mut examined_kinds = BTreeSet::new();
        for node_id in self.iter_recorded_nodes() {
            let node = &self.graph.nodes[node_id];
            // An embedding lies on the grid of its table, and a cache may be narrower than the rest of the engine.
            if matches!(node.op, Op::Embed { .. } | Op::Cache) {
                continue;
            }
            let info = &self.tensors[node_id];
            storage = storage.max(info.dtype.unwrap_or(Dtype::F32));
            if !examined_kinds.insert(node.checkpoint.get_kind()) {
                continue;
            }
            let mut reader = self.trace.rows(node.checkpoint);
            let mut distinct_bits = BTreeSet::new();
            for &position in info.positions.iter().rev().take(MIN_GRID_VALUE_COUNT) {
                let row = reader.get(self.to_trace_position(position))?;
                distinct_bits.extend(row.iter().take(MIN_GRID_VALUE_COUNT).map(|value| value.to_bits()));
            }
            let values: Vec<_> = distinct_bits.into_iter().map(|bits| f64::from(f32::from_bits(bits))).collect();
            let grid =
                [Dtype::Bf16, Dtype::F16].into_iter().find(|&grid| is_on_grid(&values, grid, info.print_precision));
            storage = storage.max(grid.unwrap_or(Dtype::F32));
        }
        Ok(storage)
    }

    pub fn to_trace_position(&self, position: usize) -> Position {
        Position { seq: self.seq, pos: position }
    }

    pub fn get_calls(&self) -> CallBoundaries<'_> {
        CallBoundaries(&self.call_ends)
    }

    pub fn count_positions(&self) -> usize {
        self.call_ends[self.call_ends.len() - 1]
    }

    /// Returns the number of keys in the cache after the forward call that contains the last of `positions`.
    pub fn count_cached_keys(&self, positions: &[usize]) -> usize {
        positions.last().map_or(0, |&last| self.get_calls().find_call(last).end)
    }

    pub fn iter_recorded_nodes(&self) -> impl Iterator<Item = NodeId> {
        (0..self.tensors.len()).filter(|&node_id| !self.tensors[node_id].positions.is_empty())
    }

    pub fn get_tensor_info(&self, node_id: NodeId) -> &RecordedTensorInfo {
        &self.tensors[node_id]
    }

    /// Returns the recorded positions of a node, in ascending order.
    pub fn get_positions(&self, node_id: NodeId) -> &[usize] {
        &self.tensors[node_id].positions
    }

    pub fn is_complete(&self, node_id: NodeId, position: usize) -> bool {
        self.tensors[node_id].complete_positions.binary_search(&position).is_ok()
    }

    /// Overwrites each row of `values` whose position the trace has completely, in the graph's head layout. Returns the
    /// indices of those rows.
    pub(super) fn copy_complete_rows(
        &self,
        node_id: NodeId,
        positions: &[usize],
        values: &mut Matrix<f64>,
    ) -> Result<Vec<usize>> {
        let complete_positions = &self.tensors[node_id].complete_positions;
        if complete_positions.is_empty() {
            return Ok(Vec::new());
        }
        let lock_cache = || self.decoded_cache.lock().unwrap_or_else(PoisonError::into_inner);
        let cached = lock_cache().get(&node_id).cloned();
        let decoded =
            cached.map_or_else(|| self.read_rows(node_id, complete_positions, values.width).map(Arc::new), Ok)?;
        let mut copied_indices = Vec::new();
        for (index, (row, position)) in values.iter_rows_mut().zip(positions).enumerate() {
            let Ok(decoded_index) = complete_positions.binary_search(position) else { continue };
            row.copy_from_slice(decoded.get_row(decoded_index));
            self.permute_heads(node_id, row, self.head_layout.map(HeadLayout::get_opposite));
            copied_indices.push(index);
        }
        let mut cache = lock_cache();
        cache.retain(|&cached_id, _| cached_id.abs_diff(node_id) <= DECODED_CACHE_NODE_DISTANCE);
        cache.insert(node_id, decoded);
        Ok(copied_indices)
    }

    /// Converts a node's values from the graph's head layout to the engine's.
    pub(super) fn convert_to_engine_layout(&self, node_id: NodeId, values: &mut Matrix<f64>) {
        values.iter_rows_mut().for_each(|row| self.permute_heads(node_id, row, self.head_layout));
    }

    fn permute_heads(&self, node_id: NodeId, row: &mut [f64], layout: Option<HeadLayout>) {
        if let Some(layout) = layout
            && self.graph.nodes[node_id].class.is_query_or_key()
            && let Some(rope) = self.graph.find_first_rope()
        {
            row.chunks_exact_mut(rope.head_size).for_each(|head| layout.permute_head(head));
        }
    }

    /// Reads the recorded rows to compare with `replayed`. Logits that are masked or unused take their replayed values.
    pub fn read_comparable_rows(
        &self,
        node_id: NodeId,
        positions: &[usize],
        replayed: &Matrix<f64>,
    ) -> Result<Matrix<f64>> {
        let column_count = self.tensors[node_id].column_count;
        let mut values = self.read_rows(node_id, positions, column_count.min(replayed.width))?;
        if self.graph.nodes[node_id].checkpoint != Checkpoint::Logits {
            return Ok(values);
        }
        let [mut candidate, mut reference] = self.context.traces.map(|trace| trace.rows(Checkpoint::Logits));
        for ((row, replayed_row), &position) in values.iter_rows_mut().zip(replayed.iter_rows()).zip(positions) {
            // A side that records only the last row of each call shows its mask in that row.
            let position = self.to_trace_position(position);
            let candidate_position = candidate.find_first_from(position).unwrap_or(position);
            let reference_position = reference.find_first_from(position).unwrap_or(position);
            let records = [candidate.find_record(candidate_position), reference.find_record(reference_position)];
            let masked_tokens = if records.into_iter().flatten().any(|record| record.is_sketch) {
                Vec::new()
            } else {
                find_shared_mask(candidate.get(candidate_position)?, reference.get(reference_position)?)
            };
            let ignored_tokens = self.context.unused_tokens.iter().map(|&token| token as usize).chain(masked_tokens);
            ignored_tokens.filter(|&token| token < column_count).for_each(|token| row[token] = replayed_row[token]);
        }
        Ok(values)
    }

    /// Reads the first `width` values of the rows at `positions`.
    pub fn read_rows(&self, node_id: NodeId, positions: &[usize], width: usize) -> Result<Matrix<f64>> {
        let node = &self.graph.nodes[node_id];
        let mut reader = self.trace.rows(node.checkpoint);
        let mut values = Matrix::new_zeroed(positions.len(), width);
        for (row, &position) in values.iter_rows_mut().zip(positions) {
            // Attention weights are read without the masked keys, and are computed with zeros for them.
            let (source_stride, stride) = match node.op {
                Op::Probs(_) => (position + 1, self.count_cached_keys(positions)),
                _ => (width, width),
            };
            let source = reader.get(self.to_trace_position(position))?;
            for (chunk, source_chunk) in row.chunks_mut(stride).zip(source.chunks(source_stride)) {
                chunk.iter_mut().zip(source_chunk).for_each(|(value, &source_value)| *value = source_value.into());
            }
        }
        Ok(values)
    }
}

/// Returns whether enough of `values` were printed finely enough to test, and all of those are representable in `grid`.
fn is_on_grid(values: &[f64], grid: Dtype, print_precision: PrintPrecision) -> bool {
    let is_testable = |value: &f64| {
        NEGLIGIBLE_ERROR_RATIO * print_precision.get_max_error(*value) < grid.get_unit_roundoff() * value.abs()
    };
    let is_representable = |value: f64| {
        let max_distance = print_precision.get_max_error(value) + Dtype::F32.get_unit_roundoff() * value.abs();
        (round_to_bits(value, grid.get_significand_bits()) - value).abs() <= max_distance
    };
    let mut testable = values.iter().copied().filter(is_testable);
    testable.clone().count() >= MIN_GRID_VALUE_COUNT && testable.all(is_representable)
}
