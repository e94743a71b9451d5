//! The count sketch of a row: each value is added, with a pseudorandom sign, to one of a few buckets.
//!
//! The sketch is linear, so the L2 distance between two sketches approximates that between their rows. The error of a
//! single value goes entirely into one bucket, where it competes only with the rounding noise of that bucket.

/// Returns the bucket count for a row of `width` values. It grows with `width` to limit the noise per bucket.
pub fn get_sketch_size(width: usize) -> usize {
    (width / 128).clamp(128, 1024).min(width)
}

/// Returns the sketch of `row`. The hash function is part of the trace format: changing it invalidates stored sketches.
pub fn compute_sketch(row: &[f32], bucket_count: usize) -> Vec<f32> {
    let mut sums = vec![0f64; bucket_count];
    for (column, &value) in (1u64..).zip(row) {
        let hash = compute_splitmix64(column);
        sums[(hash >> 32) as usize % bucket_count] += f64::from(if hash & 1 == 0 { value } else { -value });
    }
    sums.into_iter().map(|sum| sum as f32).collect()
}

/// Returns output number `counter` (1-based) of SplitMix64 with seed 0.
fn compute_splitmix64(counter: u64) -> u64 {
    let mixed = counter.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}
