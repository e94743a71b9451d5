//! Interprets one JSON object of a trace, in format 1 or in one of the two older dialects.

use serde_json::{Map, Value};

use super::fields::{Fields, format_excerpt};
use super::limits::{MAX_NAME_BYTES, MAX_POSITION, MAX_VALUE_COUNT};
use super::record::ValueLocation;
use super::{
    Checkpoint, Dtype, FORMAT_VERSION, Header, Position, PrintPrecision, Record, RecordLayout, Sample, Stage, Token,
    numbers,
};

const U32_DESCRIPTION: &str = "an integer from 0 to 4294967295";

/// A JSON object in a trace. Each public `parse_*` method returns `None` if the object does not contain that item.
pub struct TraceObject<'a> {
    pub fields: Fields<'a>,
    pub line_number: usize,
    /// The address of the trace's first byte, for converting a field's slice to a byte offset.
    pub base_address: usize,
}

impl TraceObject<'_> {
    pub fn parse_header(&self) -> Result<Option<Header>, String> {
        match self.fields.parse_value::<u32>("parity", "the format version, 1")? {
            None => return Ok(None),
            Some(FORMAT_VERSION) => {}
            Some(version) => {
                return Err(format!(
                    "the trace is in format {version}; this llama-parity reads format {FORMAT_VERSION}"
                ));
            }
        }
        // An engine may use a header key for another purpose, so a field of the wrong type is ignored.
        let valid_fields = self.fields.pairs.iter().filter_map(|(key, text)| {
            let field = (str::from_utf8(key).ok()?.to_owned(), serde_json::from_slice::<Value>(text).ok()?);
            let is_valid = serde_json::from_value::<Header>(Map::from_iter([field.clone()]).into()).is_ok();
            is_valid.then_some(field)
        });
        Ok(Some(serde_json::from_value(Map::from_iter(valid_fields).into()).unwrap_or_default()))
    }

    pub fn declares_end_marks(&self) -> bool {
        self.fields.get_raw("end_marks") == Some(b"true")
    }

    /// Returns the tokens, with the position of the first.
    pub fn parse_tokens(&self) -> Result<Option<(Position, Vec<Token>)>, String> {
        // A JSON log line may use the key "tokens" for a token count.
        let is_array = self.fields.get_raw("tokens").is_some_and(|text| text.starts_with(b"["));
        if !is_array && !self.fields.has_value("parity") {
            return Ok(None);
        }
        let Some(tokens) = self.fields.parse_value("tokens", "an array of token ids")? else { return Ok(None) };
        Ok(Some((self.parse_position()?, tokens)))
    }

    /// Returns the prompt text, with the position of its first token.
    pub fn parse_prompt(&self) -> Result<Option<(Position, String)>, String> {
        if !self.fields.has_value("parity") && self.parse_tokens()?.is_none() {
            return Ok(None);
        }
        let Some(text) = self.fields.parse_value("prompt", "a string")? else { return Ok(None) };
        Ok(Some((self.parse_position()?, text)))
    }

    pub fn parse_sample(&self) -> Result<Option<(Position, Sample)>, String> {
        if !self.fields.has_value("pos") {
            return Ok(None);
        }
        let Some(token) = self.fields.parse_value("sampled", "a token id")? else { return Ok(None) };
        // A token's text may be an incomplete UTF-8 sequence, which a C engine writes unchanged.
        let raw_text = self.fields.get_raw("text");
        let text = raw_text.and_then(|text| serde_json::from_str(&String::from_utf8_lossy(text)).ok());
        Ok(Some((self.parse_position()?, Sample { token, text })))
    }

    pub fn parse_end_mark(&self) -> Result<Option<Position>, String> {
        if self.fields.get_raw("end") == Some(b"true") { self.parse_position().map(Some) } else { Ok(None) }
    }

    /// Returns the record with its name, which need not be a valid checkpoint name.
    pub fn parse_named_record(&self) -> Result<Option<(String, Record)>, String> {
        let fields = &self.fields;
        let is_record = fields.has_value("values")
            || (fields.has_value("checkpoint") && (fields.has_value("offset") || fields.has_value("shape")));
        if !is_record {
            return Ok(None);
        }
        let name = fields.parse_value("checkpoint", "a string")?;
        let code = fields.parse_value::<String>("chk", "a string")?;
        let name = match (name, code) {
            (Some(name), _) => name,
            (None, Some(code)) => parse_checkpoint_code(&code).map_or(code, |checkpoint| checkpoint.to_string()),
            (None, None) if fields.has_value("shape") => return Err("the record has no \"checkpoint\"".into()),
            (None, None) => return Ok(None),
        };
        if name.len() > MAX_NAME_BYTES {
            return Err(format!("the name {} is longer than {MAX_NAME_BYTES} bytes", format_excerpt(name.as_bytes())));
        }
        let record = self.parse_record().map_err(|cause| format!("{name}: {cause}"))?;
        Ok(Some((name, record)))
    }

    fn parse_record(&self) -> Result<Record, String> {
        let fields = &self.fields;
        let dtype = fields.parse_value("dtype", "\"f32\", \"f16\" or \"bf16\"")?;
        let offset = fields.parse_value::<usize>("offset", "a byte offset")?;
        let (location, inline_items) = match (fields.get_raw("values"), offset) {
            (Some(array), _) if array.starts_with(b"[") => {
                let items = numbers::strip_brackets(array);
                let start = items.as_ptr().addr() - self.base_address;
                (ValueLocation::Inline(start..start + items.len()), Some(items))
            }
            (_, Some(_)) if dtype.is_none() => return Err("a record with an \"offset\" requires a \"dtype\"".into()),
            (_, Some(offset)) => (ValueLocation::SideFile(offset), None),
            _ => return Err("the record requires a \"values\" array or an \"offset\" into the side file".into()),
        };
        let inline_count = inline_items.map(numbers::count_items);
        let shape = self.parse_shape()?;
        let sketch_size = self.parse_integer("sketch")?;
        let is_older_dialect = !fields.has_value("pos") && (fields.has_value("chk") || fields.has_value("token_idx"));
        let (row_count, width, value_count) = match (shape, inline_count) {
            (shape, Some(count)) if is_older_dialect => (1, shape.map(|(_, width)| width.max(count)), count),
            (Some((row_count, width)), _) => {
                let stored_count = sketch_size.or(self.parse_integer("first")?);
                (row_count, Some(width), stored_count.map_or(width, |count| count.min(width)))
            }
            (None, _) => return Err("the record requires a \"shape\" of the form [rows, width]".into()),
        };
        validate_record_size(row_count, value_count, inline_count)?;
        let layout = RecordLayout {
            row_count,
            width,
            value_count,
            is_sketch: sketch_size.is_some(),
            dtype: dtype.unwrap_or(Dtype::F32),
            print_precision: inline_items.map(PrintPrecision::from_items).unwrap_or_default(),
            origin: self.parse_origin(),
        };
        Ok(Record { start: self.parse_position()?, line_number: self.line_number, location, layout: layout.into() })
    }

    /// Returns the row count and the width. A 1-D shape is one row; all dimensions after the first are flattened.
    fn parse_shape(&self) -> Result<Option<(usize, usize)>, String> {
        let Some(text) = self.fields.get_raw("shape") else { return Ok(None) };
        let create_error = || format!("\"shape\" must be [rows, width], not {}", format_excerpt(text));
        let is_separator = |c: char| "\"[]()x,".contains(c) || c.is_whitespace();
        let parts = str::from_utf8(text).map_err(|_| create_error())?.split(is_separator);
        let dimensions: Result<Vec<u32>, _> = parts.filter(|part| !part.is_empty()).map(str::parse).collect();
        let (row_count, width) = match dimensions.map_err(|_| create_error())?[..] {
            [] => return Err(create_error()),
            [width] => (1, Some(width)),
            [row_count, ref inner @ ..] => (row_count, inner.iter().copied().try_fold(1, u32::checked_mul)),
        };
        Ok(Some((row_count as usize, width.ok_or_else(create_error)? as usize)))
    }

    fn parse_origin(&self) -> Option<String> {
        let file: String = self.fields.parse_value("file", "a string").ok()??;
        Some(match self.parse_integer("line") {
            Ok(Some(line)) => format!("{file}:{line}"),
            _ => file,
        })
    }

    fn parse_position(&self) -> Result<Position, String> {
        let key = ["pos", "token_idx", "tok"].into_iter().find(|key| self.fields.has_value(key)).unwrap_or("pos");
        let seq = self.fields.parse_value("seq", U32_DESCRIPTION)?.unwrap_or(0);
        match self.parse_integer(key)?.unwrap_or(0) {
            pos @ ..=MAX_POSITION => Ok(Position { seq, pos }),
            pos => Err(format!("\"{key}\" is {pos}, which exceeds the maximum position {MAX_POSITION}")),
        }
    }

    fn parse_integer(&self, key: &str) -> Result<Option<usize>, String> {
        Ok(self.fields.parse_value::<u32>(key, U32_DESCRIPTION)?.map(|value| value as usize))
    }
}

/// Checks `row_count` rows of `value_count` values against the limits, and against the length of an inline array.
fn validate_record_size(row_count: usize, value_count: usize, inline_count: Option<usize>) -> Result<(), String> {
    if row_count == 0 || value_count == 0 {
        return Err("the record has no values".into());
    }
    if row_count > MAX_POSITION || row_count * value_count > MAX_VALUE_COUNT {
        return Err(format!(
            "shape [{row_count}, {value_count}] exceeds the record limits of {MAX_POSITION} rows and \
             {MAX_VALUE_COUNT} values"
        ));
    }
    let expected_count = row_count * value_count;
    if let Some(count) = inline_count
        && count != expected_count
    {
        let help = if count < expected_count { "; if the rows are truncated, set \"first\"" } else { "" };
        return Err(format!(
            "expected {expected_count} values for shape [{row_count}, {value_count}], found {count}{help}"
        ));
    }
    Ok(())
}

/// Parses a `"chk"` code of the older dialect, whose numbering assumes a model of 24 layers.
fn parse_checkpoint_code(code: &str) -> Option<Checkpoint> {
    Some(match code.strip_prefix('C')?.parse().ok()? {
        0 => Checkpoint::Embedding,
        1 => Checkpoint::Layer(0, Stage::Out),
        layer @ (5 | 10 | 23) => Checkpoint::Layer(layer, Stage::Out),
        24 => Checkpoint::OutputNorm,
        25 => Checkpoint::Logits,
        _ => return None,
    })
}
