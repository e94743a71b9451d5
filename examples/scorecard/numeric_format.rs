//! The numeric formats that the test engine emulates.

use half::{bf16, f16};

/// The `Display` names are part of case labels, which are seeds: see `Runner::create_rng`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum NumericFormat {
    F32,
    Tf32,
    F16,
    /// F16, with f16 accumulators in matmuls and in the weighted sum of values.
    #[strum(to_string = "F16Sums")]
    F16Accumulator,
    Bf16,
    /// Int8 activations in matmuls with quantized weights, and an f16 KV cache.
    Int8,
    /// Int8, with all tensors stored in f16.
    Int8F16,
}

impl NumericFormat {
    pub fn get_storage_dtype(self) -> &'static str {
        match self {
            Self::F16 | Self::F16Accumulator | Self::Int8F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F32 | Self::Tf32 | Self::Int8 => "f32",
        }
    }

    pub fn has_int8_activations(self) -> bool {
        matches!(self, Self::Int8 | Self::Int8F16)
    }

    pub fn round_to_storage(self, x: f32) -> f32 {
        match self.get_storage_dtype() {
            "f16" => round_to_f16(x),
            "bf16" => bf16::from_f32(x).to_f32(),
            _ => x,
        }
    }

    pub fn round_operand(self, x: f32) -> f32 {
        if self == Self::Tf32 { f32::from_bits((x.to_bits() + 0x1000) & !0x1fff) } else { self.round_to_storage(x) }
    }
}

pub fn round_to_f16(x: f32) -> f32 {
    f16::from_f32(x).to_f32()
}
