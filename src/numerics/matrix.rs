//! Row-major matrices of f32 or f64.

use std::borrow::Cow;
use std::iter::Sum;
use std::slice::{ChunksExact, ChunksExactMut};

use faer::{MatMut, MatRef};
use itertools::Itertools;
use num_traits::{Float, NumAssign};

use super::simd;

/// A floating-point type that the CPU kernels compute in.
pub trait Real: Float + Default + NumAssign + Sum + faer::traits::ComplexField + Send + Sync + 'static {
    fn from_f64(value: f64) -> Self;
    /// Returns `values` as this type, converting them into `buffer` if the types differ.
    fn widen_into<'a>(values: &'a [f32], buffer: &'a mut Vec<Self>) -> &'a [Self];
    fn narrow_to_f32(values: &[Self]) -> Cow<'_, [f32]>;
    /// Returns eˣ, by a method that vectorizes if this type has one.
    fn compute_exp(self) -> Self;

    fn widen_from_f32(values: &[f32]) -> Vec<Self> {
        values.iter().map(|&value| Self::from_f64(value.into())).collect()
    }
}

impl Real for f32 {
    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value as f32
    }

    fn widen_into<'a>(values: &'a [f32], _: &mut Vec<Self>) -> &'a [Self] {
        values
    }

    fn narrow_to_f32(values: &[Self]) -> Cow<'_, [f32]> {
        values.into()
    }

    #[inline(always)]
    fn compute_exp(self) -> Self {
        simd::compute_exp(self)
    }
}

impl Real for f64 {
    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value
    }

    fn widen_into<'a>(values: &'a [f32], buffer: &'a mut Vec<Self>) -> &'a [Self] {
        buffer.resize(values.len(), 0.0);
        simd::dispatch_simd(|| buffer.iter_mut().zip(values).for_each(|(wide, &value)| *wide = value.into()));
        buffer
    }

    fn narrow_to_f32(values: &[Self]) -> Cow<'_, [f32]> {
        values.iter().map(|&value| value as f32).collect()
    }

    fn compute_exp(self) -> Self {
        self.exp()
    }
}

/// A row-major matrix.
#[derive(Clone, Debug, PartialEq)]
pub struct Matrix<T> {
    pub width: usize,
    pub values: Vec<T>,
}

impl<T: Real> Matrix<T> {
    pub fn new_zeroed(row_count: usize, width: usize) -> Self {
        Self { width, values: vec![T::zero(); row_count * width] }
    }

    /// Converts the values to another type, through f32.
    pub fn cast_values<U: Real>(&self) -> Matrix<U> {
        Matrix { width: self.width, values: U::widen_from_f32(&T::narrow_to_f32(&self.values)) }
    }

    pub fn count_rows(&self) -> usize {
        self.values.len() / self.width
    }

    pub fn get_row(&self, index: usize) -> &[T] {
        &self.values[index * self.width..][..self.width]
    }

    pub fn get_row_mut(&mut self, index: usize) -> &mut [T] {
        &mut self.values[index * self.width..][..self.width]
    }

    pub fn iter_rows(&self) -> ChunksExact<'_, T> {
        self.values.chunks_exact(self.width)
    }

    pub fn iter_rows_mut(&mut self) -> ChunksExactMut<'_, T> {
        self.values.chunks_exact_mut(self.width)
    }

    pub fn as_view(&self) -> MatRef<'_, T> {
        MatRef::from_row_major_slice(&self.values, self.count_rows(), self.width)
    }

    pub fn as_view_mut(&mut self) -> MatMut<'_, T> {
        let row_count = self.count_rows();
        MatMut::from_row_major_slice_mut(&mut self.values, row_count, self.width)
    }

    /// Concatenates matrices of one width along the row axis.
    pub fn concat_rows(parts: Vec<Self>) -> Self {
        let width = parts.first().map_or(1, |part| part.width);
        Self { width, values: parts.into_iter().map(|part| part.values).concat() }
    }

    /// Concatenates matrices of one row count along the column axis.
    pub fn concat_columns(parts: &[Self]) -> Self {
        let width = parts.iter().map(|part| part.width).sum();
        let row_count = parts[0].count_rows();
        let mut values = Vec::with_capacity(row_count * width);
        for row in 0..row_count {
            parts.iter().for_each(|part| values.extend_from_slice(part.get_row(row)));
        }
        Self { width, values }
    }
}
