//! Opens and validates a trace. Records are indexed eagerly, and their values are decoded on demand.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::contents::TraceContents;
use super::index::TraceIndex;
use super::mmap::{self, Bytes};
use super::record::ValueLocation;
use super::{Checkpoint, Error, Header, Position, Record, Result, Rows, Sample, Token, Weights, get_side_file_path};

/// The contents of a side file, or an error message.
type SideFileResult = std::result::Result<Bytes, String>;

/// A trace that is open for reading.
pub struct Trace {
    contents: TraceContents,
    index: TraceIndex,
}

impl Trace {
    /// Opens the trace at `path`, or reads standard input if `path` is `-`.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with_display_path(path, path, &[])
    }

    /// Opens the trace at `path`, and shows it as `display_path` in messages. `custom_checkpoints` are the names that
    /// the model's graph defines in addition to the standard ones.
    pub fn open_with_display_path(path: &Path, display_path: &Path, custom_checkpoints: &[Checkpoint]) -> Result<Self> {
        let text = mmap::map_text(path).map_err(Error::from_io("read", display_path))?;
        Self::from_text(text, || open_side_file(path), display_path, custom_checkpoints)
    }

    /// Reads a trace and its side file from memory.
    pub fn from_bytes(text: Vec<u8>, side_file: Vec<u8>) -> Result<Self> {
        Self::from_text(Box::new(text), || Ok(Box::new(side_file)), Path::new("trace"), &[])
    }

    fn from_text(
        text: Bytes,
        open_side_file: impl FnOnce() -> SideFileResult,
        path: &Path,
        custom_checkpoints: &[Checkpoint],
    ) -> Result<Self> {
        if text.starts_with(b"{\n") || text.starts_with(b"{\r\n") {
            let cause = "this is multi-line JSON, such as a report; a trace has one complete object per line";
            return Err(Error::File { path: path.to_owned(), cause: cause.into() });
        }
        let create_line_error = |(line, cause)| Error::Line { path: path.to_owned(), line, cause };
        let index = TraceIndex::from_text(&text, custom_checkpoints).map_err(create_line_error)?;
        let has_records = !index.records.is_empty() || !index.unknown_names.is_empty() || index.ends_mid_record;
        if index.header.is_none() && !has_records {
            let cause = match &text[..] {
                [] => "the file is empty",
                [b'G', b'G', b'U', b'F', ..] => "this is a model, not a trace",
                [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => "the file is UTF-16; save it as UTF-8",
                _ => "this is not a trace: no line is a header or a record",
            };
            return Err(Error::File { path: path.to_owned(), cause: cause.into() });
        }
        let contents = TraceContents { path: path.to_owned(), text, side_file: Box::new(Vec::new()) };
        let mut trace = Self { contents, index };
        trace.load_side_file(open_side_file)?;
        trace.sort_and_deduplicate_records()?;
        Ok(trace)
    }

    pub fn get_path(&self) -> &Path {
        &self.contents.path
    }

    /// Returns the engine name from the header, or the path if there is none.
    pub fn get_name(&self) -> String {
        let engine_name = self.get_header().and_then(|header| header.engine.clone());
        engine_name.unwrap_or_else(|| self.get_path().display().to_string())
    }

    /// Returns the header. The older dialects have none.
    pub fn get_header(&self) -> Option<&Header> {
        self.index.header.as_ref()
    }

    /// Returns whether the engine loaded the original weights instead of the GGUF converted from them.
    pub fn has_original_weights(&self) -> bool {
        self.get_header().is_some_and(|header| header.weights == Some(Weights::Original))
    }

    pub fn is_sketch(&self) -> bool {
        self.iter_records().any(|record| record.is_sketch)
    }

    pub fn get_tokens(&self) -> &BTreeMap<Position, Token> {
        &self.index.tokens
    }

    /// Adds input tokens that the trace omits and that are known from another source.
    pub fn assume_tokens(&mut self, tokens: BTreeMap<Position, Token>) {
        self.index.tokens.extend(tokens);
    }

    /// Rotates the sequence ids so that `first_seq` becomes 0, and the ids below it follow the highest one.
    pub fn renumber_sequences_from(&mut self, first_seq: u32) {
        let positions = self.iter_records().map(|record| record.start).chain(self.get_tokens().keys().copied());
        let last_seq = positions.max().map_or(0, |position| position.seq).max(first_seq);
        self.index.renumber_sequences(|seq| {
            if seq >= first_seq { seq - first_seq } else { seq + (last_seq - first_seq) + 1 }
        });
    }

    /// Returns the prompt texts, keyed by the position of their first token.
    pub fn get_prompts(&self) -> &BTreeMap<Position, String> {
        &self.index.prompts
    }

    pub fn get_samples(&self) -> &BTreeMap<Position, Sample> {
        &self.index.samples
    }

    /// Returns the leading rows of the weight tensors as the engine loaded them, keyed by tensor name.
    pub fn get_weights(&self) -> &BTreeMap<String, Record> {
        &self.index.weights
    }

    /// Returns all values of `record` in row-major order.
    pub fn read_values(&self, record: &Record) -> Result<Vec<f32>> {
        self.contents.read_values(record)
    }

    /// Returns the recorded checkpoints in ascending order.
    pub fn iter_checkpoints(&self) -> impl Iterator<Item = Checkpoint> {
        self.index.records.keys().copied()
    }

    /// Returns the records of `checkpoint`, sorted by position. No record's position range contains another's.
    pub fn get_records(&self, checkpoint: Checkpoint) -> &[Record] {
        self.index.records.get(&checkpoint).map_or(&[], Vec::as_slice)
    }

    pub fn iter_records(&self) -> impl Iterator<Item = &Record> {
        self.index.records.values().flatten()
    }

    /// Returns a reader of the rows of `checkpoint`.
    pub fn rows(&self, checkpoint: Checkpoint) -> Rows<'_> {
        Rows::new(&self.contents, checkpoint, self.get_records(checkpoint))
    }

    /// Returns the record names that are neither checkpoints nor weight tensors.
    pub fn iter_unknown_names(&self) -> impl Iterator<Item = &str> {
        self.index.unknown_names.iter().map(String::as_str)
    }

    /// Returns the number of non-blank lines without a trace object, such as an engine's log output.
    pub fn count_skipped_lines(&self) -> usize {
        self.index.skipped_line_count
    }

    /// Returns the position after each record's last row.
    pub fn list_record_ends(&self) -> BTreeSet<Position> {
        self.iter_records().map(Record::get_end).collect()
    }

    /// Returns the positions at which a forward call starts or ends.
    pub fn list_call_boundaries(&self) -> BTreeSet<Position> {
        let mut boundaries = self.list_record_ends();
        // Records of `output_norm` and `logits` may omit the leading rows of a call, so their starts are not used.
        if let Some(first_checkpoint) = self.iter_checkpoints().next()
            && first_checkpoint < Checkpoint::OutputNorm
        {
            boundaries.extend(self.get_records(first_checkpoint).iter().map(|record| record.start));
        }
        boundaries.extend(&self.index.token_array_starts);
        boundaries
    }

    /// Returns whether the trace ends inside a record or a forward call.
    pub fn is_truncated(&self) -> bool {
        let has_end_mark =
            |end: Position| self.index.end_marks.range(end..).next().is_some_and(|mark| mark.seq == end.seq);
        let mut ends =
            self.iter_records().map(Record::get_end).chain(self.index.call_starts.iter().map(|start| start.plus(1)));
        self.index.ends_mid_record || (self.index.declares_end_marks && !ends.all(has_end_mark))
    }

    /// Describes the record count and the last record for an error message. Returns `None` if there are no records.
    pub fn describe_progress(&self) -> Option<String> {
        let records = self
            .index
            .records
            .iter()
            .flat_map(|(checkpoint, records)| records.iter().map(move |record| (checkpoint, record)));
        let (checkpoint, last_record) = records.max_by_key(|(_, record)| record.line_number)?;
        let mut counts = format!("{} records", self.iter_records().count());
        if self.index.declares_end_marks {
            counts += &format!(" and {} complete forward calls", self.index.end_marks.len());
        }
        Some(format!("the trace has {counts}, and the last record is {checkpoint} at {}", last_record.start))
    }

    /// Returns an error located at the header's line.
    pub fn create_header_error(&self, cause: String) -> Error {
        Error::Line { path: self.get_path().to_owned(), line: self.index.header_line_number, cause }
    }

    /// Returns an error located at the line of `record`, with its source location if known.
    pub fn create_record_error(&self, record: &Record, cause: String) -> Error {
        self.contents.create_record_error(record, cause)
    }

    /// Opens the side file if any record refers to it, and checks that every record lies within it.
    fn load_side_file(&mut self, open_side_file: impl FnOnce() -> SideFileResult) -> Result<()> {
        let end_offsets = self.iter_records().chain(self.index.weights.values()).filter_map(|record| {
            let ValueLocation::SideFile(offset) = record.location else { return None };
            let value_count = (record.row_count * record.value_count) as u128;
            Some((record, offset as u128 + value_count * record.get_stored_dtype().get_byte_size() as u128))
        });
        let Some((last_record, end_offset)) = end_offsets.max_by_key(|&(_, end)| end) else { return Ok(()) };
        let side_file = open_side_file().map_err(|cause| self.create_record_error(last_record, cause))?;
        if (side_file.len() as u128) < end_offset {
            let cause = format!(
                "the side file {} is truncated: it has {} bytes, and this record ends at byte {end_offset}",
                get_side_file_path(self.get_path()).display(),
                side_file.len()
            );
            return Err(self.create_record_error(last_record, cause));
        }
        self.contents.side_file = side_file;
        Ok(())
    }

    /// Sorts the records by position, and removes those contained in another. Overlapping rows must be equal.
    fn sort_and_deduplicate_records(&mut self) -> Result<()> {
        for (checkpoint, mut records) in std::mem::take(&mut self.index.records) {
            records.sort_by_key(|record| (record.start, Reverse((record.row_count, record.value_count))));
            let mut unique_records: Vec<Record> = Vec::with_capacity(records.len());
            for record in records {
                if let Some(previous) = unique_records.last()
                    && record.start < previous.get_end()
                {
                    self.validate_overlap(checkpoint, previous, &record)?;
                    if record.get_end() <= previous.get_end() {
                        continue;
                    }
                }
                unique_records.push(record);
            }
            self.index.records.insert(checkpoint, unique_records);
        }
        Ok(())
    }

    fn validate_overlap(&self, checkpoint: Checkpoint, earlier: &Record, later: &Record) -> Result<()> {
        let [mut earlier_rows, mut later_rows] =
            [earlier, later].map(|record| Rows::new(&self.contents, checkpoint, std::slice::from_ref(record)));
        for position in later.iter_positions().take_while(|&position| position < earlier.get_end()) {
            let mut value_pairs = earlier_rows.get(position)?.iter().zip(later_rows.get(position)?);
            if !value_pairs.all(|(a, b)| a == b || (a.is_nan() && b.is_nan())) {
                let cause = format!(
                    "{checkpoint} at {position} is also on line {}, with different values; set \"pos\" on each \
                     record, and a distinct \"seq\" for each prompt",
                    earlier.line_number
                );
                return Err(self.create_record_error(later, cause));
            }
        }
        Ok(())
    }
}

fn open_side_file(trace_path: &Path) -> SideFileResult {
    if trace_path == Path::new("-") {
        return Err("the values are in a side file, so pass the trace's path instead of standard input".into());
    }
    let path = get_side_file_path(trace_path);
    mmap::map_side_file(&path)
        .map_err(|cause| format!("the values are in the side file {}, which cannot be read: {cause}", path.display()))
}
