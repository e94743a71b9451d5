//! Thresholds for describing where in a row an error lies. They affect a cause or its description, and no verdict.

use std::ops::Range;

use super::format::NEGLIGIBLE_ERROR_RATIO;

/// Some columns are noisier than their row, so a faulty group of columns must also reach this fraction of the worst
/// group's error. A margin.
pub const MIN_FRACTION_OF_WORST_GROUP: f64 = 0.01;

/// For the same reason a group of columns is correct up to this multiple of the row's tolerance.
pub const MAX_CORRECT_GROUP_TOLERANCE_RATIO: f64 = 2.0;

/// An error in more than this fraction of the columns is described as spread over the row.
pub const MAX_LOCALIZED_COLUMN_FRACTION: f64 = 0.75;

/// An error in at most this fraction of one head's columns is described by column, and not by head.
pub const MAX_SUB_HEAD_COLUMN_FRACTION: f64 = 0.25;

/// Ratios of recorded to replayed RMS that are too close to 1 to report.
pub const UNCHANGED_RMS_RATIO_RANGE: Range<f64> = 0.95..1.05;

/// Unwritten columns hide the engine's numeric format, so the other columns count as correct if their error is at most
/// this fraction of the row's local error, which is negligible in quadrature.
pub const MAX_UNWRITTEN_RESIDUAL_RATIO: f64 = 1.0 / NEGLIGIBLE_ERROR_RATIO;

/// An engine reuses a buffer in each layer, so its last writer is within this many nodes.
pub const MAX_WRITER_NODE_DISTANCE: usize = 24;
