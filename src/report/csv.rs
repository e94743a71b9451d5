//! The report as CSV.

use std::io::{self, Write};

use serde::Serialize;

use super::{Report, escape_invisible};
use crate::comparison::{CheckpointSummary, DiffMetrics, LogitAgreement};
use crate::replay::RowError;

const MEASURE_HEADINGS: [&str; 14] = [
    "values",
    "max_abs",
    "mean_abs",
    "relative_l2",
    "cosine",
    "non_finite_candidate",
    "non_finite_reference",
    "limit",
    "kl",
    "top1",
    "top5",
    "near_ties",
    "own_error",
    "budget",
];

/// Writes one row per checkpoint.
pub fn write_csv(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let rows = report.result.checkpoints.iter().map(|summary| {
        let measures = list_measures(
            summary.metrics,
            summary.get_diff_threshold(),
            summary.agreement.as_ref(),
            summary.worst_local_error,
        );
        (format_name(summary), summary.status, summary.position_count, measures)
    });
    write_rows(out, &["checkpoint", "status", "positions"], rows)
}

/// Writes one row per checkpoint and position, and one for each checkpoint that has no diff.
pub fn write_csv_by_position(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let rows = report.result.checkpoints.iter().flat_map(|summary| {
        let position_rows = summary.rows.iter().map(move |row| {
            let diff = &row.diff;
            let threshold = summary.get_diff_threshold().and(diff.threshold);
            let measures = list_measures(
                Some(diff.metrics),
                threshold,
                diff.agreement.as_deref(),
                row.local_error.as_deref().copied(),
            );
            (format_name(summary), Some(diff.position.seq), Some(diff.position.pos), row.status, measures)
        });
        let create_summary_row = || {
            (
                format_name(summary),
                None,
                None,
                summary.status,
                list_measures(None, None, None, summary.worst_local_error),
            )
        };
        position_rows.chain(summary.rows.is_empty().then(create_summary_row))
    });
    write_rows(out, &["checkpoint", "seq", "position", "status"], rows)
}

fn write_rows(
    out: &mut dyn Write,
    key_headings: &[&str],
    rows: impl Iterator<Item = impl Serialize>,
) -> io::Result<()> {
    let mut writer = csv::WriterBuilder::new().has_headers(false).from_writer(Vec::new());
    writer.write_record(key_headings.iter().chain(&MEASURE_HEADINGS))?;
    for row in rows {
        writer.serialize(row)?;
    }
    out.write_all(&writer.into_inner().map_err(|error| error.into_error())?)
}

/// A name comes from a user's trace, so one that a spreadsheet could evaluate as a formula gets a leading apostrophe.
fn format_name(summary: &CheckpointSummary) -> String {
    let name = summary.subject.to_string();
    let prefix = if name.starts_with(char::is_alphanumeric) { "" } else { "'" };
    format!("{prefix}{}", escape_invisible(&name))
}

/// Returns the cells under [`MEASURE_HEADINGS`].
fn list_measures(
    metrics: Option<DiffMetrics>,
    threshold: Option<f64>,
    agreement: Option<&LogitAgreement>,
    local_error: Option<RowError>,
) -> impl Serialize + use<> {
    (
        metrics.map(|m| m.value_count),
        [
            metrics.map(|m| m.max_abs),
            metrics.map(|m| m.mean_abs),
            metrics.map(|m| m.relative_l2),
            metrics.map(|m| m.cosine),
        ],
        [metrics.map(|m| m.non_finite_candidate), metrics.map(|m| m.non_finite_reference)],
        [threshold, agreement.map(|a| a.kl), agreement.map(|a| a.top1), agreement.map(|a| a.top5)],
        agreement.map(LogitAgreement::count_near_ties),
        [local_error.map(|row| row.get_relative_error()), local_error.map(|row| row.get_relative_tolerance())],
    )
}
