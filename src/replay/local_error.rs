//! The result of replaying one checkpoint.

use crate::graph::NodeId;
use crate::numerics::format::NumericFormat;
use crate::numerics::tolerance::format::MAX_ERROR_TO_NOISE_RATIO;
use crate::numerics::tolerance::local_error::{MIN_SUSPECT_ERROR_TO_FLOOR_RATIO, SegmentDepth};
use crate::numerics::tolerance::row_runs::flag_failing_rows;

/// A checkpoint's local error in one sequence.
#[derive(Clone, Debug)]
pub struct LocalError {
    pub node_id: NodeId,
    pub depth: SegmentDepth,
    /// In order of position.
    pub rows: Vec<RowError>,
}

/// The local error of one row. Each magnitude is an RMS over the recorded columns.
#[derive(Clone, Copy, Debug)]
pub struct RowError {
    pub position: usize,
    /// Of the f64 replay.
    pub rms: f64,
    /// Against the f64 replay. It is infinite if the row is not finite, and NaN if its inputs are not.
    pub exact_error: f64,
    /// The smaller of `exact_error` and the error against the emulation of `format`.
    pub error: f64,
    /// The typical error of `format`.
    pub noise: f64,
    /// The largest error that `format` explains.
    pub tolerance: f64,
    /// The error of f32 and of printing, which no fault hypothesis can remove.
    pub error_floor: f64,
    pub format: NumericFormat,
    /// Whether the emulation of `format` matches the recorded values, and not only the RMS of their error.
    pub is_reproduced: bool,
    pub is_failing: bool,
}

impl RowError {
    pub fn get_relative_error(&self) -> f64 {
        self.error / self.rms
    }

    pub fn get_relative_tolerance(&self) -> f64 {
        self.tolerance / self.rms
    }

    pub fn exceeds_tolerance(&self) -> bool {
        self.error > self.tolerance
    }

    pub fn compute_noise_ratio(&self) -> f64 {
        self.error / (self.noise + self.error_floor)
    }

    /// Returns whether the error is too large to be a typical sample of the noise.
    pub fn exceeds_noise(&self) -> bool {
        self.error > MAX_ERROR_TO_NOISE_RATIO * (self.noise + self.error_floor)
    }

    /// Returns the row with the highest ratio of error to tolerance: among the failing rows, if there are any.
    pub fn find_worst<'a>(rows: impl IntoIterator<Item = &'a Self>) -> Option<&'a Self> {
        rows.into_iter().filter(|row| !row.error.is_nan()).max_by(|a, b| {
            a.is_failing.cmp(&b.is_failing).then((a.error / a.tolerance).total_cmp(&(b.error / b.tolerance)))
        })
    }
}

impl LocalError {
    pub(super) fn new(node_id: NodeId, depth: SegmentDepth, mut rows: Vec<RowError>) -> Self {
        let exceeds = |row: &RowError, factor| row.error > factor * row.tolerance;
        let flags = flag_failing_rows(&rows, depth.get_outlier_factor(), |row| row.position, exceeds);
        rows.iter_mut().zip(flags).for_each(|(row, is_failing)| row.is_failing = is_failing);
        Self { node_id, depth, rows }
    }

    pub fn iter_failing_rows(&self) -> impl Iterator<Item = &RowError> {
        self.rows.iter().filter(|row| row.is_failing)
    }

    pub fn is_failing(&self) -> bool {
        self.iter_failing_rows().next().is_some()
    }

    pub fn find_row(&self, position: usize) -> Option<&RowError> {
        self.rows.binary_search_by_key(&position, |row| row.position).ok().map(|index| &self.rows[index])
    }

    /// Lists the positions that may have a fault: the failing rows, or if none fails, those well above the error floor.
    pub fn list_suspect_positions(&self) -> Vec<usize> {
        let is_failing = self.is_failing();
        let is_suspect = |row: &RowError| {
            if is_failing {
                row.is_failing
            } else {
                row.position > 0 && row.error > MIN_SUSPECT_ERROR_TO_FLOOR_RATIO * row.error_floor
            }
        };
        self.rows.iter().filter(|row| row.error.is_finite() && is_suspect(row)).map(|row| row.position).collect()
    }
}
