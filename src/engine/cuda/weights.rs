//! The storage formats of weight matrices on the GPU. `cuda/weights.cuh` reads them.

use std::borrow::Cow;
use std::ops::Range;

use rayon::prelude::*;

use crate::gguf::{Weight, WeightType};
use crate::trace::Dtype;

/// The name, `tail_range` and `registers_per_chunk` of each quantized type that the kernels support.
const QUANTIZED_FORMATS: [(&str, Range<usize>, usize); 6] = [
    ("Q8_0", 0..2, 9),
    ("Q4_0", 0..2, 5),
    ("Q5_0", 0..6, 7),
    ("Q4_K", 0..0, 8),
    ("Q5_K", 0..0, 12),
    ("Q6_K", 208..210, 11),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WeightFormat {
    /// The type in the GGUF file if the kernels support it, otherwise F32.
    pub weight_type: WeightType,
    /// The bytes of a ggml block that move to the end of the row, so that the remaining body is 16-byte aligned.
    tail_range: Range<usize>,
    /// The registers in which a thread holds one chunk: 8 weights of a float type, or 32 of a quantized type.
    pub registers_per_chunk: usize,
    column_count: usize,
}

impl WeightFormat {
    pub fn from_weight(weight: &Weight) -> Self {
        let type_name = weight.weight_type.to_string();
        let quantized_format = QUANTIZED_FORMATS.into_iter().find(|(name, ..)| *name == type_name);
        let (weight_type, tail_range, registers_per_chunk) = match quantized_format {
            Some((_, tail_range, registers_per_chunk)) => (weight.weight_type, tail_range, registers_per_chunk),
            None if [WeightType::F16, WeightType::BF16].contains(&weight.weight_type) => (weight.weight_type, 0..0, 4),
            None => (WeightType::F32, 0..0, 8),
        };
        Self { weight_type, tail_range, registers_per_chunk, column_count: weight.width }
    }

    /// Returns the dtype of both operands of a GEMM with this matrix.
    pub fn get_operand_dtype(&self) -> Dtype {
        match self.weight_type {
            WeightType::F32 => Dtype::F32,
            WeightType::BF16 => Dtype::Bf16,
            _ => Dtype::F16,
        }
    }

    /// Returns the column count including the zero padding of a row's last chunk.
    pub fn count_padded_columns(&self) -> usize {
        self.column_count.next_multiple_of(8)
    }

    pub fn count_chunks_per_row(&self) -> usize {
        self.count_padded_columns() / if self.weight_type.is_quantized() { 32 } else { 8 }
    }

    pub fn count_row_bytes(&self) -> usize {
        self.weight_type.count_bytes(self.count_padded_columns()).next_multiple_of(16)
    }

    /// Returns `weight` in this format, without a copy if the GGUF file has the same layout.
    pub fn pack_matrix<'a>(&self, weight: &'a Weight) -> Cow<'a, [u8]> {
        if self.weight_type == weight.weight_type
            && self.tail_range.is_empty()
            && self.count_padded_columns() == self.column_count
        {
            return weight.get_row_bytes(0..weight.row_count).into();
        }
        let mut packed = vec![0; weight.row_count * self.count_row_bytes()];
        packed
            .par_chunks_mut(self.count_row_bytes())
            .enumerate()
            .for_each(|(row, destination)| self.pack_row(weight, row, destination));
        packed.into()
    }

    fn pack_row(&self, weight: &Weight, row: usize, destination: &mut [u8]) {
        if self.weight_type != weight.weight_type {
            return destination[..self.weight_type.count_bytes(self.column_count)]
                .copy_from_slice(bytemuck::cast_slice(&weight.dequantize_rows(row..row + 1)));
        }
        let source = weight.get_row_bytes(row..row + 1);
        let tail_range = &self.tail_range;
        if tail_range.is_empty() {
            return destination[..source.len()].copy_from_slice(source);
        }
        let block_bytes = self.weight_type.count_bytes(self.weight_type.get_block_size());
        let body_range = if tail_range.start == 0 { tail_range.end..block_bytes } else { 0..tail_range.start };
        let (bodies, tails) = destination.split_at_mut(source.len() / block_bytes * body_range.len());
        let packed_blocks = bodies.chunks_exact_mut(body_range.len()).zip(tails.chunks_exact_mut(tail_range.len()));
        for (block, (body, tail)) in source.chunks_exact(block_bytes).zip(packed_blocks) {
            body.copy_from_slice(&block[body_range.clone()]);
            tail.copy_from_slice(&block[tail_range.clone()]);
        }
    }
}
