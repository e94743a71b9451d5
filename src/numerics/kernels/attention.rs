//! Causal grouped-query attention.

use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::{Accum, MatRef, Par};
use rayon::prelude::*;

use super::KernelRounding;
use crate::numerics::{Matrix, Real};

#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub head_count: usize,
    pub kv_head_count: usize,
    pub head_size: usize,
    /// The factor on the scores.
    pub scale: f64,
    /// The size of the sliding window, which includes the token's own key.
    pub window: Option<usize>,
}

impl Attention {
    /// Returns the positions of the keys that the token at `position` attends to.
    pub fn get_visible_keys(&self, position: usize) -> Range<usize> {
        (position + 1).saturating_sub(self.window.unwrap_or(usize::MAX))..position + 1
    }

    pub fn get_kv_head(&self, query_head: usize) -> usize {
        query_head / (self.head_count / self.kv_head_count)
    }
}

/// Computes attention for queries at `positions`. `inputs` holds the queries, the key cache and the value cache; without
/// the value cache, the result is the attention weights.
///
/// `convert_scores` turns the scaled scores of the query at a position into weights, in place.
pub fn compute_attention<T: Real>(
    attention: &Attention,
    inputs: &[&Matrix<T>],
    positions: &[usize],
    get_kv_head: impl Fn(usize) -> usize + Sync,
    convert_scores: impl Fn(usize, &mut [T]) + Sync,
    rounding: &dyn KernelRounding<T>,
) -> Matrix<T> {
    /// The scores of this many queries fit in one core's cache.
    const QUERY_BLOCK_SIZE: usize = 64;
    let head_size = attention.head_size;
    let scale = T::from_f64(attention.scale);
    let blocks = positions.par_chunks(QUERY_BLOCK_SIZE).enumerate().map(|(block, positions)| {
        let heads = (0..attention.head_count).into_par_iter().map(|head| {
            let first_row = block * QUERY_BLOCK_SIZE;
            let queries = inputs[0].as_view().submatrix(first_row, head * head_size, positions.len(), head_size);
            let view_cache = |input: usize| inputs[input].as_view().subcols(get_kv_head(head) * head_size, head_size);
            let mut scores = multiply_views(queries, view_cache(1).transpose());
            for (row, &position) in scores.iter_rows_mut().zip(positions) {
                rounding.round_intermediates(row);
                row.iter_mut().for_each(|score| *score *= scale);
                rounding.round_intermediates(row);
                convert_scores(position, row);
                rounding.round_intermediates(row);
            }
            if inputs.len() == 2 {
                return scores;
            }
            let values = view_cache(2);
            rounding.accumulate_values(&scores, values).unwrap_or_else(|| multiply_views(scores.as_view(), values))
        });
        Matrix::concat_columns(&heads.collect::<Vec<_>>())
    });
    Matrix::concat_rows(blocks.collect())
}

fn multiply_views<T: Real>(left: MatRef<T>, right: MatRef<T>) -> Matrix<T> {
    let mut output = Matrix::new_zeroed(left.nrows(), right.ncols());
    matmul(output.as_view_mut(), Accum::Replace, left, right, T::one(), Par::Seq);
    output
}
