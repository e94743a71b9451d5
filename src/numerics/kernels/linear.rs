//! Multiplication by a stored weight. It is dequantized one tile at a time, in the cache of the core that uses it.

use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::{Accum, MatRef, Par};
use rayon::prelude::*;

use super::KernelRounding;
use crate::gguf::{Weight, WeightType};
use crate::numerics::{Matrix, Real, simd};

/// Dequantizes a range of a weight's rows into a buffer.
pub type WeightReader<'a> = &'a (dyn Fn(Range<usize>, &mut [f32]) + Sync);

/// Returns `input × weightᵀ` for one f32 token and an F16 weight, without a dequantization buffer, or `None` in any other
/// case. This product is bound by memory bandwidth.
pub fn try_multiply_f16_vector<T: Real>(input: &Matrix<T>, weight: &Weight) -> Option<Matrix<T>> {
    if input.count_rows() != 1 || weight.weight_type != WeightType::F16 || size_of::<T>() != size_of::<f32>() {
        return None;
    }
    let matvec = simd::select_f16_matvec()?;
    let input = T::narrow_to_f32(&input.values);
    let mut output = vec![0.0; weight.row_count];
    let rows_per_thread = weight.row_count.div_ceil(rayon::current_num_threads());
    let matrix = weight
        .get_row_bytes(0..weight.row_count)
        .par_chunks(rows_per_thread * weight.weight_type.count_bytes(weight.width));
    output.par_chunks_mut(rows_per_thread).zip(matrix).for_each(|(output, matrix)| matvec(&input, matrix, output));
    Some(Matrix { width: weight.row_count, values: T::widen_from_f32(&output) })
}

/// Returns `input × weightᵀ`, with the rows that `read_rows` gives for `weight`.
pub fn multiply_by_weight<T: Real>(
    input: &Matrix<T>,
    weight: &Weight,
    read_rows: WeightReader,
    rounding: &dyn KernelRounding<T>,
) -> Matrix<T> {
    let read_rounded_rows = |rows, buffer: &mut [f32]| {
        read_rows(rows, buffer);
        rounding.round_weights(buffer);
    };
    if rounding.allows_f32_sums() {
        multiply_tiles::<f32>(&input.cast_values(), weight, &read_rounded_rows).cast_values()
    } else {
        multiply_tiles(input, weight, &read_rounded_rows)
    }
}

fn multiply_tiles<T: Real>(input: &Matrix<T>, weight: &Weight, read_rows: WeightReader) -> Matrix<T> {
    // The tile size affects speed only. With few input rows, dequantization dominates, and a small tile stays in cache.
    let tile_row_count = if input.count_rows() < 4 { 16 } else { 96 };
    let mut output = Matrix::new_zeroed(input.count_rows(), weight.row_count);
    let mut tiles = Vec::new();
    let mut remainder = output.as_view_mut();
    while remainder.ncols() > 0 {
        let column_count = tile_row_count.min(remainder.ncols());
        let tile;
        (tile, remainder) = remainder.split_at_col_mut(column_count);
        tiles.push(tile);
    }
    let create_buffers = <(Vec<f32>, Vec<T>)>::default;
    tiles.into_par_iter().enumerate().for_each_init(create_buffers, |(dequantized, widened), (index, tile)| {
        let row_count = tile.ncols();
        let first_row = index * tile_row_count;
        dequantized.resize(row_count * weight.width, 0.0);
        read_rows(first_row..first_row + row_count, dequantized);
        let weights = MatRef::from_row_major_slice(T::widen_into(dequantized, widened), row_count, weight.width);
        matmul(tile, Accum::Replace, input.as_view(), weights.transpose(), T::one(), Par::Seq);
    });
    output
}
