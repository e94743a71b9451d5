//! The checkpoint whose local error is being explained: its sample of rows, its segment, and the test of an explanation.

use anyhow::Result;

use super::evaluator::iter_held_out_rows;
use crate::fault::{Fault, PositionScope};
use crate::graph::{Graph, NodeId};
use crate::numerics::format::NumericFormat;
use crate::numerics::statistics::{compute_median, is_majority};
use crate::numerics::tolerance::format::MAX_ERROR_TO_NOISE_RATIO;
use crate::numerics::tolerance::hypothesis::{
    MAX_RESCALING_RESIDUAL_RATIO, MAX_RESIDUAL_RATIO, MIN_VERIFICATION_ELEMENT_COUNT, SAMPLE_ROW_COUNT,
    STORED_CONSTANT_ROUNDOFF_COUNT,
};
use crate::numerics::tolerance::local_error::SegmentDepth;
use crate::replay::{FormatProfile, LocalError, RecordedSequence, RowError, find_segment, replay_rows};
use crate::trace::Dtype;

#[derive(Clone, Copy)]
pub struct SearchTarget<'a> {
    pub sequence: &'a RecordedSequence<'a>,
    pub profile: &'a FormatProfile,
    pub local_error: &'a LocalError,
}

impl<'a> SearchTarget<'a> {
    pub fn get_graph(self) -> &'a Graph {
        self.sequence.graph
    }

    /// Selects the positions to test hypotheses on: a few of the suspect ones, evenly spaced.
    pub fn sample_positions(self) -> Vec<usize> {
        /// The sample spans at most this many positions, since each evaluation computes attention, and in a deeper segment
        /// entire layers, for all positions up to its last.
        const MAX_SINGLE_OP_SPAN: usize = 512;
        const MAX_MULTI_OP_SPAN: usize = 64;
        let mut positions = self.local_error.list_suspect_positions();
        if positions.is_empty() && !self.local_error.is_failing() {
            let rows = self.local_error.rows.iter().filter(|row| row.position > 0 && row.error.is_finite());
            positions.extend(rows.map(|row| row.position));
        }
        let span =
            if self.local_error.depth == SegmentDepth::SingleOp { MAX_SINGLE_OP_SPAN } else { MAX_MULTI_OP_SPAN };
        let last_position = positions.first().map_or(0, |first| first + span);
        positions.retain(|&position| position <= last_position);
        let count = positions.len().min(SAMPLE_ROW_COUNT);
        (0..count).map(|index| positions[index * (positions.len() - 1) / (count - 1).max(1)]).collect()
    }

    /// Lists every node that the replay of the sample computes.
    pub fn list_segment_nodes(self) -> Vec<NodeId> {
        find_segment(self.sequence, self.local_error.node_id, &self.sample_positions()).unwrap_or_default()
    }

    /// Lists the nodes of the segment that follow the last recorded checkpoints, counting partly recorded ones.
    pub fn list_suspect_nodes(self) -> Vec<NodeId> {
        let mut suspects = vec![self.local_error.node_id];
        for node_id in self.list_segment_nodes().into_iter().rev() {
            let is_read_by_suspect =
                suspects.iter().any(|&reader| self.get_graph().nodes[reader].inputs.contains(&node_id));
            if is_read_by_suspect && self.sequence.get_positions(node_id).is_empty() {
                suspects.insert(0, node_id);
            }
        }
        suspects
    }

    /// Returns the simplest scope that separates the failing rows from those that are clearly correct.
    pub fn find_failing_scope(self) -> PositionScope {
        let failing: Vec<_> = self.local_error.iter_failing_rows().map(|row| row.position).collect();
        let rows = self.local_error.rows.iter();
        let correct_rows = rows.filter(|row| row.position > 0 && row.error <= row.noise + row.error_floor);
        let correct: Vec<_> = correct_rows.map(|row| row.position).collect();
        PositionScope::find_separating(&failing, &correct, self.sequence.get_calls())
    }

    /// Returns whether the segment is so large that only the most likely hypotheses can be tested.
    pub fn is_expensive(self) -> bool {
        /// Hundreds of evaluations with more multiplications than this would take minutes.
        const MAX_MULTIPLICATION_COUNT: usize = 3_000_000_000;
        if self.local_error.depth != SegmentDepth::MultiLayer {
            return false;
        }
        let nodes = self.list_segment_nodes().into_iter().map(|node_id| &self.get_graph().nodes[node_id]);
        let weights =
            nodes.filter(|node| node.checkpoint.get_layer().is_some()).filter_map(|node| node.op.get_weight());
        let weight_count: usize = weights.map(|weight| weight.row_count * weight.width).sum();
        weight_count * self.sequence.count_cached_keys(&self.sample_positions()) > MAX_MULTIPLICATION_COUNT
    }

    /// Returns the local error of the sample with `faults` applied.
    pub fn replay_sample(self, faults: &[Fault]) -> Result<LocalError> {
        replay_rows(self.sequence, faults, self.profile, self.local_error.node_id, &self.sample_positions())
    }

    /// Returns whether `faults` reduce the sample's error to rounding noise. If the last of them only changes a constant,
    /// `relative_change` is by how much.
    pub fn verify_faults(self, faults: &[Fault], relative_change: Option<f64>) -> Result<bool> {
        let before = self.local_error;
        let column_count = self.sequence.get_tensor_info(before.node_id).column_count;
        if self.sample_positions().len().saturating_mul(column_count) < MIN_VERIFICATION_ELEMENT_COUNT {
            return Ok(false);
        }
        let after = self.replay_sample(faults)?;
        let unit_roundoff =
            after.rows.iter().map(|row| row.format.get_coarsest_dtype().get_unit_roundoff()).fold(0.0, f64::max);
        let is_stored_constant =
            relative_change.is_some_and(|change| change <= STORED_CONSTANT_ROUNDOFF_COUNT * unit_roundoff);
        if is_stored_constant && !before.is_failing() {
            return Ok(false);
        }
        let compute_residual_ratio =
            |row: &RowError| row.error / before.find_row(row.position).map_or(f64::NAN, |before| before.error);
        let held_out_rows = iter_held_out_rows(&after.rows);
        let max_ratio =
            if self.may_fit_rounding(faults, &after) { MAX_RESCALING_RESIDUAL_RATIO } else { MAX_RESIDUAL_RATIO };
        let is_reduced = compute_median(held_out_rows.map(compute_residual_ratio)) <= max_ratio;
        let is_noise = compute_median(after.rows.iter().map(RowError::compute_noise_ratio)) <= MAX_ERROR_TO_NOISE_RATIO;
        // In an expensive segment one sample estimates the noise poorly, and too few hypotheses are tested to fit by chance.
        Ok(is_reduced && (is_noise || self.is_expensive()) && !after.is_failing())
    }

    /// Returns whether `faults`, which leave the error `after`, could be fitting the structure of rounding noise.
    fn may_fit_rounding(self, faults: &[Fault], after: &LocalError) -> bool {
        let before = self.local_error;
        let is_informative = |row: &&RowError| row.is_failing || row.is_reproduced || row.exceeds_noise();
        let rescales_noise = !before.is_failing()
            && faults.iter().any(|fault| fault.kind.is_rescaling())
            && !is_majority(before.rows.iter().filter(is_informative).count(), before.rows.len());
        // In one op of an f32 engine, the residual of a fitted parameter must not pass as f16 merely by its RMS.
        let leaves_unreproduced_f16 = self.sequence.storage == Dtype::F32
            && before.depth == SegmentDepth::SingleOp
            && faults.iter().any(|fault| fault.kind.has_free_parameter())
            && after.rows.iter().all(|row| !row.is_reproduced && row.format != NumericFormat::F32);
        rescales_noise || leaves_unreproduced_f16
    }
}
