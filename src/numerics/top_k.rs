//! Top-k selection.

/// Returns the indices of the `k` highest `values` in descending order. Ties go to the lower index.
pub fn select_top_k(values: &[f32], k: usize) -> Vec<usize> {
    const CHUNK_LENGTH: usize = 64;
    let compare_indices = |a: &usize, b: &usize| values[*b].total_cmp(&values[*a]).then(a.cmp(b));
    let mut selected = Vec::new();
    let mut cutoff = f32::NEG_INFINITY;
    // Few values exceed `cutoff`, so one vectorized test skips most chunks, and `selected` is rarely truncated.
    for (start, chunk) in (0..).step_by(CHUNK_LENGTH).zip(values.chunks(CHUNK_LENGTH)) {
        if selected.len() >= k && !chunk.iter().fold(false, |exceeds, &value| exceeds | (value > cutoff)) {
            continue;
        }
        for (index, &value) in (start..).zip(chunk) {
            if value > cutoff || selected.len() < k {
                selected.push(index);
                if selected.len() > k.saturating_mul(2) {
                    cutoff = values[*selected.select_nth_unstable_by(k - 1, compare_indices).1];
                    selected.truncate(k);
                }
            }
        }
    }
    selected.sort_unstable_by(compare_indices);
    selected.truncate(k);
    selected
}
