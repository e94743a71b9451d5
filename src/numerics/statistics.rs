//! Summary statistics of rows and samples.

/// Returns the root mean square (RMS) of `values`.
pub fn compute_rms(values: &[f64]) -> f64 {
    (values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64).sqrt()
}

/// Returns the RMS of `a - b`, over the length of the shorter slice.
pub fn compute_rms_difference(a: &[f64], b: &[f64]) -> f64 {
    (a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum::<f64>() / a.len().min(b.len()) as f64).sqrt()
}

/// Returns the largest absolute value, ignoring NaN.
pub fn compute_max_abs<T: num_traits::Float>(values: &[T]) -> T {
    values.iter().fold(T::zero(), |max_abs, value| max_abs.max(value.abs()))
}

/// Returns the `fraction` quantile of the `values` that are not NaN, or NaN if there are none.
pub fn compute_quantile(values: impl Iterator<Item = f64>, fraction: f64) -> f64 {
    let mut values: Vec<_> = values.filter(|value| !value.is_nan()).collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len() as f64 * fraction) as usize).copied().unwrap_or(f64::NAN)
}

pub fn compute_median(values: impl Iterator<Item = f64>) -> f64 {
    compute_quantile(values, 0.5)
}

/// Returns the mean of `values` and their sample variance.
pub fn compute_mean_and_variance(values: &[f64]) -> (f64, f64) {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    (mean, values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0))
}

/// Returns whether `count` is more than half of `total`.
pub fn is_majority(count: usize, total: usize) -> bool {
    2 * count > total
}
