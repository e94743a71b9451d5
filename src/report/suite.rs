//! The reports of a suite: one row for each case, and the output and command of each case that failed.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::iter;
use std::path::Path;

use itertools::Itertools;
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus};
use serde::Serialize;
use serde_json::Value;

use super::json::write_pretty_json;
use super::junit::write_test_suite;
use super::markdown::{escape_markdown, format_code_block};
use super::text::{escape_invisible, format_count, quote_command};
use crate::suite::{CaseCommand, CaseResult, CaseStatus, SuiteResult};
use crate::trace::FORMAT_VERSION;

#[derive(Serialize)]
struct SuiteJson<'a> {
    parity: u32,
    status: CaseStatus,
    cases: Vec<CaseJson<'a>>,
}

#[derive(Serialize)]
struct CaseJson<'a> {
    name: &'a str,
    status: CaseStatus,
    seconds: f64,
    summary: String,
    command: String,
    report: Option<Value>,
}

/// Writes the output of the failed cases first, so that the table is at the end of a CI log.
pub fn write_terminal(result: &SuiteResult, out: &mut dyn Write) -> io::Result<()> {
    for case in iter_failed_cases(result) {
        writeln!(out, "== {}\n{}\n", escape_invisible(&case.name), format_failure_details(case))?;
    }
    let name_width = result.cases.iter().map(|case| escape_invisible(&case.name).chars().count()).max().unwrap_or(0);
    for case in &result.cases {
        let line = format!(
            "{:<12} {:>6.1} s  {:<name_width$}  {}",
            case.get_status(),
            case.duration.as_secs_f64(),
            escape_invisible(&case.name),
            escape_invisible(&summarize_case(case))
        );
        writeln!(out, "{}", line.trim_end())?;
    }
    writeln!(out, "\n{}", format_headline(result))?;
    if let Some(line) = describe_common_coverage_gaps(result) {
        writeln!(out, "{line}")?;
    }
    Ok(())
}

pub fn write_markdown(result: &SuiteResult, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "### {}\n\n| status | case | seconds | summary |\n|---|---|--:|---|", format_headline(result))?;
    for case in &result.cases {
        writeln!(
            out,
            "| {} | {} | {:.1} | {} |",
            case.get_status(),
            escape_markdown(&case.name),
            case.duration.as_secs_f64(),
            escape_markdown(&summarize_case(case))
        )?;
    }
    if let Some(line) = describe_common_coverage_gaps(result) {
        writeln!(out, "\n{line}")?;
    }
    for case in iter_failed_cases(result) {
        writeln!(out, "\n**{}**", escape_markdown(&case.name))?;
        let output = iter_output_lines(case).join("\n");
        if !output.is_empty() {
            writeln!(out, "\n{}", format_code_block("text", &output))?;
        }
        writeln!(out, "\nTo repeat this case:\n\n{}", format_code_block("bash", &format_command(&case.command)))?;
    }
    Ok(())
}

pub fn write_junit(result: &SuiteResult, out: &mut dyn Write) -> io::Result<()> {
    let tests = result.cases.iter().map(|case| {
        let mut status = match case.get_status() {
            CaseStatus::Pass => TestCaseStatus::success(),
            CaseStatus::Diverged => TestCaseStatus::non_success(NonSuccessKind::Failure),
            CaseStatus::Inconclusive | CaseStatus::Error => TestCaseStatus::non_success(NonSuccessKind::Error),
        };
        status.set_message(escape_invisible(&summarize_case(case))).set_description(format_failure_details(case));
        let mut test = TestCase::new(escape_invisible(&case.name), status);
        test.set_time(case.duration);
        test
    });
    write_test_suite("suite", tests, out)
}

pub fn write_json(result: &SuiteResult, out: &mut dyn Write) -> io::Result<()> {
    let cases = result.cases.iter().map(|case| {
        let command = format_command(&case.command);
        let mut report = case.report.as_ref().ok().cloned();
        // The child's own command lacks the directory, and with `--update-baselines` names a temporary file.
        if let Some(report_command) = report.as_mut().and_then(|report| report.get_mut("command")) {
            *report_command = command.as_str().into();
        }
        CaseJson {
            name: &case.name,
            status: case.get_status(),
            seconds: case.duration.as_secs_f64(),
            summary: summarize_case(case),
            command,
            report,
        }
    });
    write_pretty_json(&SuiteJson { parity: FORMAT_VERSION, status: result.get_status(), cases: cases.collect() }, out)
}

fn iter_failed_cases(result: &SuiteResult) -> impl Iterator<Item = &CaseResult> {
    result.cases.iter().filter(|case| case.get_status() != CaseStatus::Pass)
}

fn format_headline(result: &SuiteResult) -> String {
    let passed_count = result.cases.len() - iter_failed_cases(result).count();
    format!("{}  {passed_count} of {} passed", result.get_status(), format_count(result.cases.len(), "case"))
}

/// Returns one line: the error, the first divergence, or else the warnings and notes.
fn summarize_case(case: &CaseResult) -> String {
    let report = match &case.report {
        Ok(report) => report,
        Err(error) => return format!("{error:#}"),
    };
    let divergence = &report["first_divergence"];
    match [&divergence["checkpoint"], &divergence["cause"]["id"], &divergence["side"]].map(Value::as_str) {
        [Some(checkpoint), Some(cause), Some(side)] => format!("{checkpoint}: {cause} (side: {side})"),
        _ => iter_strings(&report["doubts"]).chain(iter_strings(&report["notes"])).join(" "),
    }
}

/// Describes the code paths that no case with a verdict exercised.
fn describe_common_coverage_gaps(result: &SuiteResult) -> Option<String> {
    let gap_lists: Vec<_> =
        result.cases.iter().flat_map(|case| &case.report).map(|report| &report["not_exercised"]).collect();
    let (first_list, other_lists) = gap_lists.split_first()?;
    let is_common = |gap: &&str| other_lists.iter().all(|list| iter_strings(list).contains(gap));
    let common_gaps = iter_strings(first_list).filter(is_common).join("; ");
    (!common_gaps.is_empty()).then(|| format!("Not exercised by any case: {common_gaps}."))
}

fn iter_strings(array: &Value) -> impl Iterator<Item = &str> {
    array.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// Iterates over the output of `case` without the last line of its terminal report, which the case's command replaces.
fn iter_output_lines(case: &CaseResult) -> impl Iterator<Item = &String> {
    case.output_lines.iter().filter(|line| !line.starts_with("  Command: llama-parity "))
}

/// Returns the output of `case`, followed by its command.
fn format_failure_details(case: &CaseResult) -> String {
    let command_line = format!("  Command: {}", format_command(&case.command));
    iter_output_lines(case).map(|line| escape_invisible(line)).chain([command_line]).join("\n")
}

/// Formats a shell command. It changes directory in a subshell, so that several can be pasted into one shell.
fn format_command(command: &CaseCommand) -> String {
    let quote_invocation =
        |arguments: &Vec<String>| quote_command(iter::once("llama-parity").chain(arguments.iter().map(String::as_str)));
    let invocations = command.invocations.iter().map(quote_invocation).join(" && ");
    let Some(directory) = &command.working_directory else { return invocations };
    // `cd` would parse a leading hyphen as an option.
    let starts_with_hyphen = directory.as_os_str().as_encoded_bytes().starts_with(b"-");
    let directory = if starts_with_hyphen { Path::new(".").join(directory) } else { directory.clone() };
    format!("({} && {invocations})", quote_command([OsStr::new("cd"), directory.as_os_str()]))
}
