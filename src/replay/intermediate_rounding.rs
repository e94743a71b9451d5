//! The roundings that an emulation applies inside a kernel.

use faer::MatRef;
use half::f16;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::gguf::WeightType;
use crate::numerics::format::{BlockOffset, INT8_BLOCK_SIZE};
use crate::numerics::kernels::KernelRounding;
use crate::numerics::rounding::{compute_split_factor, round_by_splitting};
use crate::numerics::statistics::{compute_max_abs, compute_rms};
use crate::numerics::tolerance::emulation::FAST_F32_BIT_COUNT;
use crate::numerics::{Matrix, Real};
use crate::trace::Dtype;

/// The values that `dtype` represents, divided by `scale`.
#[derive(Clone, Copy)]
pub struct RoundingGrid {
    pub dtype: Dtype,
    pub scale: f64,
}

impl RoundingGrid {
    /// Returns a function that rounds a float of `mantissa_digits` bits to `dtype`, ignoring `scale`.
    fn create_rounder<T: Real>(self, mantissa_digits: u32) -> impl Fn(T) -> T {
        let split_factor =
            compute_split_factor(mantissa_digits - self.dtype.get_significand_bits().min(FAST_F32_BIT_COUNT));
        let min_normal = T::from_f64(if self.dtype == Dtype::F16 { f16::MIN_POSITIVE.into() } else { 0.0 });
        // Adding and subtracting this leaves a multiple of the smallest f16 subnormal.
        let shift = T::from_f64(0.75 * f64::from(mantissa_digits).exp2() * f64::from(f16::MIN_POSITIVE_SUBNORMAL));
        move |value| {
            if value.abs() < min_normal { (value + shift) - shift } else { round_by_splitting(value, split_factor) }
        }
    }

    pub fn round_values(self, values: &mut [f64]) {
        let round = self.create_rounder::<f64>(f64::MANTISSA_DIGITS);
        let inverse_scale = self.scale.recip();
        // A value that `dtype` represents is exact in the engine, so no sample changes it.
        values.iter_mut().for_each(|value| {
            *value = if round(*value) == *value { *value } else { round(*value * self.scale) * inverse_scale }
        });
    }
}

/// The weight type to which a side's original weights were quantized, and a seed.
#[derive(Clone, Copy)]
pub struct QuantizationNoise {
    pub weight_type: WeightType,
    pub seed: u64,
}

impl QuantizationNoise {
    /// Moves each weight to a random value that quantizes to it.
    fn perturb_weights(self, weights: &mut [f32]) {
        let mut rng = SmallRng::seed_from_u64(xxh3_64_with_seed(bytemuck::cast_slice(weights), self.seed));
        let compute_step = self.weight_type.create_step_function();
        for block in weights.chunks_mut(INT8_BLOCK_SIZE) {
            let max_abs = compute_max_abs(block);
            for weight in block {
                *weight += compute_step(*weight, max_abs) * (rng.random::<f32>() - 0.5);
            }
        }
    }
}

pub struct IntermediateRounding {
    pub storage_grid: RoundingGrid,
    pub weight_grid: Option<RoundingGrid>,
    pub quantization_noise: Option<QuantizationNoise>,
    /// Whether attention accumulates its values in f16.
    pub has_f16_attention_sums: bool,
    pub allows_f32_sums: bool,
    /// The last selected expert is swapped with the next if their score gap is below this fraction of the scores' RMS.
    pub expert_tie_margin: f64,
}

impl KernelRounding<f64> for IntermediateRounding {
    fn allows_f32_sums(&self) -> bool {
        self.allows_f32_sums
    }

    fn round_intermediates(&self, values: &mut [f64]) {
        self.storage_grid.round_values(values);
    }

    fn round_weights(&self, rows: &mut [f32]) {
        if let Some(noise) = self.quantization_noise {
            noise.perturb_weights(rows);
        }
        if let Some(round) = self.weight_grid.map(|grid| grid.create_rounder(f32::MANTISSA_DIGITS)) {
            rows.iter_mut().for_each(|weight| *weight = round(*weight));
        }
    }

    fn perturb_expert_ranking(&self, scores: &[f64], ranking: &mut [usize], used_count: usize) {
        let margin = self.expert_tie_margin * compute_rms(scores);
        if ranking.get(used_count).is_some_and(|&next| scores[ranking[used_count - 1]] - scores[next] < margin) {
            ranking.swap(used_count - 1, used_count);
        }
    }

    /// This sums term by term, because the error is biased: terms below the accumulator's last bit are lost entirely.
    fn accumulate_values(&self, attention_weights: &Matrix<f64>, values: MatRef<f64>) -> Option<Matrix<f64>> {
        if !self.has_f16_attention_sums {
            return None;
        }
        let split_factor = compute_split_factor::<f32>(f32::MANTISSA_DIGITS - Dtype::F16.get_significand_bits());
        let scale = self.storage_grid.scale;
        let width = values.ncols();
        let values: Vec<f32> =
            values.row_iter().flat_map(|row| row.iter()).map(|value| (value * scale) as f32).collect();
        let rows = attention_weights.iter_rows().flat_map(|weights| {
            // As in flash attention, the sums are relative to the running maximum, and are rescaled when it changes.
            let mut sums = vec![0f32; width];
            let mut max_weight = f64::MIN_POSITIVE;
            for (&weight, values) in
                weights.iter().zip(values.chunks_exact(width)).filter(|(weight, _)| **weight != 0.0)
            {
                if weight > max_weight {
                    let rescale = (std::mem::replace(&mut max_weight, weight) / weight) as f32;
                    sums.iter_mut().for_each(|sum| *sum = round_by_splitting(*sum * rescale, split_factor));
                }
                let relative_weight = (weight / max_weight) as f32;
                for (sum, value) in sums.iter_mut().zip(values) {
                    *sum = round_by_splitting(*sum + relative_weight * value, split_factor);
                }
            }
            sums.into_iter().map(move |sum| f64::from(sum) * max_weight / scale)
        });
        Some(Matrix { width, values: rows.collect() })
    }
}

/// Replaces each weight with the offset of its block.
impl KernelRounding<f64> for BlockOffset {
    fn allows_f32_sums(&self) -> bool {
        true
    }

    fn round_weights(&self, rows: &mut [f32]) {
        for block in rows.chunks_mut(INT8_BLOCK_SIZE) {
            let get_sort_key = |weight: &f32| if *self == Self::MaxAbs { -weight.abs() } else { *weight };
            let offset = block.iter().copied().min_by(|a, b| get_sort_key(a).total_cmp(&get_sort_key(b)));
            block.fill(offset.unwrap_or(0.0));
        }
    }
}
