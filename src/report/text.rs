//! Formats numbers, lists and users' text.

use std::ffi::OsStr;
use std::fmt::Display;

use itertools::Itertools;

/// Returns whether `character` is a control character, has no width, or changes the direction of text.
fn is_invisible(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{ad}' | '\u{61c}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
        || matches!(character, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}')
}

/// Replaces invisible characters with escape sequences, so that `text` is one line that shows all that it contains.
pub fn escape_invisible(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_invisible(character) { escaped.extend(character.escape_default()) } else { escaped.push(character) }
    }
    escaped
}

/// Joins `arguments` into a shell command of one line, with no invisible characters.
pub fn quote_command(arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
    let quote_argument = |argument: &OsStr| match argument.to_str() {
        Some(text)
            if !text.contains(is_invisible)
                && let Ok(quoted) = shlex::try_quote(text) =>
        {
            quoted.into_owned()
        }
        _ => format!("$'{}'", argument.as_encoded_bytes().escape_ascii()),
    };
    arguments.into_iter().map(|argument| quote_argument(argument.as_ref())).join(" ")
}

/// Formats an error or a tolerance with two significant digits. Sentences and tables both use this.
pub fn format_error(value: f64) -> String {
    if value == 0.0 { "0".into() } else { format!("{value:.1e}") }
}

/// Formats a tensor's value with about six significant digits.
pub fn format_value(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        1e-2..1e1 => format!("{value:.6}"),
        1e1..1e5 => format!("{value:.3}"),
        _ => format!("{value:.4e}"),
    }
}

/// "1 row", "2 rows".
pub fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// "a", "a and b", "a, b and c".
pub fn format_list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    match &items[..] {
        [leading @ .., last] if !leading.is_empty() => format!("{} and {last}", leading.join(", ")),
        _ => items.concat(),
    }
}

/// "head 5", "heads 2 to 4 and 7". `indices` are in ascending order. A long list is abbreviated.
pub fn format_indices(noun: &str, indices: &[usize]) -> String {
    const MAX_RANGE_COUNT: usize = 6;
    let ranges = indices.chunk_by(|a, b| a + 1 == *b).map(|range| match range {
        [first, .., last] => format!("{first} to {last}"),
        _ => range[0].to_string(),
    });
    let mut ranges: Vec<_> = ranges.collect();
    if ranges.len() > MAX_RANGE_COUNT {
        ranges.truncate(MAX_RANGE_COUNT - 1);
        ranges.push(format!("others, {} in total", indices.len()));
    }
    format!("{noun}{} {}", if indices.len() == 1 { "" } else { "s" }, format_list(ranges))
}
