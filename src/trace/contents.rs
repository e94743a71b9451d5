//! The bytes of an open trace, and the decoding of a record's values from them.

use std::borrow::Cow;
use std::path::PathBuf;

use super::mmap::Bytes;
use super::record::ValueLocation;
use super::{Error, Record, Result, numbers};

pub struct TraceContents {
    /// The path shown in error messages.
    pub path: PathBuf,
    pub text: Bytes,
    /// Empty if no record refers to the side file.
    pub side_file: Bytes,
}

impl TraceContents {
    /// Returns all values of `record` in row-major order.
    pub fn read_values(&self, record: &Record) -> Result<Vec<f32>> {
        let count = record.row_count * record.value_count;
        match &record.location {
            ValueLocation::SideFile(offset) => Ok(self.decode_side_file(record, *offset, count).into_owned()),
            ValueLocation::Inline(range) => numbers::parse_items(&self.text[range.clone()], count)
                .map_err(|cause| self.create_record_error(record, cause)),
        }
    }

    /// Decodes `count` values of `record`, starting at byte `offset` of the side file.
    pub fn decode_side_file(&self, record: &Record, offset: usize, count: usize) -> Cow<'_, [f32]> {
        let dtype = record.get_stored_dtype();
        dtype.decode(&self.side_file[offset..][..count * dtype.get_byte_size()])
    }

    pub fn create_record_error(&self, record: &Record, cause: String) -> Error {
        let origin = record.origin.as_ref().map(|origin| format!(" (recorded at {origin})")).unwrap_or_default();
        Error::Line { path: self.path.clone(), line: record.line_number, cause: cause + &origin }
    }
}
