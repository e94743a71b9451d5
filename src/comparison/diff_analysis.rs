//! Finds the first divergence among the checkpoints that no replay covers.

use super::diff::CheckpointDiff;
use super::diff_thresholds::DiffThresholds;
use super::{Attribution, ComparisonInput, DiffFailure, Divergence, Explanation, Side};
use crate::graph::CheckpointOrder;
use crate::numerics::statistics::is_majority;
use crate::trace::Checkpoint;

pub struct DiffAnalysis {
    pub divergence: Option<Divergence>,
    /// The checkpoint at which the sides may have selected different experts. From there on, the diff shows only non-finite
    /// values.
    pub expert_tie: Option<Checkpoint>,
}

/// Analyzes `diffs`, which are in graph order.
pub fn analyze_diffs(
    input: &ComparisonInput,
    diffs: &[&CheckpointDiff],
    thresholds: &DiffThresholds,
    order: &CheckpointOrder,
) -> DiffAnalysis {
    let mut expert_tie = None;
    for diff in diffs {
        if expert_tie.is_none() && thresholds.follows_routing(diff.checkpoint) && resembles_expert_tie(diff, order) {
            expert_tie = Some(diff.checkpoint);
        }
        let is_conclusive = expert_tie.is_none() || diff.rows.iter().any(|row| !row.metrics.is_finite());
        if is_conclusive && let Some(divergence) = create_divergence(input, diff) {
            return DiffAnalysis { divergence: Some(divergence), expert_tie };
        }
    }
    DiffAnalysis { divergence: None, expert_tie }
}

/// Returns whether `diff` exceeds its thresholds as a near tie between experts would make it: in a minority of the rows, or
/// in values that depend directly on the selected experts.
fn resembles_expert_tie(diff: &CheckpointDiff, order: &CheckpointOrder) -> bool {
    let exceeding_count = diff.rows.iter().filter(|row| row.exceeds_threshold(1.0)).count();
    exceeding_count > 0
        && (order.get_class(diff.checkpoint).depends_on_selected_experts()
            || !is_majority(exceeding_count, diff.rows.len()))
}

/// The first failing row gives the position, the side and the cause. The worst row gives the numbers, as in the table.
fn create_divergence(input: &ComparisonInput, diff: &CheckpointDiff) -> Option<Divergence> {
    let first = diff.find_first_failure()?;
    let worst = diff.find_worst_row()?;
    let metrics = first.metrics;
    let attribution = match (metrics.non_finite_candidate > 0, metrics.non_finite_reference > 0) {
        (true, true) => Attribution::Both,
        (true, false) => Attribution::Candidate,
        (false, true) => Attribution::Reference,
        (false, false) => Attribution::Unknown,
    };
    let non_finite_count = metrics.non_finite_candidate.max(metrics.non_finite_reference);
    let failure = match (first.sketch_outlier, worst.threshold) {
        _ if non_finite_count > 0 => {
            DiffFailure::NonFinite { non_finite_count, value_count: metrics.value_count + non_finite_count }
        }
        (Some(abs_difference), _) => DiffFailure::SketchOutlier { abs_difference },
        (None, Some(threshold)) => {
            DiffFailure::Threshold { position: worst.position, relative_l2: worst.metrics.relative_l2, threshold }
        }
        (None, None) => DiffFailure::FixedTolerance { position: worst.position, max_abs: worst.metrics.max_abs },
    };
    let failing_row_count = diff.rows.iter().filter(|row| row.is_failing).count();
    let explanation = Explanation::Diff { failure, failing_row_count, row_count: diff.rows.len() };
    let side = if attribution == Attribution::Reference { Side::Reference } else { Side::Candidate };
    let record = input.sides[side].trace.rows(diff.checkpoint).find_record(first.position);
    let origin = record.and_then(|record| record.origin.clone());
    Some(Divergence { origin, ..Divergence::new(diff.checkpoint, first.position, attribution, explanation) })
}
