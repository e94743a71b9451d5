//! Reads a checkpoint's rows by position, independently of the forward calls that recorded them.

use std::borrow::Cow;

use super::contents::TraceContents;
use super::record::ValueLocation;
use super::{Checkpoint, Position, Record, Result};

/// A reader of one checkpoint's rows. It caches the last parsed inline record, so sequential access is fastest.
pub struct Rows<'a> {
    contents: &'a TraceContents,
    checkpoint: Checkpoint,
    records: &'a [Record],
    /// The start position and the values of the last parsed inline record.
    parsed_record: Option<(Position, Vec<f32>)>,
    row: Cow<'a, [f32]>,
}

impl<'a> Rows<'a> {
    pub(super) fn new(contents: &'a TraceContents, checkpoint: Checkpoint, records: &'a [Record]) -> Self {
        Self { contents, checkpoint, records, parsed_record: None, row: Cow::default() }
    }

    /// Returns the distinct positions that have a row, in ascending order.
    pub fn iter_positions(&self) -> impl Iterator<Item = Position> + use<'a> {
        let mut max_position = None;
        self.records.iter().flat_map(Record::iter_positions).filter(move |&position| {
            let is_new = max_position < Some(position);
            max_position = max_position.max(Some(position));
            is_new
        })
    }

    /// Returns the record that contains the row at `position`.
    pub fn find_record(&self, position: Position) -> Option<&'a Record> {
        self.records[..self.records.partition_point(|record| record.start <= position)]
            .last()
            .filter(|record| position < record.get_end())
    }

    /// Returns the first position at or after `start` that has a row.
    pub fn find_first_from(&self, start: Position) -> Option<Position> {
        let record = self.records.get(self.records.partition_point(|record| record.get_end() <= start))?;
        Some(record.start.max(start))
    }

    /// Returns the stored values of the row at `position`, or an empty slice if there is no such row.
    ///
    /// Attention probabilities omit the keys after `position`, so that a row does not depend on the batch size.
    pub fn get(&mut self, position: Position) -> Result<&[f32]> {
        let Some(record) = self.find_record(position) else { return Ok(&[]) };
        let start_index = (position.pos - record.start.pos) * record.value_count;
        self.row = match &record.location {
            ValueLocation::SideFile(offset) => {
                let row_offset = offset + start_index * record.get_stored_dtype().get_byte_size();
                self.contents.decode_side_file(record, row_offset, record.value_count)
            }
            ValueLocation::Inline(_) => {
                let values = match self.parsed_record.take() {
                    Some((start, values)) if start == record.start => values,
                    _ => self.contents.read_values(record)?,
                };
                let (_, values) = self.parsed_record.insert((record.start, values));
                values[start_index..][..record.value_count].to_vec().into()
            }
        };
        if self.checkpoint.is_ragged() {
            let heads = self.row.chunks(record.get_end().pos);
            self.row = heads.flat_map(|head| head.iter().take(position.pos + 1)).copied().collect();
        }
        Ok(&self.row)
    }
}
