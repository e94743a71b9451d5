//! Numeric formats: the storage, operand and accumulator types with which a correct kernel rounds.

use crate::gguf::WeightType;
use crate::trace::Dtype;

/// Sorts from the finest to the coarsest, among the formats of one storage type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NumericFormat {
    /// The type of each op's output, and of the intermediate values inside an op.
    pub storage: Dtype,
    pub accumulator: Accumulator,
    pub operands: OperandFormat,
}

/// What the inputs of a matmul and the KV cache are rounded to. Sorts from the finest to the coarsest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum OperandFormat {
    /// No rounding beyond that of the storage type.
    Storage,
    /// Only the KV cache is rounded, to f16.
    F16Cache,
    /// f16, or TF32, which has the same significand.
    F16,
    Bf16,
    /// 8-bit activations against quantized weights. Against other weights, activations take the weights' type.
    Int8(Int8Scheme),
}

/// Which 8-bit activations share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Int8Scheme {
    /// Blocks of this many values.
    Blocks(usize),
    PerRow,
    /// Blocks of the weight type's size, as in ggml's CPU backend.
    WeightBlocks,
    /// Blocks of 32, with the weights' offsets applied to the unrounded sum: ggml's CUDA kernel for a few tokens.
    CudaMatvec,
    /// The same in ggml's CUDA kernel for many tokens, which does that for other weight types.
    CudaTiles,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Accumulator {
    F32,
    /// f16, rounded once per tensor-core tile in a matmul, and once per key in attention.
    F16PerTile,
    /// f16, rounded after every term.
    F16PerTerm,
}

/// The weight of a block that has the quantized value 0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BlockOffset {
    MaxAbs,
    Min,
}

/// The size of ggml's Q8_0 and Q8_1 blocks.
pub const INT8_BLOCK_SIZE: usize = 32;
/// The size of ggml's Q8_K blocks, which the K-quants use.
const INT8_SUPER_BLOCK_SIZE: usize = 256;

impl Int8Scheme {
    const COMMON: [Self; 4] = [Self::Blocks(INT8_BLOCK_SIZE), Self::WeightBlocks, Self::CudaTiles, Self::CudaMatvec];
    const RARE: [Self; 5] = [Self::PerRow, Self::Blocks(256), Self::Blocks(128), Self::Blocks(64), Self::Blocks(16)];

    pub fn get_block_size(self, weight_type: WeightType) -> usize {
        match self {
            Self::Blocks(size) => size,
            Self::PerRow => usize::MAX,
            Self::WeightBlocks if weight_type.get_block_size() == INT8_SUPER_BLOCK_SIZE => INT8_SUPER_BLOCK_SIZE,
            Self::WeightBlocks | Self::CudaMatvec | Self::CudaTiles => INT8_BLOCK_SIZE,
        }
    }

    /// Returns the offset that multiplies unrounded activations, according to ggml-cuda's vecdotq.cuh and mmq.cuh.
    pub fn get_block_offset(self, weight_type: WeightType) -> Option<BlockOffset> {
        match (self, weight_type.to_string().as_str()) {
            (Self::CudaMatvec | Self::CudaTiles, "Q4_0") | (Self::CudaMatvec, "Q5_0") => Some(BlockOffset::MaxAbs),
            (Self::CudaMatvec | Self::CudaTiles, "Q4_1" | "Q5_1") | (Self::CudaTiles, "Q2_K" | "Q4_K" | "Q5_K") => {
                Some(BlockOffset::Min)
            }
            _ => None,
        }
    }
}

impl OperandFormat {
    /// The coarsest operands that a matmul by `weight_type` may use. F32 weights allow TF32 and an f16 cache.
    pub fn from_weight_type(weight_type: WeightType) -> Self {
        match weight_type {
            WeightType::BF16 => Self::Bf16,
            _ if weight_type.is_quantized() => Self::Int8(Int8Scheme::WeightBlocks),
            _ => Self::F16,
        }
    }
}

impl NumericFormat {
    pub const F32: Self = Self::from_storage(Dtype::F32);

    /// The format that rounds only to `storage`.
    pub const fn from_storage(storage: Dtype) -> Self {
        Self::from_operands(storage, OperandFormat::Storage)
    }

    /// A format with an f32 accumulator.
    pub const fn from_operands(storage: Dtype, operands: OperandFormat) -> Self {
        Self { storage, operands, accumulator: Accumulator::F32 }
    }

    /// Lists the fine formats of an engine with this `storage`, finest first. Each kernel sums in its own order, so no
    /// emulation reproduces their values, and they are accepted on the RMS of their error.
    pub fn list_fine_formats(storage: Dtype) -> Vec<Self> {
        let plain = Self::from_storage(storage);
        let f16_operands = Self::from_operands(storage, OperandFormat::F16);
        let f16_tiles = Self { accumulator: Accumulator::F16PerTile, ..f16_operands };
        match storage {
            Dtype::F32 => vec![plain, f16_operands, f16_tiles, Self { storage: Dtype::F16, ..f16_tiles }],
            Dtype::F16 => vec![plain, f16_tiles, Self { accumulator: Accumulator::F16PerTerm, ..f16_tiles }],
            Dtype::Bf16 => vec![plain, f16_tiles],
        }
    }

    /// Lists the coarse formats for matmuls by `weight_types`, with the rare ones last. Their error is as large as that
    /// of many faults. Schemes that round identically for these weight types are listed once.
    pub fn list_coarse_formats(storage: Dtype, weight_types: &[WeightType]) -> Vec<Self> {
        let quantized_types: Vec<_> =
            weight_types.iter().copied().filter(|weight_type| weight_type.is_quantized()).collect();
        let list_parameters = |scheme: Int8Scheme| -> Vec<_> {
            quantized_types
                .iter()
                .map(|&weight_type| (scheme.get_block_size(weight_type), scheme.get_block_offset(weight_type)))
                .collect()
        };
        let mut schemes: Vec<Int8Scheme> = Vec::new();
        if !quantized_types.is_empty() {
            for scheme in Int8Scheme::COMMON.into_iter().chain(Int8Scheme::RARE) {
                if schemes.iter().all(|&listed| list_parameters(listed) != list_parameters(scheme)) {
                    schemes.push(scheme);
                }
            }
        }
        let mut formats: Vec<_> =
            schemes.into_iter().map(|scheme| Self::from_operands(storage, OperandFormat::Int8(scheme))).collect();
        if storage != Dtype::Bf16 {
            formats.extend([storage, Dtype::Bf16].map(|storage| Self::from_operands(storage, OperandFormat::Bf16)));
        }
        formats.sort_by_key(|format| format.is_rare());
        formats
    }

    /// Returns the coarsest floating-point type that this format rounds any value to.
    pub fn get_coarsest_dtype(self) -> Dtype {
        match self.operands {
            OperandFormat::Storage => self.storage,
            OperandFormat::Bf16 => Dtype::Bf16,
            // The scale of an int8 block is an f16.
            OperandFormat::F16Cache | OperandFormat::F16 | OperandFormat::Int8(_) => self.storage.max(Dtype::F16),
        }
    }

    pub fn is_int8(self) -> bool {
        matches!(self.operands, OperandFormat::Int8(_))
    }

    pub fn is_coarse(self) -> bool {
        self.operands > OperandFormat::F16
    }

    pub fn is_rare(self) -> bool {
        matches!(self.operands, OperandFormat::Int8(scheme) if Int8Scheme::RARE.contains(&scheme))
    }
}
