//! The floating-point types of recorded tensors.

use std::borrow::Cow;

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use strum::Display;

const _: () = assert!(cfg!(target_endian = "little"), "side files and GGUF files are mapped as little-endian");

/// The element type of a tensor in the engine. Sorts from the highest precision to the lowest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[cfg_attr(feature = "harness", derive(schemars::JsonSchema))]
pub enum Dtype {
    #[default]
    #[serde(alias = "F32", alias = "fp32", alias = "float32")]
    F32,
    #[serde(alias = "F16", alias = "fp16", alias = "float16")]
    F16,
    #[serde(alias = "BF16", alias = "bfloat16")]
    Bf16,
}

impl Dtype {
    /// Returns the size of one value in bytes.
    pub fn get_byte_size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// Returns the number of significand bits, including the implicit bit.
    pub fn get_significand_bits(self) -> u32 {
        match self {
            Self::F32 => f32::MANTISSA_DIGITS,
            Self::F16 => f16::MANTISSA_DIGITS,
            Self::Bf16 => bf16::MANTISSA_DIGITS,
        }
    }

    /// Returns the largest relative error of rounding one value to this type.
    pub fn get_unit_roundoff(self) -> f64 {
        0.5f64.powi(self.get_significand_bits() as i32)
    }

    pub(super) fn decode(self, bytes: &[u8]) -> Cow<'_, [f32]> {
        match self {
            Self::F32 => cast_or_copy(bytes),
            Self::F16 => cast_or_copy::<f16>(bytes).to_f32_vec().into(),
            Self::Bf16 => cast_or_copy::<bf16>(bytes).to_f32_vec().into(),
        }
    }
}

/// Reinterprets `bytes` as values of `T`, copying only if they are misaligned.
fn cast_or_copy<T: Pod>(bytes: &[u8]) -> Cow<'_, [T]> {
    bytemuck::try_cast_slice(bytes).map_or_else(|_| bytemuck::pod_collect_to_vec(bytes).into(), Cow::Borrowed)
}

/// A floating-point type that can be recorded: `f32`, `f16` or `bf16`.
pub trait Element: Pod + Into<f32> {
    const DTYPE: Dtype;
}

impl Element for f32 {
    const DTYPE: Dtype = Dtype::F32;
}

impl Element for f16 {
    const DTYPE: Dtype = Dtype::F16;
}

impl Element for bf16 {
    const DTYPE: Dtype = Dtype::Bf16;
}
