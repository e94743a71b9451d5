//! A tensor in a memory-mapped GGUF file.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use memmap2::Mmap;

use super::WeightType;

/// A matrix of `row_count` rows of `width` values. Dimensions beyond the second are flattened into rows.
#[derive(Clone)]
pub struct Weight {
    pub name: Arc<str>,
    pub weight_type: WeightType,
    pub row_count: usize,
    pub width: usize,
    /// For a [slice](Self::slice_range), the index of its first row or column in the tensor. Otherwise 0.
    pub slice_start: usize,
    pub(super) file: Arc<Mmap>,
    pub(super) file_offset: usize,
}

impl Weight {
    /// Returns the stored bytes of `rows`.
    pub fn get_row_bytes(&self, rows: Range<usize>) -> &[u8] {
        let row_size = self.weight_type.count_bytes(self.width);
        &self.file[self.file_offset..][..self.row_count * row_size][rows.start * row_size..rows.end * row_size]
    }

    /// Returns a view of a range of rows of a matrix, or of a range of columns if there is only one row.
    pub fn slice_range(&self, range: Range<usize>) -> Self {
        let (row_count, width, skipped_value_count) = if self.row_count == 1 {
            (1, range.len(), range.start)
        } else {
            (range.len(), self.width, range.start * self.width)
        };
        Self {
            row_count,
            width,
            slice_start: self.slice_start + range.start,
            file_offset: self.file_offset + self.weight_type.count_bytes(skipped_value_count),
            ..self.clone()
        }
    }

    /// Returns a key that identifies this tensor or slice within its model.
    pub fn get_key(&self) -> (Arc<str>, usize) {
        (self.name.clone(), self.slice_start)
    }

    pub fn dequantize_rows(&self, rows: Range<usize>) -> Vec<f32> {
        let mut values = vec![0.0; rows.len() * self.width];
        self.weight_type.dequantize_values(self.get_row_bytes(rows), &mut values);
        values
    }

    pub fn dequantize_all(&self) -> Vec<f32> {
        self.dequantize_rows(0..self.row_count)
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({} by {}, {})", self.name, self.row_count, self.width, self.weight_type)
    }
}
