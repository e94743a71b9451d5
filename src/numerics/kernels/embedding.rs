//! Embedding lookup.

use super::KernelRounding;
use super::elementwise::add_broadcast;
use super::linear::WeightReader;
use crate::gguf::Weight;
use crate::numerics::{Matrix, Real};
use crate::trace::Token;

/// Returns each token's row of a table that is `width` wide, multiplied by `scale`.
pub fn look_up_tokens<T: Real>(
    tokens: &[Token],
    width: usize,
    read_rows: WeightReader,
    scale: f64,
    rounding: &dyn KernelRounding<T>,
) -> Matrix<T> {
    let mut rows = vec![0.0; tokens.len() * width];
    for (row, &token) in rows.chunks_mut(width).zip(tokens) {
        read_rows(token as usize..token as usize + 1, row);
        rounding.round_weights(row);
    }
    let mut scale = [T::from_f64(scale)];
    rounding.round_intermediates(&mut scale);
    let mut output = Matrix { width, values: T::widen_from_f32(&rows) };
    output.values.iter_mut().for_each(|value| *value *= scale[0]);
    output
}

/// Adds to each row of `embeddings` the row of `table` for its position, if `table` has one.
pub fn add_position_embeddings<T: Real>(
    embeddings: &mut Matrix<T>,
    table: &Weight,
    positions: &[usize],
    rounding: &dyn KernelRounding<T>,
) {
    for (row, &position) in embeddings.iter_rows_mut().zip(positions) {
        if position < table.row_count {
            add_broadcast(row, T::widen_from_f32(&table.dequantize_rows(position..position + 1)), rounding);
        }
    }
}
