//! Splits a JSON object into its top-level fields without parsing their values.
//!
//! A standard JSON parser would reject the bare `nan` that `printf` writes, and would parse megabytes of values that
//! may never be read.

use memchr::{memchr2, memchr3};
use serde::de::DeserializeOwned;

use super::limits;

/// The reason that a text is not a JSON object.
#[derive(Debug, PartialEq)]
pub enum SyntaxError {
    /// The text ends before the closing brace.
    Unclosed,
    /// The byte at this offset is invalid.
    UnexpectedByte(usize),
    /// The nesting depth exceeds `MAX_NESTING_DEPTH` at this offset.
    TooDeep(usize),
}

/// The keys of an object, each with the text of its value.
pub struct Fields<'a> {
    pub pairs: Vec<(&'a [u8], &'a [u8])>,
    /// The object's length in bytes.
    pub length: usize,
}

impl<'a> Fields<'a> {
    /// Splits the object at the start of `text`.
    pub fn split_object(text: &'a [u8]) -> Result<Self, SyntaxError> {
        let mut cursor = Cursor { text, offset: 0 };
        let mut pairs = Vec::with_capacity(8);
        cursor.expect_byte(b'{')?;
        while cursor.peek_byte()? != b'}' {
            let start = cursor.expect_byte(b'"')?;
            cursor.skip_string()?;
            let key = &text[start + 1..cursor.offset - 1];
            cursor.expect_byte(b':')?;
            pairs.push((key, cursor.read_value()?));
            if cursor.peek_byte()? != b'}' {
                cursor.expect_byte(b',')?;
            }
        }
        Ok(Self { pairs, length: cursor.offset + 1 })
    }

    pub fn get_raw(&self, key: &str) -> Option<&'a [u8]> {
        self.pairs.iter().find(|(name, _)| *name == key.as_bytes()).map(|(_, value)| *value)
    }

    /// Returns whether `key` is present and not null.
    pub fn has_value(&self, key: &str) -> bool {
        self.get_raw(key).is_some_and(|value| value != b"null")
    }

    /// Parses the value of `key`, or returns `None` if it is absent or null. `expected` describes a valid value in the
    /// error message.
    pub fn parse_value<T: DeserializeOwned>(&self, key: &str, expected: &str) -> Result<Option<T>, String> {
        let Some(text) = self.get_raw(key) else { return Ok(None) };
        serde_json::from_slice(text).map_err(|_| format!("\"{key}\" must be {expected}, not {}", format_excerpt(text)))
    }
}

/// Returns a quoted prefix of `text` for an error message.
pub fn format_excerpt(text: &[u8]) -> String {
    const MAX_EXCERPT_BYTES: usize = 40;
    let prefix = String::from_utf8_lossy(&text[..text.len().min(MAX_EXCERPT_BYTES)]);
    format!("`{prefix}{}`", if text.len() > MAX_EXCERPT_BYTES { "..." } else { "" })
}

struct Cursor<'a> {
    text: &'a [u8],
    offset: usize,
}

impl<'a> Cursor<'a> {
    fn get_remaining(&self) -> &'a [u8] {
        self.text.get(self.offset..).unwrap_or_default()
    }

    /// Skips whitespace, and returns the next byte without consuming it.
    fn peek_byte(&mut self) -> Result<u8, SyntaxError> {
        self.offset +=
            self.get_remaining().iter().position(|byte| !byte.is_ascii_whitespace()).ok_or(SyntaxError::Unclosed)?;
        Ok(self.text[self.offset])
    }

    /// Consumes `byte`, and returns its offset.
    fn expect_byte(&mut self, byte: u8) -> Result<usize, SyntaxError> {
        if self.peek_byte()? != byte {
            return Err(SyntaxError::UnexpectedByte(self.offset));
        }
        self.offset += 1;
        Ok(self.offset - 1)
    }

    /// Consumes the remaining text up to and including `match_index`, and returns the byte at that index.
    fn consume_through(&mut self, match_index: Option<usize>) -> Result<u8, SyntaxError> {
        self.offset += match_index.ok_or(SyntaxError::Unclosed)? + 1;
        Ok(self.text[self.offset - 1])
    }

    fn skip_string(&mut self) -> Result<(), SyntaxError> {
        while self.consume_through(memchr2(b'"', b'\\', self.get_remaining()))? == b'\\' {
            self.offset += 1;
        }
        Ok(())
    }

    fn skip_nested(&mut self, open: u8, close: u8) -> Result<(), SyntaxError> {
        let mut depth = 1usize;
        while depth > 0 {
            match self.consume_through(memchr3(open, close, b'"', self.get_remaining()))? {
                b'"' => self.skip_string()?,
                byte if byte == open && depth == limits::MAX_NESTING_DEPTH => {
                    return Err(SyntaxError::TooDeep(self.offset));
                }
                byte if byte == open => depth += 1,
                _ => depth -= 1,
            }
        }
        Ok(())
    }

    fn read_value(&mut self) -> Result<&'a [u8], SyntaxError> {
        let first_byte = self.peek_byte()?;
        let start = self.offset;
        self.offset += 1;
        match first_byte {
            b'"' => self.skip_string()?,
            b'[' => self.skip_nested(b'[', b']')?,
            b'{' => self.skip_nested(b'{', b'}')?,
            b',' | b'}' => return Err(SyntaxError::UnexpectedByte(start)),
            _ => self.offset += memchr2(b',', b'}', self.get_remaining()).ok_or(SyntaxError::Unclosed)?,
        }
        Ok(self.text[start..self.offset].trim_ascii_end())
    }
}
