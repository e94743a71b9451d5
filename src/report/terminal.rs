//! The report for a terminal: the verdict first, and about one screen in all.

use std::io::{self, Write};

use super::messages::{format_headline, list_context_lines, list_verdict_lines};
use super::table::Table;
use super::{Report, escape_invisible};

pub fn write_terminal(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{}", escape_invisible(&format_headline(report)))?;
    let table_lines = Table::from_result(&report.result).map(format_table).unwrap_or_default();
    let mut context_lines = list_context_lines(report);
    context_lines.push(format!("Command: {}", report.command));
    for paragraph in [list_verdict_lines(report), table_lines, context_lines].iter().filter(|lines| !lines.is_empty()) {
        writeln!(out)?;
        paragraph.iter().try_for_each(|line| writeln!(out, "  {}", escape_invisible(line.trim_end())))?;
    }
    Ok(())
}

fn format_table(table: Table) -> Vec<String> {
    let rows = [table.headings.map(String::from)].into_iter().chain(table.rows);
    let name_width = rows.clone().map(|[name, ..]| name.len()).max().unwrap_or(0);
    let lines = rows.map(|[name, difference, third, fourth, status]| {
        format!("{name:<name_width$}{difference:>16}{third:>14}{fourth:>12}   {status}")
    });
    lines.chain([table.legend.into()]).collect()
}
