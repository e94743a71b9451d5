//! ggml's weight types and quantization mixes. All conversions call ggml's own functions.

use std::ffi::CStr;
use std::path::Path;
use std::str::FromStr;
use std::{fmt, ptr};

use anyhow::{Result, ensure};
use itertools::Itertools;
use llama_cpp_sys_2 as sys;
use strum::{Display, EnumString, VariantNames};

use super::ffi::{capture_first_error, path_to_c_string};

/// The ggml type in which a tensor is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WeightType(pub(super) sys::ggml_type);

impl WeightType {
    pub const F32: Self = Self(sys::GGML_TYPE_F32);
    pub const F16: Self = Self(sys::GGML_TYPE_F16);
    pub const BF16: Self = Self(sys::GGML_TYPE_BF16);

    /// Iterates over the types that ggml can dequantize.
    pub fn iter_all() -> impl Iterator<Item = Self> {
        (0..sys::GGML_TYPE_COUNT).map(Self).filter(|weight_type| weight_type.can_dequantize())
    }

    fn get_traits(self) -> &'static sys::ggml_type_traits {
        // SAFETY: the id is below GGML_TYPE_COUNT, so this points into a static table.
        unsafe { &*sys::ggml_get_type_traits(self.0) }
    }

    pub fn can_dequantize(self) -> bool {
        self == Self::F32 || self.get_traits().to_float.is_some()
    }

    pub fn is_quantized(self) -> bool {
        self.get_traits().is_quantized
    }

    /// Returns the number of values per block. A row's width must be a multiple of it.
    pub fn get_block_size(self) -> usize {
        self.get_traits().blck_size as usize
    }

    /// Returns a function of `(value, block_max)` that estimates the spacing of representable values near `value`, in a
    /// block whose largest magnitude is `block_max`. It is cheap enough to call for every weight.
    pub fn create_step_function(self) -> impl Fn(f32, f32) -> f32 {
        let (is_relative_to_block, factor) = match self {
            Self::F32 => (false, 0.0),
            Self::F16 => (false, half::f16::EPSILON.to_f32()),
            Self::BF16 => (false, half::bf16::EPSILON.to_f32()),
            _ => {
                // A block's scales use up to one bit per value, and its levels span `-block_max..=block_max`.
                let bits_per_value = (8 * self.get_traits().type_size).div_ceil(self.get_block_size()) as f32;
                (true, 2.0 / (bits_per_value - 1.0).exp2())
            }
        };
        move |value, block_max| factor * if is_relative_to_block { block_max } else { value.abs() }
    }

    /// Returns the size in bytes of `value_count` values.
    pub fn count_bytes(self, value_count: usize) -> usize {
        value_count / self.get_block_size() * self.get_traits().type_size
    }

    pub fn dequantize_values(self, bytes: &[u8], values: &mut [f32]) {
        assert!(values.len().is_multiple_of(self.get_block_size()) && bytes.len() == self.count_bytes(values.len()));
        let input = bytes.as_ptr();
        let output = values.as_mut_ptr();
        let value_count = values.len() as i64;
        // SAFETY: both slices contain `value_count` values, as asserted above.
        unsafe {
            match (self, self.get_traits().to_float) {
                (Self::F16, _) => sys::ggml_cpu_fp16_to_fp32(input.cast(), output, value_count),
                (Self::BF16, _) => sys::ggml_cpu_bf16_to_fp32(input.cast(), output, value_count),
                (_, Some(to_float)) => to_float(input.cast(), output, value_count),
                (_, None) => bytemuck::cast_slice_mut(values).copy_from_slice(bytes),
            }
        }
    }

    /// Quantizes rows of `width` values. A type that requires an importance matrix gets a uniform one.
    pub fn quantize_rows(self, values: &[f32], width: usize) -> Vec<u8> {
        assert!(width.is_multiple_of(self.get_block_size()) && values.len().is_multiple_of(width));
        let mut bytes = vec![0u8; self.count_bytes(values.len())];
        let uniform_imatrix = vec![1.0; width];
        let row_count = (values.len() / width) as i64;
        // SAFETY: `bytes` has the size of `row_count` rows, and `uniform_imatrix` has one value per column.
        unsafe {
            let imatrix =
                if sys::ggml_quantize_requires_imatrix(self.0) { uniform_imatrix.as_ptr() } else { ptr::null() };
            sys::ggml_quantize_chunk(
                self.0,
                values.as_ptr(),
                bytes.as_mut_ptr().cast(),
                0,
                row_count,
                width as i64,
                imatrix,
            );
        }
        bytes
    }
}

impl fmt::Display for WeightType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // SAFETY: every `type_name` in ggml's table is a string literal.
        f.pad(&unsafe { CStr::from_ptr(self.get_traits().type_name) }.to_string_lossy().to_uppercase())
    }
}

impl FromStr for WeightType {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::iter_all().find(|weight_type| weight_type.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let type_names = Self::iter_all().join(", ");
            let mix_names = QuantizationMix::VARIANTS.join(", ");
            format!("{name:?} is not a weight type; expected one of {type_names}, {mix_names}")
        })
    }
}

/// A llama.cpp quantization preset, such as Q4_K_M, which selects a type for each tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(ascii_case_insensitive)]
#[allow(non_camel_case_types, reason = "these are llama.cpp's names")]
#[repr(u32)]
pub enum QuantizationMix {
    Q3_K_S = sys::LLAMA_FTYPE_MOSTLY_Q3_K_S,
    Q3_K_M = sys::LLAMA_FTYPE_MOSTLY_Q3_K_M,
    Q3_K_L = sys::LLAMA_FTYPE_MOSTLY_Q3_K_L,
    Q4_K_S = sys::LLAMA_FTYPE_MOSTLY_Q4_K_S,
    Q4_K_M = sys::LLAMA_FTYPE_MOSTLY_Q4_K_M,
    Q5_K_S = sys::LLAMA_FTYPE_MOSTLY_Q5_K_S,
    Q5_K_M = sys::LLAMA_FTYPE_MOSTLY_Q5_K_M,
}

impl QuantizationMix {
    /// Writes a quantized copy of the model at `input_path` to `output_path`.
    pub(super) fn quantize_model(self, input_path: &Path, output_path: &Path) -> Result<()> {
        let input_path = path_to_c_string(input_path)?;
        let output_path = path_to_c_string(output_path)?;
        // SAFETY: the paths and the parameters outlive the call.
        let (status, logged_error) = capture_first_error(|| unsafe {
            let mut parameters = sys::llama_model_quantize_default_params();
            parameters.ftype = self as sys::llama_ftype;
            sys::llama_model_quantize(input_path.as_ptr(), output_path.as_ptr(), &parameters)
        });
        ensure!(status == 0, "llama.cpp cannot quantize to {self}: {logged_error}");
        Ok(())
    }
}
