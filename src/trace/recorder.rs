//! Writes a trace.

use std::borrow::Cow;
use std::io::IoSlice;
use std::panic::Location;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::numbers::Number;
use super::output::OutputFile;
use super::schema::{RecordValues, TraceLine};
use super::{
    Checkpoint, Dtype, Element, Error, FORMAT_VERSION, Header, Position, Result, Selection, Token, get_side_file_path,
    sketch,
};

/// How the values of a record are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Encoding {
    /// As raw bytes in the side file.
    #[default]
    SideFile,
    /// As a JSON array in the record's line.
    Inline,
}

/// A thread-safe trace writer.
///
/// Writes are unbuffered, and a record's values are written before its line. A record is therefore readable as soon as
/// the method that writes it returns, even if the process then crashes.
pub struct Recorder {
    selection: Selection,
    text_file: OutputFile,
    side_file: Option<OutputFile>,
}

/// The metadata of a record to write.
pub struct RecordInfo {
    /// A checkpoint name. Reports list any other name as unknown, and do not compare it.
    pub name: String,
    /// The position of the first row.
    pub start: Position,
    pub width: usize,
    pub dtype: Dtype,
    /// The source location of the recording call.
    pub origin: Option<&'static Location<'static>>,
}

impl RecordInfo {
    pub fn new(checkpoint: Checkpoint, start: Position, width: usize, dtype: Dtype) -> Self {
        Self { name: checkpoint.to_string(), start, width, dtype, origin: None }
    }
}

/// The form in which each row is stored.
enum RowFormat {
    Complete,
    Truncated { value_count: usize },
    Sketch { bucket_count: usize },
}

/// A record whose rows have been converted to their stored form.
struct EncodedRecord<'a> {
    info: &'a RecordInfo,
    row_count: usize,
    row_format: RowFormat,
    bytes: Cow<'a, [u8]>,
}

impl EncodedRecord<'_> {
    /// Returns the record's line, which has inline values if `side_file_offset` is `None`.
    fn to_line(&self, side_file_offset: Option<u64>) -> TraceLine<'_> {
        let info = self.info;
        let (first, sketch, stored_dtype) = match self.row_format {
            RowFormat::Complete => (None, None, info.dtype),
            RowFormat::Truncated { value_count } => (Some(value_count), None, info.dtype),
            RowFormat::Sketch { bucket_count } => (None, Some(bucket_count), Dtype::F32),
        };
        let values = match side_file_offset {
            Some(offset) => RecordValues::SideFile { offset },
            None => {
                RecordValues::Inline { values: stored_dtype.decode(&self.bytes).iter().copied().map(Number).collect() }
            }
        };
        TraceLine::Record {
            checkpoint: &info.name,
            position: info.start,
            shape: [self.row_count, info.width],
            first,
            sketch,
            dtype: info.dtype,
            file: info.origin.map(Location::file),
            line: info.origin.map(Location::line),
            values,
        }
    }
}

impl Recorder {
    /// Creates a trace at `path`, overwriting any existing file, and writes `header`.
    pub fn create(path: &Path, header: &Header, selection: Selection, encoding: Encoding) -> Result<Self> {
        let text_file = OutputFile::create(path.to_owned())?;
        let side_file = match encoding {
            Encoding::SideFile => Some(OutputFile::create(get_side_file_path(path))?),
            Encoding::Inline => None,
        };
        let recorder = Self { selection, text_file, side_file };
        recorder.write_line(&TraceLine::Header { parity: FORMAT_VERSION, header, end_marks: true })?;
        Ok(recorder)
    }

    pub fn get_selection(&self) -> &Selection {
        &self.selection
    }

    /// Records the input tokens of a forward call that begins at `start`.
    pub fn tokens(&self, start: Position, tokens: &[Token]) -> Result<()> {
        self.write_line(&TraceLine::Tokens { position: start, tokens, prompt: None })
    }

    /// Records a prompt's `text` and its `tokens`, the first of which is at `start`.
    pub fn prompt(&self, start: Position, text: &str, tokens: &[Token]) -> Result<()> {
        self.write_line(&TraceLine::Tokens { position: start, tokens, prompt: Some(text) })
    }

    /// Records the `token` sampled from the logits at `position`, and its detokenized `text`.
    pub fn sampled(&self, position: Position, token: Token, text: Option<&str>) -> Result<()> {
        self.write_line(&TraceLine::Sampled { position, sampled: token, text })
    }

    /// Records rows of `width` values, beginning at `start`. Does nothing if the selection excludes `checkpoint`.
    pub fn record<T: Element>(
        &self,
        checkpoint: Checkpoint,
        start: Position,
        width: usize,
        values: &[T],
    ) -> Result<()> {
        if !self.selection.includes_checkpoint(checkpoint) {
            return Ok(());
        }
        self.write_record(&RecordInfo::new(checkpoint, start, width, T::DTYPE), bytemuck::cast_slice(values))
    }

    /// Records the complete rows in `bytes`, truncating each to the selected number of values.
    pub fn write_record(&self, info: &RecordInfo, bytes: &[u8]) -> Result<()> {
        self.append_records(&[self.encode_record(info, bytes)?])
    }

    /// Equivalent to [`Self::write_record`] for each of `records`, with a single append to each file.
    pub fn write_records(&self, records: &[(RecordInfo, &[u8])]) -> Result<()> {
        let encoded_records = records.iter().map(|(info, bytes)| self.encode_record(info, bytes));
        self.append_records(&encoded_records.collect::<Result<Vec<_>>>()?)
    }

    /// Records a [`sketch`] of each complete row in `values`.
    pub fn record_sketch(&self, info: &RecordInfo, values: &[f32]) -> Result<()> {
        let row_count = self.count_rows(info, values.len())?;
        let bucket_count = sketch::get_sketch_size(info.width);
        let sketches: Vec<f32> =
            values.chunks(info.width).flat_map(|row| sketch::compute_sketch(row, bucket_count)).collect();
        let bytes = bytemuck::cast_slice(&sketches).into();
        self.append_records(&[EncodedRecord { info, row_count, row_format: RowFormat::Sketch { bucket_count }, bytes }])
    }

    /// Writes the end mark of a forward call. `end` is the position after its last token.
    pub fn end(&self, end: Position) -> Result<()> {
        self.write_line(&TraceLine::End { end: true, position: end })
    }

    fn encode_record<'a>(&self, info: &'a RecordInfo, bytes: &'a [u8]) -> Result<EncodedRecord<'a>> {
        let value_count = self.selection.count_selected_values(info.width);
        let value_size = info.dtype.get_byte_size();
        let row_count = self.count_rows(info, bytes.len() / value_size)?;
        if value_count == info.width {
            return Ok(EncodedRecord { info, row_count, row_format: RowFormat::Complete, bytes: bytes.into() });
        }
        let truncated_rows: Vec<_> =
            bytes.chunks(info.width * value_size).map(|row| &row[..value_count * value_size]).collect();
        let bytes = truncated_rows.concat().into();
        Ok(EncodedRecord { info, row_count, row_format: RowFormat::Truncated { value_count }, bytes })
    }

    fn count_rows(&self, RecordInfo { name, width, .. }: &RecordInfo, total_value_count: usize) -> Result<usize> {
        if total_value_count > 0 && total_value_count.is_multiple_of(*width) {
            return Ok(total_value_count / width);
        }
        let cause = format!(
            "cannot record {name}: value count {total_value_count} is not a positive multiple of width {width}"
        );
        Err(Error::File { path: self.text_file.path.clone(), cause })
    }

    fn append_records(&self, records: &[EncodedRecord]) -> Result<()> {
        let mut side_file_offset = None;
        if let Some(side_file) = &self.side_file {
            let mut buffers: Vec<_> = records.iter().map(|record| IoSlice::new(&record.bytes)).collect();
            side_file_offset = Some(side_file.append(&mut buffers)?);
        }
        let mut text = Vec::new();
        for record in records {
            serialize_line(&record.to_line(side_file_offset), &mut text);
            side_file_offset = side_file_offset.map(|offset| offset + record.bytes.len() as u64);
        }
        self.text_file.append(&mut [IoSlice::new(&text)]).map(drop)
    }

    fn write_line(&self, line: &TraceLine) -> Result<()> {
        let mut text = Vec::new();
        serialize_line(line, &mut text);
        self.text_file.append(&mut [IoSlice::new(&text)]).map(drop)
    }
}

fn serialize_line(line: &TraceLine, text: &mut Vec<u8>) {
    serde_json::to_writer(&mut *text, line).expect("a TraceLine has only string keys");
    text.push(b'\n');
}
