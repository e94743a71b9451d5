//! The options that select the reports of a comparison.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::report::{self, Report, ReportOutputs, ReportWriter};
use crate::source::Source;
use crate::trace::get_side_file_path;

#[derive(Args)]
#[command(next_help_heading = "Reports (PATH is a file, or - for standard output)")]
pub struct ReportOptions {
    /// Write the complete result as JSON
    #[arg(long, value_name = "PATH")]
    json: Option<PathBuf>,
    /// Write CSV, with one row per checkpoint
    #[arg(long, value_name = "PATH")]
    csv: Option<PathBuf>,
    /// Write one CSV row per checkpoint and position
    #[arg(long, requires = "csv")]
    by_position: bool,
    /// Write Markdown, for a pull request or a job summary
    #[arg(long, value_name = "PATH")]
    markdown: Option<PathBuf>,
    /// Write JUnit XML, with one test per checkpoint
    #[arg(long, value_name = "PATH")]
    junit: Option<PathBuf>,
    /// Write a self-contained HTML page with charts
    #[arg(long, value_name = "PATH")]
    html: Option<PathBuf>,
}

impl ReportOptions {
    fn list_outputs(&self) -> ReportOutputs<'_, Report> {
        let csv_writer: ReportWriter<Report> =
            if self.by_position { report::write_csv_by_position } else { report::write_csv };
        ReportOutputs::new([
            (&self.csv, csv_writer),
            (&self.json, report::write_json),
            (&self.markdown, report::write_markdown),
            (&self.junit, report::write_junit),
            (&self.html, report::write_html),
        ])
    }

    pub fn has_html(&self) -> bool {
        self.html.is_some()
    }

    /// Checks that each report can be written, and would not overwrite the side file of a trace in `sources`.
    pub fn check_paths(&self, sources: &[Source]) -> Result<()> {
        let side_file_paths = sources.iter().filter_map(|source| match source {
            Source::Trace(path) => Some(get_side_file_path(path)),
            _ => None,
        });
        self.list_outputs().check_paths(&Vec::from_iter(side_file_paths))
    }

    pub fn write_reports(&self, report: &Report) -> Result<()> {
        self.list_outputs().write_all(report, report::write_terminal)
    }
}
