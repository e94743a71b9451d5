//! Functions for parsing arguments, which both command lines and `synth:` model names have.

use anyhow::{Error, anyhow};
use clap::builder::RangedU64ValueParser;
use itertools::Itertools;

/// Returns a parser of integers from 1 to `max_count`.
pub fn create_count_parser(max_count: u32) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u64::from(max_count))
}

/// Converts the first paragraph of a clap error to one line. The other paragraphs describe the usage of a command line.
pub fn summarize_parse_error(error: clap::Error) -> Error {
    let message = error.to_string();
    let first_paragraph = message.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
    anyhow!(first_paragraph.map(str::trim).join(" "))
}
