//! The output of `show`: the header, statistics and values of one trace.

use std::io::Write;

use anyhow::{Result, ensure};
use itertools::Itertools;
use rayon::prelude::*;

use super::text::{escape_invisible, format_count, format_value};
use crate::numerics::simd;
use crate::trace::{Checkpoint, Position, Trace};

/// Writes the header, and one line of statistics for each checkpoint.
pub fn write_trace_summary(trace: &Trace, out: &mut dyn Write) -> Result<()> {
    let header = trace.get_header().cloned().unwrap_or_default();
    let token_count = trace.get_tokens().len();
    let skipped_line_count = trace.count_skipped_lines();
    let unknown_names = trace.iter_unknown_names().join(", ");
    let fields = [
        ("engine", header.engine),
        ("build", header.build),
        ("device", header.device),
        ("model", header.model),
        ("tokens", Some(if token_count == 0 { "not given".into() } else { token_count.to_string() })),
        ("skipped", (skipped_line_count > 0).then(|| format_count(skipped_line_count, "line"))),
        ("unknown", (!unknown_names.is_empty()).then_some(unknown_names)),
    ];
    for (label, value) in fields {
        if let Some(value) = value {
            writeln!(out, "{label:<8}{}", escape_invisible(&value))?;
        }
    }
    writeln!(out)?;
    write_statistics_table(trace, &Vec::from_iter(trace.iter_checkpoints()), out)
}

/// Writes the statistics of `checkpoint`, and the first `value_count` values of each row, or of the rows at `selected_pos`.
pub fn write_checkpoint_rows(
    trace: &Trace,
    checkpoint: Checkpoint,
    selected_pos: Option<usize>,
    value_count: usize,
    out: &mut dyn Write,
) -> Result<()> {
    let mut reader = trace.rows(checkpoint);
    let positions: Vec<Position> =
        reader.iter_positions().filter(|position| selected_pos.is_none_or(|pos| pos == position.pos)).collect();
    let position_suffix = selected_pos.map(|pos| format!(" at position {pos}")).unwrap_or_default();
    ensure!(!positions.is_empty(), "{} has no {checkpoint}{position_suffix}", trace.get_path().display());
    write_statistics_table(trace, &[checkpoint], out)?;
    writeln!(out)?;
    for position in positions {
        let row = reader.get(position)?;
        write!(out, "{:<14}", position.to_string())?;
        for &value in row.iter().take(value_count) {
            write!(out, " {:>11}", format_value(value.into()))?;
        }
        writeln!(out, "{}", if row.len() > value_count { " ..." } else { "" })?;
    }
    Ok(())
}

fn write_statistics_table(trace: &Trace, checkpoints: &[Checkpoint], out: &mut dyn Write) -> Result<()> {
    let headings = ["checkpoint", "shape", "dtype", "min", "max", "mean", "std", "nan", "inf"].map(String::from);
    let rows = checkpoints.par_iter().map(|&checkpoint| compute_table_row(trace, checkpoint));
    let rows = rows.collect::<Result<Vec<_>>>()?;
    for [name, shape, dtype, min, max, mean, std, nan, inf] in [headings].into_iter().chain(rows) {
        writeln!(out, "{name:<19} {shape:<22} {dtype:<5} {min:>11} {max:>11} {mean:>11} {std:>11} {nan:>5} {inf:>5}")?;
    }
    Ok(())
}

fn compute_table_row(trace: &Trace, checkpoint: Checkpoint) -> Result<[String; 9]> {
    let mut reader = trace.rows(checkpoint);
    let mut statistics = Statistics::default();
    let mut row_count = 0;
    for position in reader.iter_positions() {
        statistics.add_values(reader.get(position)?);
        row_count += 1;
    }
    let last_record = trace.get_records(checkpoint).last().expect("a listed checkpoint has a record");
    let width = last_record.width.map_or("?".into(), |width| width.to_string());
    let mut shape = format!("[{row_count}, {width}]");
    if !last_record.is_complete() {
        shape += &format!(" {} {}", if last_record.is_sketch { "sketch" } else { "first" }, last_record.value_count);
    }
    let format_statistic = |value| if statistics.finite_count > 0 { format_value(value) } else { "-".into() };
    Ok([
        checkpoint.to_string(),
        shape,
        last_record.dtype.to_string(),
        format_statistic(statistics.min),
        format_statistic(statistics.max),
        format_statistic(statistics.compute_mean()),
        format_statistic(statistics.compute_standard_deviation()),
        statistics.nan_count.to_string(),
        statistics.infinite_count.to_string(),
    ])
}

/// The range and moments of the finite values, and counts of the others.
#[derive(Default)]
struct Statistics {
    finite_count: usize,
    nan_count: usize,
    infinite_count: usize,
    min: f64,
    max: f64,
    /// The first finite value. It is subtracted from each value, to avoid cancellation in the variance if the mean is large.
    shift: f64,
    shifted_sum: f64,
    shifted_square_sum: f64,
}

impl Statistics {
    fn add_values(&mut self, values: &[f32]) {
        if self.finite_count == 0
            && let Some(&first_finite) = values.iter().find(|value| value.is_finite())
        {
            self.shift = first_finite.into();
            self.min = self.shift;
            self.max = self.shift;
        }
        let shift = self.shift;
        let (sums, [max, negated_min]) = simd::reduce_pairs(values, values, |value, _| {
            // Substituting `shift` for a non-finite value changes neither the sums nor the range.
            let finite_value = if value.is_finite() { value.into() } else { shift };
            let shifted = finite_value - shift;
            ([shifted, shifted.powi(2), value.is_finite().into(), value.is_nan().into()], [finite_value, -finite_value])
        });
        let [shifted_sum, shifted_square_sum, finite_count, nan_count] = sums;
        self.min = self.min.min(-negated_min);
        self.max = self.max.max(max);
        self.shifted_sum += shifted_sum;
        self.shifted_square_sum += shifted_square_sum;
        self.finite_count += finite_count as usize;
        self.nan_count += nan_count as usize;
        self.infinite_count += values.len() - (finite_count + nan_count) as usize;
    }

    fn compute_mean(&self) -> f64 {
        self.shift + self.shifted_sum / self.finite_count as f64
    }

    fn compute_standard_deviation(&self) -> f64 {
        let shifted_mean = self.shifted_sum / self.finite_count as f64;
        let variance = self.shifted_square_sum / self.finite_count as f64 - shifted_mean * shifted_mean;
        variance.max(0.0).sqrt()
    }
}
