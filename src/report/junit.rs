//! The report as JUnit XML: one test for the verdict, and one for each checkpoint.

use std::io::{self, Write};

use itertools::Itertools;
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::messages::{format_cause_line, format_headline, list_context_lines, list_verdict_lines};
use super::{Report, escape_invisible};
use crate::comparison::{CheckpointStatus, SummarySubject, Verdict};

pub fn write_junit(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let result = &report.result;
    let create_failure = || TestCaseStatus::non_success(NonSuccessKind::Failure);
    let join_lines = |lines: Vec<String>| lines.iter().map(|line| escape_invisible(line)).join("\n");
    let mut status = match result.get_verdict() {
        Verdict::Pass => TestCaseStatus::success(),
        Verdict::Diverged => create_failure(),
        Verdict::Inconclusive => TestCaseStatus::non_success(NonSuccessKind::Error),
    };
    status
        .set_message(escape_invisible(&format_headline(report)))
        .set_description(join_lines(list_verdict_lines(report)));
    let mut verdict_test = TestCase::new("verdict", status);
    verdict_test.set_system_out(format!("{}\nCommand: {}", join_lines(list_context_lines(report)), report.command));
    let checkpoint_tests = result.checkpoints.iter().map(|summary| {
        let divergence =
            result.divergences.iter().find(|&divergence| SummarySubject::from(divergence) == summary.subject);
        let (mut status, message) = match (summary.status, divergence) {
            (_, Some(divergence)) => (create_failure(), format_cause_line(divergence)),
            (CheckpointStatus::Ok, _) => (TestCaseStatus::success(), String::new()),
            (CheckpointStatus::Diverged, _) => {
                (create_failure(), "It has the same fault as an earlier checkpoint.".into())
            }
            (CheckpointStatus::Propagated, _) => {
                (TestCaseStatus::skipped(), "Its error is propagated from its inputs.".into())
            }
            (CheckpointStatus::Unchecked, _) => (TestCaseStatus::skipped(), "It was not checked.".into()),
        };
        status.set_message(escape_invisible(&message));
        TestCase::new(escape_invisible(&summary.subject.to_string()), status)
    });
    let [candidate, reference] = &result.sides;
    let suite_name = escape_invisible(&format!("{} vs {}", candidate.name, reference.name));
    write_test_suite(&suite_name, [verdict_test].into_iter().chain(checkpoint_tests), out)
}

pub(super) fn write_test_suite(
    name: &str,
    tests: impl Iterator<Item = TestCase>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut suite = TestSuite::new(name);
    suite.add_test_cases(tests.map(|mut test| {
        test.set_classname(name);
        test
    }));
    let mut document = quick_junit::Report::new("llama-parity");
    document.add_test_suite(suite);
    out.write_all(document.to_string().map_err(io::Error::other)?.as_bytes())
}
