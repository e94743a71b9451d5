//! The results of a suite.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;
use strum::Display;

/// In ascending order of severity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Display, Serialize)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "UPPERCASE")]
pub enum CaseStatus {
    #[default]
    Pass,
    Inconclusive,
    Diverged,
    Error,
}

impl CaseStatus {
    /// Returns the verdict in the JSON report of `compare`.
    pub(super) fn from_report(report: &Value) -> Self {
        match report["verdict"].as_str() {
            Some("pass") => Self::Pass,
            Some("diverged") => Self::Diverged,
            _ => Self::Inconclusive,
        }
    }
}

/// The invocations of this program that repeat a case. They contain no temporary paths.
pub struct CaseCommand {
    /// The directory to run them in, unless it is the current directory.
    pub working_directory: Option<PathBuf>,
    /// The arguments of each invocation, in order.
    pub invocations: Vec<Vec<String>>,
}

pub struct CaseResult {
    pub name: String,
    pub command: CaseCommand,
    pub duration: Duration,
    /// The last lines of the standard output and standard error of its last process.
    pub output_lines: Vec<String>,
    /// The JSON report of its `compare`, or the error that prevented a verdict.
    pub report: Result<Value>,
}

impl CaseResult {
    pub fn get_status(&self) -> CaseStatus {
        self.report.as_ref().map_or(CaseStatus::Error, CaseStatus::from_report)
    }
}

pub struct SuiteResult {
    pub cases: Vec<CaseResult>,
}

impl SuiteResult {
    /// Returns the most severe status of any case.
    pub fn get_status(&self) -> CaseStatus {
        self.cases.iter().map(CaseResult::get_status).max().unwrap_or_default()
    }
}
