//! Formats and parses the inline values of a record, and infers their print precision.

use serde::{Serialize, Serializer};

use super::fields::format_excerpt;

/// An f32 value. NaN and the infinities are serialized as strings.
#[cfg_attr(feature = "harness", derive(schemars::JsonSchema), schemars(extend("type" = ["number", "string", "null"])))]
pub struct Number(pub f32);

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            value if value.is_finite() => serializer.serialize_f32(value),
            f32::INFINITY => serializer.serialize_str("inf"),
            f32::NEG_INFINITY => serializer.serialize_str("-inf"),
            _ => serializer.serialize_str("nan"),
        }
    }
}

fn is_padding(byte: &u8) -> bool {
    matches!(byte, b'[' | b']' | b'"') || byte.is_ascii_whitespace()
}

fn trim_leading_padding(text: &[u8]) -> &[u8] {
    &text[text.iter().take_while(|byte| is_padding(byte)).count()..]
}

fn trim_padding(text: &[u8]) -> &[u8] {
    let text = trim_leading_padding(text);
    &text[..text.len() - text.iter().rev().take_while(|byte| is_padding(byte)).count()]
}

/// Returns the items of a flat or nested `array`, without the outer brackets or a trailing comma.
pub fn strip_brackets(array: &[u8]) -> &[u8] {
    let items = trim_padding(array);
    items.strip_suffix(b",").unwrap_or(items)
}

pub fn count_items(items: &[u8]) -> usize {
    if items.is_empty() { 0 } else { memchr::memchr_iter(b',', items).count() + 1 }
}

/// Parses the first `count` comma-separated values of `items`.
pub fn parse_items(items: &[u8], count: usize) -> Result<Vec<f32>, String> {
    let mut values = Vec::with_capacity(count);
    let mut remaining = items;
    while values.len() < count {
        remaining = trim_leading_padding(remaining);
        let (value, length) = match fast_float2::parse_partial(remaining) {
            Ok((value, length)) if remaining.get(length) == Some(&b',') => (value, length),
            _ => {
                let length = memchr::memchr(b',', remaining).unwrap_or(remaining.len());
                let item = trim_padding(&remaining[..length]);
                let value = parse_item(item).ok_or_else(|| {
                    format!("value {} is {}, which is not a number", values.len(), format_excerpt(item))
                })?;
                (value, length)
            }
        };
        values.push(value);
        remaining = remaining.get(length + 1..).unwrap_or_default();
    }
    Ok(values)
}

/// Parses a float. Also accepts `null` from serde_json, and `-nan(ind)`, `1.#INF` and `1.#QNAN` from C on Windows.
fn parse_item(item: &[u8]) -> Option<f32> {
    fast_float2::parse(item).ok().or_else(|| {
        let (sign, unsigned) = item.strip_prefix(b"-").map_or((1.0, item), |unsigned| (-1.0, unsigned));
        let lowercase = unsigned.to_ascii_lowercase();
        let is_nan = lowercase == b"null"
            || ["nan(", "1.#qnan", "1.#snan", "1.#ind"].iter().any(|prefix| lowercase.starts_with(prefix.as_bytes()));
        if is_nan { Some(f32::NAN) } else { lowercase.starts_with(b"1.#inf").then_some(sign * f32::INFINITY) }
    })
}

/// Bounds on the error from printing a record's values in decimal. The default is zero error.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PrintPrecision {
    /// The maximum absolute error with a fixed number of decimals, as with `%.6f`.
    pub absolute: f64,
    /// The maximum relative error with a fixed number of significant digits, as with `%g`.
    pub relative: f64,
}

impl PrintPrecision {
    /// Infers the precision from the longest of the first `SAMPLE_COUNT` items, since many formats drop trailing zeros.
    pub(super) fn from_items(items: &[u8]) -> Self {
        const SAMPLE_COUNT: usize = 64;
        // Values such as 0 and 1 do not reveal the format, so assume at least 2 decimals and 3 significant digits.
        let mut decimal_count = 2;
        let mut digit_count = 3;
        for item in items.split(|&byte| byte == b',').take(SAMPLE_COUNT) {
            let mut parts = trim_padding(item).split(|byte| matches!(byte, b'e' | b'E'));
            let mantissa = parts.next().unwrap_or_default();
            let exponent = parts.next().and_then(|text| str::from_utf8(text).ok()?.parse::<i16>().ok()).unwrap_or(0);
            let fraction_length = mantissa.iter().skip_while(|&&byte| byte != b'.').skip(1).count();
            let significant_digits =
                mantissa.iter().filter(|byte| byte.is_ascii_digit()).skip_while(|&&byte| byte == b'0');
            decimal_count = decimal_count.max(fraction_length as i32 - i32::from(exponent));
            digit_count = digit_count.max(significant_digits.count() as i32);
        }
        Self { absolute: 0.5 * 10f64.powi(-decimal_count), relative: 0.5 * 10f64.powi(1 - digit_count) }
    }

    /// Returns the larger of each error bound.
    pub fn max(self, other: Self) -> Self {
        Self { absolute: self.absolute.max(other.absolute), relative: self.relative.max(other.relative) }
    }

    /// Returns the maximum absolute error from printing `value`.
    pub fn get_max_error(self, value: f64) -> f64 {
        self.absolute.max(self.relative * value.abs())
    }
}
