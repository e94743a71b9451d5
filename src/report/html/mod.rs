//! The report as one self-contained page. Its script draws the page from data, and inserts text only as text nodes.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::messages::{format_headline, list_context_lines, list_verdict_lines, name_format};
use super::text::format_value;
use super::{Report, escape_invisible};
use crate::comparison::{CheckpointDetail, CheckpointSummary, DiffDetails, Method, RowSummary, SummarySubject};

pub fn write_html(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let result = &report.result;
    let no_details = DiffDetails::default();
    let details = result.diff_details.as_ref().unwrap_or(&no_details);
    let escape_lines = |lines: Vec<String>| Vec::from_iter(lines.iter().map(|line| escape_invisible(line)));
    let position_bins = details.positions.chunks(details.get_bin_size()).map(|bin| [bin[0], bin[bin.len() - 1]]);
    let first_divergence = report
        .get_first_divergence()
        .map(|first| json!({"checkpoint": SummarySubject::from(first).to_string(), "position": first.position}));
    let data = json!({
        "verdict": result.get_verdict(),
        "headline": escape_invisible(&format_headline(report)),
        "diagnostics": escape_lines(list_verdict_lines(report)),
        "context": escape_lines(list_context_lines(report)),
        "command": report.command,
        "isReplayed": matches!(result.method, Method::Replay { .. }),
        "firstDivergence": first_divergence,
        "positionBins": Vec::from_iter(position_bins),
        "topTokens": details.top_tokens,
        "checkpoints": Vec::from_iter(result.checkpoints.iter().map(|summary| serialize_checkpoint(summary, details))),
    });
    // Without `<`, nothing in the data can close its element.
    let data = data.to_string().replace('<', "\\u003c");
    write!(
        out,
        include_str!("page.html"),
        style = include_str!("page.css"),
        script = include_str!("page.js"),
        data = data
    )
}

fn serialize_checkpoint(summary: &CheckpointSummary, details: &DiffDetails) -> Value {
    let detail: Option<&CheckpointDetail> = match summary.subject {
        SummarySubject::Checkpoint(checkpoint) => details.checkpoints.get(&checkpoint),
        _ => None,
    };
    let worst_elements = detail.iter().flat_map(|detail| &detail.worst_elements).map(|element| {
        json!([element.position, element.column, element.values.map(|value| format_value(value.into()))])
    });
    let encode_magnitudes =
        |values: &[f32]| String::from_iter(values.iter().map(|&value| encode_magnitude(value.into())));
    let get_bound_ratio = |row: &RowSummary| match &row.local_error {
        Some(local_error) => Some(local_error.error / local_error.tolerance),
        None => Some(row.diff.metrics.relative_l2 / row.diff.threshold?),
    };
    let get_difference = |row: &RowSummary| {
        Some(if row.diff.metrics.is_finite() { row.diff.metrics.relative_l2 } else { f64::INFINITY })
    };
    let local_error = summary.worst_local_error;
    json!({
        "name": escape_invisible(&summary.subject.to_string()),
        "status": summary.status,
        "difference": summary.worst_diff.as_ref().map(|row| row.metrics.relative_l2),
        "localError": local_error.map(|row| row.get_relative_error()),
        "tolerance": local_error.map(|row| row.get_relative_tolerance()).or(summary.get_diff_threshold()),
        "format": local_error.map(|row| name_format(row.format)),
        "toleranceRatios": encode_position_bins(summary, details, get_bound_ratio),
        "differences": encode_position_bins(summary, details, get_difference),
        "width": detail.map(|detail| detail.width),
        "headDifferences": detail.map(|detail| encode_magnitudes(&detail.head_differences)),
        "columnDifferences": detail.map(|detail| encode_magnitudes(&detail.column_differences)),
        "worstElements": Vec::from_iter(worst_elements),
    })
}

/// Returns one character per bin of positions: the encoded maximum of `get_value`, or a space if the bin has no value.
fn encode_position_bins(
    summary: &CheckpointSummary,
    details: &DiffDetails,
    get_value: impl Fn(&RowSummary) -> Option<f64>,
) -> String {
    let bin_size = details.get_bin_size();
    let mut bins = vec![' '; details.positions.len().div_ceil(bin_size)];
    for row in &summary.rows {
        if let Ok(index) = details.positions.binary_search(&row.diff.position)
            && let Some(value) = get_value(row).filter(|value| !value.is_nan())
        {
            bins[index / bin_size] = bins[index / bin_size].max(encode_magnitude(value));
        }
    }
    String::from_iter(bins).trim_end().into()
}

/// Encodes a magnitude in thirds of a decade, from `]` for 1e-8 or less to `~` for 1e3 or more. The script decodes it.
fn encode_magnitude(value: f64) -> char {
    char::from(b']' + (3.0 * (value.log10() + 8.0)).round().clamp(0.0, 33.0) as u8)
}
