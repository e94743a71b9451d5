//! Decides which rows of a checkpoint fail, given each row's error and its tolerance or diff threshold.

/// A trained model amplifies rounding for isolated tokens, but not for this many consecutive ones.
const MIN_RUN_LENGTH: usize = 3;

/// Returns whether each of `rows` fails. In a run of [`MIN_RUN_LENGTH`] rows that exceed their bounds, every row fails. In
/// a shorter run, a row fails only if it exceeds `outlier_factor` times its bound.
///
/// `exceeds(row, factor)` tests a row against `factor` times its bound. Many faults leave position 0 correct, so a run
/// need not be longer than the count of later rows.
pub fn flag_failing_rows<Row>(
    rows: &[Row],
    outlier_factor: f64,
    get_position: impl Fn(&Row) -> usize,
    exceeds: impl Fn(&Row, f64) -> bool,
) -> Vec<bool> {
    let min_run_length = MIN_RUN_LENGTH.min(rows.iter().filter(|row| get_position(row) > 0).count());
    let mut flags = Vec::with_capacity(rows.len());
    for run in rows.chunk_by(|a, b| exceeds(a, 1.0) == exceeds(b, 1.0)) {
        let factor = if run.len() >= min_run_length { 1.0 } else { outlier_factor };
        flags.extend(run.iter().map(|row| exceeds(row, factor)));
    }
    flags
}
