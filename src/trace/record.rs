//! The metadata of the records and sampled tokens in a trace.

use std::ops::{Deref, Range};
use std::sync::Arc;

use super::{Dtype, Position, PrintPrecision, Token};

/// The rows of one checkpoint in one forward call.
#[derive(Clone, Debug)]
pub struct Record {
    pub start: Position,
    /// The 1-based line number in the trace.
    pub line_number: usize,
    pub(super) location: ValueLocation,
    pub(super) layout: Arc<RecordLayout>,
}

/// The fields that consecutive records of a checkpoint usually have in common. They share one allocation, because a
/// trace can have millions of records.
#[derive(Debug, PartialEq)]
pub struct RecordLayout {
    pub row_count: usize,
    /// The length of a complete row. One of the older dialects omits it.
    pub width: Option<usize>,
    /// The number of values stored per row.
    pub value_count: usize,
    /// Whether the stored values are a [`sketch`](super::sketch) of the row instead of its leading values.
    pub is_sketch: bool,
    pub dtype: Dtype,
    pub print_precision: PrintPrecision,
    /// The source location of the recording call, as `FILE` or `FILE:LINE`.
    pub origin: Option<String>,
}

impl Deref for Record {
    type Target = RecordLayout;

    fn deref(&self) -> &RecordLayout {
        &self.layout
    }
}

/// The location of a record's values.
#[derive(Clone, Debug)]
pub(super) enum ValueLocation {
    /// A byte range of the trace's text.
    Inline(Range<usize>),
    /// A byte offset into the side file.
    SideFile(usize),
}

impl Record {
    /// Returns the position after the last row.
    pub fn get_end(&self) -> Position {
        self.start.plus(self.row_count)
    }

    pub fn iter_positions(&self) -> impl Iterator<Item = Position> + use<> {
        let start = self.start;
        (0..self.row_count).map(move |row| start.plus(row))
    }

    /// Returns whether the trace stores every value of each row.
    pub fn is_complete(&self) -> bool {
        self.width == Some(self.value_count) && !self.is_sketch
    }

    /// Returns the dtype of the values in the side file.
    pub(super) fn get_stored_dtype(&self) -> Dtype {
        if self.is_sketch { Dtype::F32 } else { self.dtype }
    }
}

/// A token that the engine sampled from the logits.
#[derive(Clone, Debug)]
pub struct Sample {
    pub token: Token,
    /// The engine's detokenized text for `token`.
    pub text: Option<String>,
}
