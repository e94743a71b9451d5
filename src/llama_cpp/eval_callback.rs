//! The eval callback, which ggml's scheduler calls for each node. It converts checkpoint tensors to rows of a trace.

use std::ops::Range;

use anyhow::{Result, bail};
use half::{bf16, f16};
use itertools::Itertools;

use super::checkpoint_map::{CheckpointTensor, Layout, WeightCheckpoints, list_checkpoint_tensors};
use super::shim::Tensor;
use crate::engine::ForwardCall;
use crate::trace::{Checkpoint, Element, Recorder};

/// The callback's state for one batch.
#[derive(Clone, Copy)]
pub(super) struct EvalCallback<'a> {
    pub recorder: &'a Recorder,
    pub weight_checkpoints: &'a WeightCheckpoints,
    /// The forward calls in the batch.
    pub calls: &'a [ForwardCall],
}

impl EvalCallback<'_> {
    /// Returns whether any selected checkpoint is readable at `node`. If `is_computed`, also records those checkpoints.
    pub fn visit_node(&self, node: Tensor, is_computed: bool) -> Result<bool> {
        let mut sources = list_checkpoint_tensors(node, self.weight_checkpoints);
        sources.retain(|source| self.recorder.get_selection().includes_checkpoint(source.checkpoint));
        if is_computed {
            for source in &sources {
                match source.tensor.get_type_name() {
                    "f32" => self.record_tensor::<f32>(source)?,
                    "f16" => self.record_tensor::<f16>(source)?,
                    "bf16" => self.record_tensor::<bf16>(source)?,
                    type_name => {
                        bail!("cannot record {}: expected type f32, f16 or bf16, found {type_name}", source.checkpoint)
                    }
                }
            }
        }
        Ok(!sources.is_empty())
    }

    fn record_tensor<T: Element>(&self, source: &CheckpointTensor) -> Result<()> {
        let (values, width) = self.gather_rows::<T>(source.tensor, &source.layout);
        let shape = source.tensor.get_shape();
        match source.layout {
            Layout::ExpertSlots { expert_ids } => {
                // A trace orders each token's slots by expert id.
                let mut sorted_values = Vec::with_capacity(values.len());
                for (row, row_ids) in values.chunks(width).zip(read_expert_ids(expert_ids)) {
                    for (_, slot) in row_ids.into_iter().zip(row.chunks(shape[0])).sorted_by_key(|(id, _)| *id) {
                        sorted_values.extend_from_slice(slot);
                    }
                }
                self.record_rows(source.checkpoint, width, &sorted_values)
            }
            Layout::RoutingWeights { expert_ids, expert_count } => {
                // A trace has one column per expert, which is 0 if the expert is not selected.
                let mut dense_weights = vec![T::zeroed(); shape[1] * expert_count];
                let rows = dense_weights.chunks_mut(expert_count).zip(values.chunks(width));
                for ((dense_row, row), row_ids) in rows.zip(read_expert_ids(expert_ids)) {
                    for (id, &weight) in row_ids.into_iter().zip(row) {
                        dense_row[id as usize] = weight;
                    }
                }
                self.record_rows(source.checkpoint, expert_count, &dense_weights)
            }
            _ => self.record_rows(source.checkpoint, width, &values),
        }
    }

    /// Copies `tensor` into a row-major matrix with one row per token. Returns the values and the row width.
    fn gather_rows<T: Element>(&self, tensor: Tensor, layout: &Layout) -> (Vec<T>, usize) {
        let shape = tensor.get_shape();
        let strides = tensor.get_byte_strides().map(|stride| stride / size_of::<T>());
        let token_count: usize = self.calls.iter().map(|call| call.tokens.len()).sum();
        // The cache and the attention probabilities are recorded only in a batch of one sequence.
        let positions = self.calls[0].start.pos..self.calls[0].get_end().pos;
        let clamp_columns = |columns: &Range<usize>| columns.start..columns.end.min(shape[0]);
        let ([row_axis, head_axis, column_axis], rows, columns) = match layout {
            Layout::Tokens(columns) if shape[2] == token_count => ([2, 1, 0], 0..token_count, clamp_columns(columns)),
            // The last layer has rows only for the tokens that have logits, so there may be fewer than `token_count`.
            Layout::Tokens(columns) => ([1, 2, 0], 0..shape[1], clamp_columns(columns)),
            Layout::ExpertSlots { .. } => ([2, 1, 0], 0..shape[2], 0..shape[0]),
            Layout::RoutingWeights { .. } => ([1, 2, 0], 0..shape[1], 0..shape[0]),
            Layout::AttentionProbs => ([1, 2, 0], 0..token_count, 0..positions.end),
            Layout::Cache => ([1, 2, 0], positions, 0..shape[0]),
            Layout::TransposedCache => ([0, 2, 1], positions, 0..shape[1]),
        };
        let data = tensor.read_data::<T>();
        let width = shape[head_axis] * columns.len();
        let mut values = Vec::with_capacity(rows.len() * width);
        for row in rows {
            for head in 0..shape[head_axis] {
                let head_data = &data[row * strides[row_axis] + head * strides[head_axis]..];
                match strides[column_axis] {
                    1 => values.extend_from_slice(&head_data[columns.clone()]),
                    stride => values.extend(head_data.iter().step_by(stride).take(columns.end)),
                }
            }
        }
        (values, width)
    }

    /// Records `values` as the rows of the batch's last tokens, each at its own sequence and position.
    pub fn record_rows<T: Element>(&self, checkpoint: Checkpoint, width: usize, mut values: &[T]) -> Result<()> {
        for call in self.calls.iter().rev() {
            let row_count = call.tokens.len().min(values.len() / width);
            let (remaining_values, call_values) = values.split_at(values.len() - row_count * width);
            self.recorder.record(checkpoint, call.start.plus(call.tokens.len() - row_count), width, call_values)?;
            values = remaining_values;
        }
        Ok(())
    }
}

/// Returns the ids of each token's selected experts, in slot order.
fn read_expert_ids(tensor: Tensor) -> Vec<Vec<i32>> {
    let data = tensor.read_data::<i32>();
    let [slot_count, token_count, ..] = tensor.get_shape();
    let token_stride = tensor.get_byte_strides()[1] / size_of::<i32>();
    (0..token_count).map(|token_index| data[token_index * token_stride..][..slot_count].to_vec()).collect()
}
