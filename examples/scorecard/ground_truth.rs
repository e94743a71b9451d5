//! Determines the expected result of a faulty case by comparing it with the same run without the fault.

use crate::traces::{Checkpoints, Density, Window};

/// A fault is significant if its effect is at least this multiple of the rounding noise.
const MIN_EFFECT_TO_NOISE_RATIO: f64 = 3.0;
/// The rounding noise of f32 itself, which a comparison of two f32 runs does not measure.
const MIN_ROUNDING_NOISE: f64 = 1e-6;

/// The expected diagnosis of a faulty case.
pub struct ExpectedFault {
    pub checkpoint: String,
    pub cause: &'static str,
    /// The result of [`exceeds_rounding_noise`] at `checkpoint`.
    pub is_significant: bool,
}

/// Returns the first checkpoint of `density` at which `faulty` differs from `healthy`, and its maximum row error.
pub fn find_first_effect(
    faulty: &Checkpoints,
    healthy: &Checkpoints,
    density: Density,
    calls: &[Vec<u32>],
) -> Option<(String, f64)> {
    let window = density.get_window(calls);
    density
        .select_checkpoints(healthy)
        .map(|(name, _)| (name.clone(), compute_max_row_error(faulty, healthy, name, window)))
        .find(|(_, effect)| *effect > 0.0)
}

/// Returns whether `effect` is significant relative to the error of `rounded` against `unrounded` at checkpoint `name`.
pub fn exceeds_rounding_noise(
    effect: f64,
    name: &str,
    rounded: &Checkpoints,
    unrounded: &Checkpoints,
    window: Window,
) -> bool {
    let noise = compute_max_row_error(rounded, unrounded, name, window).max(MIN_ROUNDING_NOISE);
    effect >= MIN_EFFECT_TO_NOISE_RATIO * noise
}

/// Sums over the elements x of a candidate and y of a reference.
#[derive(Clone, Copy, Default)]
pub struct SquareSums {
    /// Σ(x - y)²
    pub difference: f64,
    /// Σx²
    pub candidate: f64,
    /// Σy²
    pub reference: f64,
}

impl SquareSums {
    pub fn from_rows(candidate: &[&[f32]], reference: &[&[f32]]) -> Self {
        let mut sums = Self::default();
        for (&x, &y) in candidate.iter().zip(reference).flat_map(|(x_row, y_row)| x_row.iter().zip(*y_row)) {
            let (x, y) = (f64::from(x), f64::from(y));
            sums.difference += (x - y) * (x - y);
            sums.candidate += x * x;
            sums.reference += y * y;
        }
        sums
    }
}

/// Returns the maximum relative L2 error over the rows of checkpoint `name`. A NaN error counts as infinite.
fn compute_max_row_error(candidate: &Checkpoints, reference: &Checkpoints, name: &str, window: Window) -> f64 {
    let compute_row_error = |(candidate_row, reference_row)| {
        let sums = SquareSums::from_rows(&[candidate_row], &[reference_row]);
        let error = if sums.difference == 0.0 { 0.0 } else { (sums.difference / sums.reference).sqrt() };
        if error.is_nan() { f64::INFINITY } else { error }
    };
    let row_pairs = window.select_rows(candidate, name).into_iter().zip(window.select_rows(reference, name));
    row_pairs.map(compute_row_error).fold(0.0, f64::max)
}
