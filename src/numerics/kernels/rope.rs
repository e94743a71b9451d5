//! Rotary position embedding (RoPE), and its context-extension scalings.

use std::f64::consts::TAU;
use std::sync::Arc;

use serde::Serialize;

use super::KernelRounding;
use crate::numerics::{Matrix, Real};

/// Which two dimensions of a head RoPE rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pairing {
    /// 2i with 2i + 1.
    Adjacent,
    /// i with i + `n_rot` / 2.
    Halves,
}

#[derive(Clone, Debug)]
pub struct Rope {
    pub head_size: usize,
    /// The number of leading dimensions of each head that are rotated.
    pub n_rot: usize,
    pub pairing: Pairing,
    pub base: f32,
    /// The divisor of each pair's frequency.
    pub factors: Option<Arc<[f32]>>,
    /// LongRoPE: the original context length, and the factors for a longer context.
    pub long_factors: Option<(usize, Arc<[f32]>)>,
    /// LongRoPE: the factors for a short context, once the long ones have replaced them in `factors`.
    pub short_factors: Option<Arc<[f32]>>,
    /// The factor on the rotated values.
    pub magnitude: f64,
}

impl Rope {
    /// Returns each pair's angle per position, in radians.
    pub fn compute_frequencies(&self) -> Vec<f64> {
        let pair_count = self.n_rot / 2;
        (0..pair_count)
            .map(|pair| f64::from(self.base).powf(-(pair as f64) / pair_count as f64) / self.get_factor(pair))
            .collect()
    }

    fn get_factor(&self, pair: usize) -> f64 {
        self.factors.as_ref().and_then(|factors| factors.get(pair)).map_or(1.0, |&factor| factor.into())
    }

    /// Returns `(stride, gap)`, such that pair `i` is the dimensions `i * stride` and `i * stride + gap`.
    pub fn get_pair_layout(&self) -> (usize, usize) {
        match self.pairing {
            Pairing::Adjacent => (2, 1),
            Pairing::Halves => (1, self.n_rot / 2),
        }
    }

    /// Returns this RoPE with each frequency divided by `get_divisor(pair, frequency)`.
    pub fn divide_frequencies(&self, mut get_divisor: impl FnMut(usize, f64) -> f64) -> Self {
        let frequencies = self.compute_frequencies().into_iter().enumerate();
        let factors =
            frequencies.map(|(pair, frequency)| (self.get_factor(pair) * get_divisor(pair, frequency)) as f32);
        Self { factors: Some(factors.collect()), ..self.clone() }
    }

    /// YaRN divides by `factor` the frequencies of pairs that complete less than one rotation in `original_context`
    /// positions, keeps those that complete 32, and interpolates between the two.
    pub fn apply_yarn_scaling(&self, factor: f64, original_context: usize) -> Self {
        let n_rot = self.n_rot as f64;
        let find_pair = |rotation_count: f64| {
            n_rot * (original_context as f64 / (rotation_count * TAU)).ln() / (2.0 * f64::from(self.base).ln())
        };
        let ramp_start = find_pair(32.0).floor().max(0.0);
        let ramp_end = find_pair(1.0).ceil().min(n_rot - 1.0);
        let scaled = self.divide_frequencies(|pair, _| {
            let ramp = ((pair as f64 - ramp_start) / (ramp_end - ramp_start).max(1e-3)).clamp(0.0, 1.0);
            (ramp / factor + 1.0 - ramp).recip()
        });
        Self { magnitude: self.magnitude * (1.0 + 0.1 * factor.max(1.0).ln()), ..scaled }
    }

    /// Llama 3 divides by `factor` the frequencies of pairs that complete less than one rotation in 8,192 positions,
    /// keeps those that complete four, and interpolates between the two.
    pub fn apply_llama3_scaling(&self, factor: f64) -> Self {
        self.divide_frequencies(|_, frequency| {
            let unscaled_fraction = ((8192.0 * frequency / TAU - 1.0) / 3.0).clamp(0.0, 1.0);
            ((1.0 - unscaled_fraction) / factor + unscaled_fraction).recip()
        })
    }
}

/// Rotates each pair of each head by `compute_angle(position, pair, frequency)`.
///
/// Angles are f64 for any `T`, because their error in f32 grows with the position.
pub fn rotate_heads<T: Real>(
    rope: &Rope,
    input: &Matrix<T>,
    positions: &[usize],
    compute_angle: impl Fn(usize, usize, f64) -> f64,
    rounding: &dyn KernelRounding<T>,
) -> Matrix<T> {
    let frequencies = rope.compute_frequencies();
    let (stride, gap) = rope.get_pair_layout();
    let mut output = input.clone();
    let mut products = Vec::new();
    for (row, &position) in output.iter_rows_mut().zip(positions) {
        let angles = frequencies.iter().enumerate().map(|(pair, &frequency)| compute_angle(position, pair, frequency));
        let mut rotations: Vec<[T; 2]> =
            angles.map(f64::sin_cos).map(|(sin, cos)| [sin, cos].map(|x| T::from_f64(x * rope.magnitude))).collect();
        rounding.round_intermediates(rotations.as_flattened_mut());
        for head in row.chunks_exact_mut(rope.head_size) {
            products.clear();
            products.extend(rotations.iter().enumerate().map(|(pair, &[sin, cos])| {
                let (a, b) = (head[pair * stride], head[pair * stride + gap]);
                [a * cos, b * sin, a * sin, b * cos]
            }));
            rounding.round_intermediates(products.as_flattened_mut());
            for (pair, &[a_cos, b_sin, a_sin, b_cos]) in products.iter().enumerate() {
                head[pair * stride] = a_cos - b_sin;
                head[pair * stride + gap] = a_sin + b_cos;
            }
        }
    }
    output
}
