//! Indexes the objects of a trace, skipping any log output that is interleaved with them.

use std::collections::{BTreeMap, BTreeSet};

use memchr::memmem;

use super::fields::{Fields, SyntaxError, format_excerpt};
use super::limits::{MAX_LAYER, MAX_LINE_BYTES, MAX_NESTING_DEPTH, MAX_RECORD_COUNT, MAX_ROW_COUNT};
use super::object::TraceObject;
use super::{Checkpoint, Header, Position, Record, Sample, Token};

/// Invalid JSON that contains one of these keys is a malformed trace object. Other invalid JSON is log output.
const TRACE_KEYS: [&str; 6] = ["\"checkpoint\"", "\"chk\"", "\"values\"", "\"offset\"", "\"parity\"", "\"tokens\""];

#[derive(Default)]
pub struct TraceIndex {
    pub header: Option<Header>,
    pub header_line_number: usize,
    /// Whether a header declares that an end mark follows each forward call.
    pub declares_end_marks: bool,
    pub end_marks: BTreeSet<Position>,
    pub tokens: BTreeMap<Position, Token>,
    /// The start position of each token array.
    pub token_array_starts: BTreeSet<Position>,
    /// The subset of `token_array_starts` that begin a forward call. It excludes prompts, which may never be evaluated.
    pub call_starts: BTreeSet<Position>,
    /// In file order, until the reader sorts them by position and removes the duplicates.
    pub records: BTreeMap<Checkpoint, Vec<Record>>,
    pub prompts: BTreeMap<Position, String>,
    pub samples: BTreeMap<Position, Sample>,
    /// The first record of each weight tensor.
    pub weights: BTreeMap<String, Record>,
    pub unknown_names: BTreeSet<String>,
    pub skipped_line_count: usize,
    pub ends_mid_record: bool,
    /// The names that the model's graph defines in addition to the standard ones.
    custom_checkpoints: BTreeMap<String, Checkpoint>,
    record_count: usize,
    row_and_token_count: usize,
}

impl TraceIndex {
    /// Indexes `text`. An error is a 1-based line number and a message.
    pub fn from_text(text: &[u8], custom_checkpoints: &[Checkpoint]) -> Result<Self, (usize, String)> {
        let custom_names = custom_checkpoints.iter().map(|&checkpoint| (checkpoint.to_string(), checkpoint));
        let mut index = Self { custom_checkpoints: custom_names.collect(), ..Self::default() };
        let content = text.trim_ascii_end();
        let mut start = 0;
        for (line_number, end) in (1..).zip(memchr::memchr_iter(b'\n', content).chain([content.len()])) {
            let is_last_line = end == content.len();
            index
                .add_line(&content[start..end], line_number, is_last_line, text.as_ptr().addr())
                .map_err(|cause| (line_number, cause))?;
            start = end + 1;
        }
        Ok(index)
    }

    /// Replaces each sequence id with its image under `map_seq`, which must be injective.
    pub fn renumber_sequences(&mut self, map_seq: impl Fn(u32) -> u32) {
        fn map_keys<T>(map: &mut BTreeMap<Position, T>, map_position: impl Fn(Position) -> Position) {
            *map = std::mem::take(map).into_iter().map(|(position, value)| (map_position(position), value)).collect();
        }
        let map_position = |position: Position| Position { seq: map_seq(position.seq), ..position };
        for positions in [&mut self.end_marks, &mut self.token_array_starts, &mut self.call_starts] {
            *positions = positions.iter().copied().map(map_position).collect();
        }
        map_keys(&mut self.tokens, map_position);
        map_keys(&mut self.prompts, map_position);
        map_keys(&mut self.samples, map_position);
        for records in self.records.values_mut() {
            records.iter_mut().for_each(|record| record.start = map_position(record.start));
            records.sort_by_key(|record| record.start);
        }
    }

    /// Adds every object on `line`, ignoring log text before, between and after them.
    fn add_line(
        &mut self,
        line: &[u8],
        line_number: usize,
        is_last_line: bool,
        base_address: usize,
    ) -> Result<(), String> {
        if line.len() > MAX_LINE_BYTES {
            return Err(format!("the line is longer than {MAX_LINE_BYTES} bytes; store the values in a side file"));
        }
        let mut remaining = line;
        let mut has_trace_object = false;
        while !remaining.is_empty() {
            let (prefix, text) = remaining.split_at(memchr::memchr(b'{', remaining).unwrap_or(remaining.len()));
            if !prefix.trim_ascii().is_empty() && contains_trace_key(prefix) {
                return Err(format!("malformed record: {} is outside a JSON object", format_excerpt(prefix)));
            }
            if text.is_empty() {
                break;
            }
            match Fields::split_object(text) {
                Ok(fields) => {
                    remaining = &text[fields.length..];
                    has_trace_object |= self.add_object(&TraceObject { fields, line_number, base_address })?;
                }
                Err(SyntaxError::Unclosed) if is_last_line && (prefix.is_empty() || contains_trace_key(text)) => {
                    self.ends_mid_record = true;
                    return Ok(());
                }
                Err(SyntaxError::Unclosed) if contains_trace_key(text) => {
                    return Err("malformed record: the line ends before the closing brace".into());
                }
                Err(SyntaxError::Unclosed) => break,
                Err(SyntaxError::UnexpectedByte(offset)) if contains_trace_key(&text[..offset]) => {
                    return Err(format!("malformed record: invalid JSON at {}", format_excerpt(&text[offset..])));
                }
                Err(SyntaxError::TooDeep(offset)) if contains_trace_key(&text[..offset]) => {
                    return Err(format!("the nesting depth exceeds {MAX_NESTING_DEPTH}"));
                }
                Err(SyntaxError::UnexpectedByte(offset) | SyntaxError::TooDeep(offset)) => remaining = &text[offset..],
            }
        }
        if !has_trace_object && !line.trim_ascii().is_empty() {
            self.skipped_line_count += 1;
        }
        Ok(())
    }

    /// Returns whether `object` is part of the trace rather than a JSON log entry.
    fn add_object(&mut self, object: &TraceObject) -> Result<bool, String> {
        let header = object.parse_header()?;
        let tokens = object.parse_tokens()?;
        let record = object.parse_named_record()?;
        let end_mark = object.parse_end_mark()?;
        let is_header = header.is_some();
        let is_trace_object = is_header
            || tokens.is_some()
            || record.is_some()
            || end_mark.is_some()
            || object.fields.has_value("sampled");

        self.record_count += usize::from(record.is_some());
        self.row_and_token_count += record.as_ref().map_or(0, |(_, record)| record.row_count);
        self.row_and_token_count += tokens.as_ref().map_or(0, |(_, tokens)| tokens.len());
        if self.record_count > MAX_RECORD_COUNT || self.row_and_token_count > MAX_ROW_COUNT {
            return Err(format!(
                "the trace exceeds the limit of {MAX_RECORD_COUNT} records or {MAX_ROW_COUNT} rows; record fewer \
                 forward calls or layers"
            ));
        }

        let prompt = object.parse_prompt()?;
        if let Some(header) = header {
            if self.header.is_none() {
                self.header = Some(header.migrate_fields());
                self.header_line_number = object.line_number;
            }
            self.declares_end_marks |= object.declares_end_marks();
        }
        if let Some((start, tokens)) = tokens {
            if prompt.is_none() && !is_header && !tokens.is_empty() {
                self.call_starts.insert(start);
            }
            self.add_tokens(start, &tokens)?;
        }
        if let Some((name, record)) = record {
            self.add_record(name, record)?;
        }
        self.end_marks.extend(end_mark);
        self.prompts.extend(prompt);
        self.samples.extend(object.parse_sample()?);
        Ok(is_trace_object)
    }

    fn add_tokens(&mut self, start: Position, tokens: &[Token]) -> Result<(), String> {
        self.token_array_starts.insert(start);
        for (index, &token) in tokens.iter().enumerate() {
            let position = start.plus(index);
            if let Some(previous_token) = self.tokens.insert(position, token)
                && previous_token != token
            {
                return Err(format!(
                    "the token at {position} is {token} here and {previous_token} on an earlier line. Possible \
                     causes: a forward call has an incorrect \"pos\", two prompts have the same \"seq\", or the KV \
                     cache was rewound, which the trace format does not support"
                ));
            }
        }
        Ok(())
    }

    fn add_record(&mut self, name: String, mut record: Record) -> Result<(), String> {
        match self.resolve_name(&name).or_else(|| self.resolve_name(&name.trim().to_lowercase())) {
            Some(Checkpoint::Layer(layer, _)) if layer > MAX_LAYER => {
                return Err(format!("{name}: the layer index exceeds {MAX_LAYER}"));
            }
            Some(checkpoint) => {
                let key_count = record.get_end().pos;
                if checkpoint.is_ragged() && !record.width.is_some_and(|width| width.is_multiple_of(key_count)) {
                    return Err(format!(
                        "{name}: a row must have {key_count} values per head, one for each position up to and \
                         including the record's last"
                    ));
                }
                let records = self.records.entry(checkpoint).or_default();
                if let Some(previous) = records.last()
                    && previous.layout == record.layout
                {
                    record.layout = previous.layout.clone();
                }
                records.push(record);
            }
            None if name.ends_with(".weight") || name.ends_with(".bias") => {
                self.weights.entry(name).or_insert(record);
            }
            None => {
                self.unknown_names.insert(name);
            }
        }
        Ok(())
    }

    fn resolve_name(&self, name: &str) -> Option<Checkpoint> {
        self.custom_checkpoints.get(name).copied().or_else(|| name.parse().ok())
    }
}

fn contains_trace_key(text: &[u8]) -> bool {
    TRACE_KEYS.iter().any(|key| memmem::find(text, format!("{key}:").as_bytes()).is_some())
}
