//! Causes that show in the recorded values without a hypothesis, and the shape of an error that has no known cause.

use anyhow::Result;
use half::f16;

use super::{ColumnSet, ErrorLocation, ErrorPattern, F16Overflow, FaultExplanation};
use crate::graph::{NodeId, Op};
use crate::numerics::Matrix;
use crate::numerics::statistics::{compute_max_abs, compute_median, compute_rms, compute_rms_difference, is_majority};
use crate::numerics::tolerance::pattern::{
    MAX_CORRECT_GROUP_TOLERANCE_RATIO, MAX_LOCALIZED_COLUMN_FRACTION, MAX_SUB_HEAD_COLUMN_FRACTION,
    MAX_UNWRITTEN_RESIDUAL_RATIO, MAX_WRITER_NODE_DISTANCE, MIN_FRACTION_OF_WORST_GROUP, UNCHANGED_RMS_RATIO_RANGE,
};
use crate::replay::token_recovery::match_embeddings;
use crate::replay::{GraphEvaluator, LocalError, RecordedSequence, RowError};
use crate::trace::Dtype;

/// Returns the failing heads at `positions`, if the other heads are correct. `replayed` has the values to compare with.
pub fn find_failing_heads(
    sequence: &RecordedSequence,
    local_error: &LocalError,
    positions: &[usize],
    replayed: &Matrix<f64>,
) -> Result<Option<Vec<usize>>> {
    let node_id = local_error.node_id;
    match sequence.graph.get_head_size(node_id) {
        Some(head_size) if !matches!(sequence.graph.nodes[node_id].op, Op::Probs(_)) => {
            let recorded = sequence.read_comparable_rows(node_id, positions, replayed)?;
            Ok(find_failing_groups(&recorded, replayed, &select_rows(local_error, positions), head_size))
        }
        _ => Ok(None),
    }
}

fn select_rows(local_error: &LocalError, positions: &[usize]) -> Vec<RowError> {
    positions.iter().filter_map(|&position| local_error.find_row(position)).copied().collect()
}

/// Returns the groups of `group_size` columns that exceed the tolerance of `rows`, if there are others and those are correct.
fn find_failing_groups(
    recorded: &Matrix<f64>,
    replayed: &Matrix<f64>,
    rows: &[RowError],
    group_size: usize,
) -> Option<Vec<usize>> {
    let group_count = recorded.width.div_ceil(group_size);
    let compute_tolerance_ratio = |group: usize| {
        let columns = group * group_size..recorded.width.min((group + 1) * group_size);
        let ratios = rows.iter().enumerate().map(|(index, row)| {
            let recorded = &recorded.get_row(index)[columns.clone()];
            compute_rms_difference(recorded, &replayed.get_row(index)[columns.start..]) / row.tolerance
        });
        (ratios.map(|ratio| ratio * ratio).sum::<f64>() / rows.len() as f64).sqrt()
    };
    let ratios: Vec<_> = (0..group_count).map(compute_tolerance_ratio).collect();
    let min_failing_ratio = 1f64.max(ratios.iter().copied().fold(0.0, f64::max) * MIN_FRACTION_OF_WORST_GROUP);
    let failing: Vec<_> = (0..group_count).filter(|&group| ratios[group] > min_failing_ratio).collect();
    let is_separated =
        ratios.iter().all(|&ratio| ratio > min_failing_ratio || ratio <= MAX_CORRECT_GROUP_TOLERANCE_RATIO);
    ((1..group_count).contains(&failing.len()) && is_separated).then_some(failing)
}

/// A checkpoint's recorded and replayed values at some failing positions.
pub struct ErrorPatternDetector<'a> {
    sequence: &'a RecordedSequence<'a>,
    node_id: NodeId,
    positions: Vec<usize>,
    rows: Vec<RowError>,
    recorded: Matrix<f64>,
    replayed: Matrix<f64>,
}

impl<'a> ErrorPatternDetector<'a> {
    pub fn new(sequence: &'a RecordedSequence<'a>, local_error: &LocalError, positions: Vec<usize>) -> Result<Self> {
        let node_id = local_error.node_id;
        let replayed = GraphEvaluator::new_exact(sequence, &[]).evaluate_rows(node_id, &positions)?;
        let recorded = sequence.read_comparable_rows(node_id, &positions, &replayed)?;
        Ok(Self { sequence, node_id, rows: select_rows(local_error, &positions), positions, recorded, replayed })
    }

    /// Explains a first row that is not finite.
    pub fn explain_non_finite(&self, segment: &[NodeId]) -> Result<FaultExplanation> {
        let row = self.recorded.get_row(0);
        Ok(FaultExplanation::NonFinite {
            nan_count: row.iter().filter(|value| value.is_nan()).count(),
            infinite_count: row.iter().filter(|value| value.is_infinite()).count(),
            value_count: row.len(),
            overflow: self.find_f16_overflow(segment)?,
        })
    }

    fn find_f16_overflow(&self, segment: &[NodeId]) -> Result<Option<F16Overflow>> {
        let mut evaluator = GraphEvaluator::new_exact(self.sequence, &[]);
        let position = &self.positions[..1];
        for &node_id in segment {
            let node = &self.sequence.graph.nodes[node_id];
            let checkpoint = node.checkpoint;
            let magnitude = compute_max_abs(&evaluator.evaluate_rows(node_id, position)?.values);
            if magnitude > f16::MAX.to_f64() {
                return Ok(Some(F16Overflow::Output { checkpoint, magnitude }));
            }
            if matches!(node.op, Op::Norm { .. }) && self.sequence.storage != Dtype::F32 {
                let magnitude = evaluator.read_input(node.inputs[0], position)?.values.iter().map(|x| x * x).sum();
                if magnitude > f16::MAX.to_f64() {
                    return Ok(Some(F16Overflow::SumOfSquares { checkpoint, magnitude }));
                }
            }
        }
        Ok(None)
    }

    /// Detects an embedding whose rows all belong to other tokens than the trace lists.
    pub fn find_wrong_embedding(&self) -> Option<FaultExplanation> {
        let Op::Embed { weight, positions, .. } = &self.sequence.graph.nodes[self.node_id].op else { return None };
        let tokens =
            match_embeddings(self.recorded.clone(), self.positions.iter().copied(), weight, positions.as_ref());
        let embedded: Vec<_> = tokens.into_iter().collect::<Option<_>>()?;
        let listed: Vec<_> = self.positions.iter().map(|&position| self.sequence.tokens[position]).collect();
        let all_differ = embedded.iter().zip(&listed).all(|(a, b)| a != b);
        all_differ.then(|| FaultExplanation::WrongEmbedding { embedded_token: embedded[0], listed_token: listed[0] })
    }

    /// Tests whether each row is correct except where it equals one of `list_buffer_contents(position)`. Returns the columns
    /// in which most rows do.
    fn find_unwritten_columns(
        &self,
        list_buffer_contents: impl Fn(usize) -> Result<Vec<Vec<f64>>>,
    ) -> Result<Option<ColumnSet>> {
        let mut match_counts = vec![0; self.recorded.width];
        for ((recorded, replayed), row) in self.recorded.iter_rows().zip(self.replayed.iter_rows()).zip(&self.rows) {
            // A fault this large hides the engine's format, so the rest of the row may exceed the tolerance it was given.
            let tolerance = row.tolerance.max(MAX_UNWRITTEN_RESIDUAL_RATIO * row.exact_error);
            let find_explaining_columns = |contents: Vec<f64>| {
                let columns: Vec<_> =
                    (0..recorded.len().min(contents.len())).filter(|&i| recorded[i] == contents[i]).collect();
                let mut corrected = recorded.to_vec();
                columns.iter().for_each(|&column| corrected[column] = replayed[column]);
                (compute_rms_difference(&corrected, replayed) <= tolerance).then_some(columns)
            };
            let Some(columns) = list_buffer_contents(row.position)?.into_iter().find_map(find_explaining_columns)
            else {
                return Ok(None);
            };
            columns.into_iter().for_each(|column| match_counts[column] += 1);
        }
        let columns = (0..match_counts.len()).filter(|&column| is_majority(match_counts[column], self.rows.len()));
        Ok(Some(self.classify_columns(columns.collect())))
    }

    fn classify_columns(&self, columns: Vec<usize>) -> ColumnSet {
        let is_entire_heads = |&head_size: &usize| {
            let is_head =
                |head: &[usize]| head[0].is_multiple_of(head_size) && head[head_size - 1] == head[0] + head_size - 1;
            columns.len().is_multiple_of(head_size) && columns.chunks(head_size).all(is_head)
        };
        match self.sequence.graph.get_head_size(self.node_id).filter(is_entire_heads) {
            _ if columns.len() == self.recorded.width => ColumnSet::All,
            _ if columns.is_empty() => ColumnSet::Varying,
            Some(head_size) => ColumnSet::Heads(columns.chunks(head_size).map(|head| head[0] / head_size).collect()),
            None => ColumnSet::Columns(columns),
        }
    }

    /// Lists the other recorded nodes of the same width, which may share a buffer with this one.
    fn list_same_width_nodes(&self) -> Vec<NodeId> {
        let nodes = &self.sequence.graph.nodes;
        let is_same_width = |&other: &NodeId| other != self.node_id && nodes[other].width == nodes[self.node_id].width;
        self.sequence.iter_recorded_nodes().filter(is_same_width).collect()
    }

    fn read_row(&self, node_id: NodeId, position: usize) -> Result<Option<Vec<f64>>> {
        if !self.sequence.get_positions(node_id).contains(&position) {
            return Ok(None);
        }
        let width = self.recorded.width.min(self.sequence.get_tensor_info(node_id).column_count);
        Ok(Some(self.sequence.read_rows(node_id, &[position], width)?.values))
    }

    pub fn find_zero_output(&self) -> Result<Option<FaultExplanation>> {
        let columns = self.find_unwritten_columns(|_| Ok(vec![vec![0.0; self.recorded.width]]))?;
        Ok(columns.map(|columns| FaultExplanation::ZeroOutput { columns }))
    }

    /// Detects another checkpoint with identical values in the first and last sampled and recorded rows.
    pub fn find_duplicate_checkpoint(&self) -> Result<Option<FaultExplanation>> {
        let recorded_positions = self.sequence.get_positions(self.node_id);
        let end_positions = [&self.positions[..], recorded_positions].map(|list| [list[0], list[list.len() - 1]]);
        'nodes: for other_id in self.list_same_width_nodes().into_iter().rev() {
            for &position in end_positions.as_flattened() {
                if self.read_row(other_id, position)? != self.read_row(self.node_id, position)? {
                    continue 'nodes;
                }
            }
            return Ok(Some(FaultExplanation::DuplicateCheckpoint {
                other: self.sequence.graph.nodes[other_id].checkpoint,
            }));
        }
        Ok(None)
    }

    /// Detects values that an earlier op, layer or forward call left in the output buffer.
    pub fn find_stale_output(&self) -> Result<Option<FaultExplanation>> {
        let graph = self.sequence.graph;
        let node = &graph.nodes[self.node_id];
        let calls = self.sequence.get_calls();
        let mut recent_writers = self.list_same_width_nodes();
        let recent_ids = self.node_id.saturating_sub(MAX_WRITER_NODE_DISTANCE)..self.node_id;
        recent_writers.retain(|writer| recent_ids.contains(writer) && !node.inputs.contains(writer));
        let last_layer_id = graph.find_node(node.checkpoint.with_layer(graph.count_layers() - 1));
        let columns = self.find_unwritten_columns(|position| {
            let call = calls.find_call(position);
            let same_row_in_previous_call =
                call.start.checked_sub(1).map(|previous| calls.find_call(previous).start + position - call.start);
            let mut sources: Vec<_> = recent_writers.iter().map(|&writer| (writer, position)).collect();
            for writer in [self.node_id].into_iter().chain(last_layer_id) {
                let earlier_positions = same_row_in_previous_call.into_iter().chain(position.checked_sub(1));
                sources.extend(earlier_positions.map(|earlier| (writer, earlier)));
            }
            sources.retain(|&source| source != (self.node_id, position));
            let rows = sources.into_iter().filter_map(|(writer, position)| self.read_row(writer, position).transpose());
            rows.chain([Ok(vec![0.0; self.recorded.width])]).collect()
        })?;
        Ok(columns.map(|columns| FaultExplanation::StaleOutput { columns }))
    }

    pub fn measure_error_pattern(&self) -> ErrorPattern {
        let find_groups = |group_size| find_failing_groups(&self.recorded, &self.replayed, &self.rows, group_size);
        let is_at_most =
            |columns: &[usize], fraction: f64, total: usize| columns.len() as f64 <= fraction * total as f64;
        let head_size = self.sequence.graph.get_head_size(self.node_id);
        let columns =
            find_groups(1).filter(|columns| is_at_most(columns, MAX_LOCALIZED_COLUMN_FRACTION, self.recorded.width));
        let location = match (head_size.and_then(find_groups), columns) {
            (_, Some(columns)) if is_at_most(&columns, MAX_SUB_HEAD_COLUMN_FRACTION, head_size.unwrap_or(0)) => {
                ErrorLocation::Columns(columns)
            }
            (Some(heads), _) => ErrorLocation::Heads(heads),
            (None, Some(columns)) => ErrorLocation::Columns(columns),
            (None, None) => ErrorLocation::EntireRow,
        };
        let rows = self.recorded.iter_rows().zip(self.replayed.iter_rows());
        let rms_ratio = compute_median(rows.map(|(a, b)| compute_rms(a) / compute_rms(&b[..a.len()])));
        ErrorPattern { location, rms_ratio: (!UNCHANGED_RMS_RATIO_RANGE.contains(&rms_ratio)).then_some(rms_ratio) }
    }
}
