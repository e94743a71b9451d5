//! The report for a pull request or a job summary.

use std::io::{self, Write};

use itertools::Itertools;

use super::messages::{format_headline, list_context_lines, list_verdict_lines};
use super::table::Table;
use super::{Report, escape_invisible};

pub fn write_markdown(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "### {}\n", escape_markdown(&format_headline(report)))?;
    list_verdict_lines(report).iter().try_for_each(|line| writeln!(out, "{}\n", escape_markdown(line)))?;
    if let Some(table) = Table::from_result(&report.result) {
        writeln!(out, "| {} |\n|---|--:|--:|--:|---|", table.headings.join(" | "))?;
        for row in &table.rows {
            writeln!(out, "| {} |", row.iter().map(|cell| escape_markdown(cell)).join(" | "))?;
        }
        writeln!(out, "\n{}\n", table.legend)?;
    }
    list_context_lines(report).iter().try_for_each(|line| writeln!(out, "- {}", escape_markdown(line)))?;
    writeln!(out, "\nTo repeat this run:\n\n{}", format_code_block("bash", &report.command))
}

/// Escapes `text`, which must not start a line, so that it renders as itself: with no markup, link or mention.
///
/// Sites create links and mentions after they resolve backslash escapes, so a word that could become one is a code span.
pub(super) fn escape_markdown(text: &str) -> String {
    // These are never inside a code span, where they could end it or its table cell.
    let is_separator = |character: char| character.is_whitespace() || "`|<>&\\".contains(character);
    let mut escaped = String::new();
    for (is_separator, characters) in &escape_invisible(text).chars().chunk_by(|&character| is_separator(character)) {
        let word = String::from_iter(characters);
        if !is_separator && ["@", "#", "://", "www."].iter().any(|trigger| word.to_lowercase().contains(trigger)) {
            escaped += &format!("`{word}`");
            continue;
        }
        for character in word.chars() {
            match character {
                '&' => escaped += "&amp;",
                '<' => escaped += "&lt;",
                '>' => escaped += "&gt;",
                '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '$' => escaped.extend(['\\', character]),
                _ => escaped.push(character),
            }
        }
    }
    escaped
}

/// Encloses `text` in a fence that is longer than any run of backticks in it.
pub(super) fn format_code_block(language: &str, text: &str) -> String {
    let longest_run = text.split(|character| character != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_run.max(2) + 1);
    format!("{fence}{language}\n{}\n{fence}", text.lines().map(escape_invisible).join("\n"))
}
