//! The diff: aligns the two sides' rows at a checkpoint, and tests each pair against its threshold.

use std::borrow::Cow;

use anyhow::Result;

use super::diff_metrics::RowMeasures;
use super::diff_thresholds::DiffThresholds;
use super::model_check::check_record_widths;
use super::{ComparisonInput, DiffMetrics, LogitAgreement, Side};
use crate::numerics::logits::find_shared_mask;
use crate::numerics::statistics::compute_median;
use crate::numerics::tolerance::diff::{SketchDiff, find_sketch_outliers, widen_for_partial_row};
use crate::numerics::tolerance::row_runs::flag_failing_rows;
use crate::trace::{Checkpoint, Position, Record, Selection, sketch};

/// The diff at one position.
#[derive(Clone, Debug)]
pub struct RowDiff {
    pub position: Position,
    pub metrics: DiffMetrics,
    /// The diff threshold on `relative_l2`. There is none under a fixed tolerance.
    pub threshold: Option<f64>,
    pub is_failing: bool,
    /// For complete, finite rows of logits.
    pub agreement: Option<Box<LogitAgreement>>,
    is_complete: bool,
    pub(super) is_sketch: bool,
    /// The difference in one sum of a sketch that rounding does not explain.
    pub(super) sketch_outlier: Option<f64>,
    reference_rms: f64,
    pub(super) max_abs_reference: f64,
}

impl RowDiff {
    pub(super) fn exceeds_threshold(&self, factor: f64) -> bool {
        self.threshold.is_some_and(|threshold| self.metrics.relative_l2 > factor * threshold)
    }
}

/// The diff at one checkpoint.
pub struct CheckpointDiff {
    pub checkpoint: Checkpoint,
    /// In order of position.
    pub rows: Vec<RowDiff>,
}

impl CheckpointDiff {
    /// Diffs the rows that both sides have, at the positions for which `is_comparable` holds.
    pub fn new(
        input: &ComparisonInput,
        thresholds: &DiffThresholds,
        checkpoint: Checkpoint,
        is_comparable: impl Fn(Position) -> bool,
    ) -> Result<Self> {
        let traces = input.get_traces();
        let [mut candidate_reader, mut reference_reader] = traces.map(|trace| trace.rows(checkpoint));
        let compute_threshold = thresholds.create_threshold_function(checkpoint);
        let is_logits = checkpoint == Checkpoint::Logits;
        let mut rows = Vec::with_capacity(candidate_reader.iter_positions().count());
        let mut sketch_indices = Vec::new();
        let mut sketch_diffs = Vec::new();
        for position in candidate_reader.iter_positions().filter(|&position| is_comparable(position)) {
            let (Some(a), Some(b)) = (candidate_reader.find_record(position), reference_reader.find_record(position))
            else {
                continue;
            };
            check_record_widths(traces[Side::Candidate], checkpoint, [a, b])?;
            let values = [(a, candidate_reader.get(position)?), (b, reference_reader.get(position)?)];
            let Some([candidate, reference]) = align_rows(values, input.selection) else { continue };
            let is_complete = a.is_complete() && b.is_complete() && candidate.len() == a.value_count.min(b.value_count);
            let is_sketch = a.is_sketch || b.is_sketch;
            if is_sketch
                && input.fixed_tolerance.is_none()
                && let Some(width) = a.width
            {
                sketch_indices.push(rows.len());
                sketch_diffs.push(SketchDiff::new(&candidate, &reference, width));
            }
            let masked_columns =
                if is_logits && !is_sketch { find_shared_mask(&candidate, &reference) } else { Vec::new() };
            let RowMeasures { metrics, difference_rms, reference_rms, max_abs_reference } =
                RowMeasures::new(&candidate, &reference, &masked_columns);
            let print_error: f64 =
                [a, b].iter().map(|record| record.print_precision.get_max_error(reference_rms) / reference_rms).sum();
            let threshold = compute_threshold(position.pos) + print_error;
            let noise = if difference_rms <= threshold * reference_rms { difference_rms } else { 0.0 };
            let has_agreement = is_logits && is_complete && metrics.is_finite();
            rows.push(RowDiff {
                position,
                metrics,
                threshold: input.fixed_tolerance.is_none().then_some(threshold),
                is_failing: !metrics.is_finite()
                    || input.fixed_tolerance.is_some_and(|tolerance| !tolerance.accepts_row(&candidate, &reference)),
                agreement: has_agreement
                    .then(|| Box::new(LogitAgreement::new(position, &candidate, &reference, noise))),
                is_complete,
                is_sketch,
                sketch_outlier: None,
                reference_rms,
                max_abs_reference,
            });
        }
        for (index, outlier) in sketch_indices.into_iter().zip(find_sketch_outliers(&sketch_diffs)) {
            rows[index].sketch_outlier = outlier;
            rows[index].is_failing |= outlier.is_some();
        }
        apply_thresholds(&mut rows, thresholds.get_outlier_factor(checkpoint));
        Ok(Self { checkpoint, rows })
    }

    pub fn find_first_failure(&self) -> Option<&RowDiff> {
        self.rows.iter().find(|row| row.is_failing)
    }

    /// Returns the row with the highest `relative_l2`: among the failing rows, if there are any.
    pub fn find_worst_row(&self) -> Option<&RowDiff> {
        self.rows.iter().max_by(|a, b| {
            a.is_failing.cmp(&b.is_failing).then(a.metrics.relative_l2.total_cmp(&b.metrics.relative_l2))
        })
    }
}

/// Returns what both sides have of a row: its leading values, or its sketch. Returns `None` if a sketch cannot be matched.
fn align_rows<'a>(sides: [(&Record, &'a [f32]); 2], selection: &Selection) -> Option<[Cow<'a, [f32]>; 2]> {
    let Some((sketch_record, _)) = sides.iter().find(|(record, _)| record.is_sketch) else {
        let value_count = selection.count_selected_values(sides[0].1.len().min(sides[1].1.len()));
        return Some(sides.map(|(_, row)| row[..value_count].into()));
    };
    let is_compatible = |record: &Record| {
        record.width == sketch_record.width
            && if record.is_sketch { record.value_count == sketch_record.value_count } else { record.is_complete() }
    };
    let convert_to_sketch = |(record, row): (&Record, &'a [f32])| {
        if record.is_sketch { row.into() } else { sketch::compute_sketch(row, sketch_record.value_count).into() }
    };
    sides.iter().all(|(record, _)| is_compatible(record)).then(|| sides.map(convert_to_sketch))
}

/// Widens the thresholds of partial rows, and marks the rows that fail theirs.
fn apply_thresholds(rows: &mut [RowDiff], outlier_factor: f64) {
    let median_rms = compute_median(rows.iter().map(|row| row.reference_rms));
    for row in rows.iter_mut().filter(|row| !row.is_complete) {
        let widen =
            |threshold| widen_for_partial_row(threshold, row.metrics.value_count, row.reference_rms, median_rms);
        row.threshold = row.threshold.map(widen);
    }
    let flags = flag_failing_rows(rows, outlier_factor, |row| row.position.pos, RowDiff::exceeds_threshold);
    rows.iter_mut().zip(flags).for_each(|(row, is_failing)| row.is_failing |= is_failing);
}
