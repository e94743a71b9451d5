//! The table of a short report: a few checkpoints, with the numbers of their worst rows.

use std::collections::BTreeSet;

use super::text::format_error;
use crate::comparison::{CheckpointStatus, CheckpointSummary, ComparisonResult, DiffRule, Method, SummarySubject};

const MAX_ROW_COUNT: usize = 7;

pub struct Table {
    pub headings: [&'static str; 5],
    pub rows: Vec<[String; 5]>,
    pub legend: &'static str,
}

impl Table {
    /// Returns `None` if no checkpoint was checked.
    pub fn from_result(result: &ComparisonResult) -> Option<Self> {
        let checked: Vec<_> =
            result.checkpoints.iter().filter(|summary| summary.status != CheckpointStatus::Unchecked).collect();
        let ([third_heading, fourth_heading], legend) = match result.method {
            Method::Replay { .. } => (
                ["local error", "tolerance"],
                "Relative L2 errors, each in its worst row. Difference: between the sides. Local error: a side against its f64 replay.",
            ),
            Method::DiffOnly { rule: DiffRule::Thresholds(_), .. } => (
                ["threshold", "cosine"],
                "For the worst row. Difference: relative L2 error between the sides. Threshold: the most that rounding explains.",
            ),
            Method::DiffOnly { rule: DiffRule::Fixed(_), .. } => (
                ["max abs", "cosine"],
                "For the worst row. Difference: relative L2 error between the sides. Max abs: the largest difference in one value.",
            ),
        };
        let rows =
            select_indices(&checked)?.into_iter().map(|index| format_row(checked[index], &result.method)).collect();
        Some(Self { headings: ["checkpoint", "L2 difference", third_heading, fourth_heading, "status"], rows, legend })
    }
}

fn format_row(summary: &CheckpointSummary, method: &Method) -> [String; 5] {
    let diff = summary.worst_diff.as_ref();
    let difference = match summary.metrics {
        Some(metrics) if !metrics.is_finite() => Some("non-finite".into()),
        _ => diff.map(|row| format_error(row.metrics.relative_l2)),
    };
    let cosine = diff.map(|row| format!("{:.6}", row.metrics.cosine));
    let [third, fourth] = match method {
        Method::Replay { .. } => [
            summary.worst_local_error.map(|row| format_error(row.get_relative_error())),
            summary.worst_local_error.map(|row| format_error(row.get_relative_tolerance())),
        ],
        Method::DiffOnly { rule: DiffRule::Thresholds(_), .. } => {
            [summary.get_diff_threshold().map(format_error), cosine]
        }
        Method::DiffOnly { rule: DiffRule::Fixed(_), .. } => {
            [diff.map(|row| format_error(row.metrics.max_abs)), cosine]
        }
    };
    let status = match summary.status {
        CheckpointStatus::Diverged => "DIVERGED",
        CheckpointStatus::Propagated => "propagated",
        CheckpointStatus::Ok => "ok",
        CheckpointStatus::Unchecked => "unchecked",
    };
    let [difference, third, fourth] = [difference, third, fourth].map(|cell| cell.unwrap_or("-".into()));
    [summary.subject.to_string(), difference, third, fourth, status.into()]
}

/// Selects the checkpoints around the first divergence, and the last. With no divergence, it selects evenly spaced layer
/// outputs, and the checkpoint that is nearest to its bound.
fn select_indices(checked: &[&CheckpointSummary]) -> Option<BTreeSet<usize>> {
    let last = checked.len().checked_sub(1)?;
    if let Some(first_diverged) = checked.iter().position(|summary| summary.status == CheckpointStatus::Diverged) {
        return Some(
            (first_diverged.saturating_sub(MAX_ROW_COUNT / 2)..=last).take(MAX_ROW_COUNT - 1).chain([last]).collect(),
        );
    }
    let compute_bound_ratio = |summary: &CheckpointSummary| match summary.worst_local_error {
        Some(row) => Some(row.error / row.tolerance),
        None => Some(summary.worst_diff.as_ref()?.metrics.relative_l2 / summary.get_diff_threshold()?),
    };
    let ratios = checked.iter().map(|summary| compute_bound_ratio(summary).unwrap_or(0.0));
    let nearest = ratios.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index);
    let is_layer_boundary =
        |&index: &usize| matches!(checked[index].subject, SummarySubject::Checkpoint(name) if name.is_layer_boundary());
    let boundaries: Vec<_> =
        (0..=last).filter(|index| checked.len() <= MAX_ROW_COUNT || is_layer_boundary(index)).collect();
    let spaced = (0..MAX_ROW_COUNT - 1).map(|step| step * boundaries.len().saturating_sub(1) / (MAX_ROW_COUNT - 2));
    Some(spaced.filter_map(|index| boundaries.get(index).copied()).chain(nearest).collect())
}
