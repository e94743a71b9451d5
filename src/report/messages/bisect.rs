//! Describes a bisection.

use itertools::Itertools;

use super::describe_warning;
use crate::bisect::{BisectResult, Commit, Mark, SkipReason};

fn describe_commit(commit: &Commit) -> String {
    format!("{:.12} {}", commit.hash, commit.subject)
}

/// Returns the progress line for one commit.
pub fn describe_tested_commit(commit: &Commit, mark: &Mark) -> String {
    let line = format!("{mark:<4}  {}", describe_commit(commit));
    let Mark::Skip(reason) = mark else { return line };
    let reason = match reason {
        SkipReason::Failed(error) => format!("{error:#}"),
        SkipReason::Inconclusive(warnings) => warnings.iter().map(describe_warning).join(" "),
        SkipReason::MaskedBy(subject) => format!("another fault, at {subject}, may hide the bisected one"),
        SkipReason::Unchecked(subject) => format!("{subject} was not checked"),
    };
    format!("{line} ({reason})")
}

pub fn describe_bisect_result(result: &BisectResult) -> Vec<String> {
    match &result.commits[..] {
        [commit] => vec![format!("First bad commit: {}", describe_commit(commit))],
        commits => {
            let heading =
                format!("The first bad commit is one of these {}; all but the last were skipped.", commits.len());
            [heading]
                .into_iter()
                .chain(commits.iter().map(|commit| format!("Commit {}", describe_commit(commit))))
                .collect()
        }
    }
}
