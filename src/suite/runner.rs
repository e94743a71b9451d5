//! Runs each case in a child process, so that a crash or a hang affects only that case.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf, absolute};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tempfile::TempDir;

use super::{Case, CaseCommand, CaseResult, CaseStatus, SuiteResult};
use crate::source::synth::SHARED_DIRECTORY_VARIABLE;
use crate::system::interrupt::{InterruptGuard, check_interrupt};
use crate::system::process::run_command;
use crate::system::progress;
use crate::system::temporary::replace_file;
use crate::trace::get_side_file_path;

/// The file in a case's temporary directory that receives the output of its child process.
const LOG_FILE_NAME: &str = "log";
/// The terminal report is the last output of a case, and is shorter than this.
const MAX_OUTPUT_LINE_COUNT: usize = 60;

pub struct SuiteRunner {
    /// The directory of the suite file, as the user named it. `None` is the current directory.
    suite_directory: Option<PathBuf>,
    updates_baselines: bool,
    /// Contains the synthetic models, and the temporary directory of each case.
    temporary_directory: TempDir,
    _guard: InterruptGuard,
}

impl SuiteRunner {
    pub fn new(suite_path: &Path, updates_baselines: bool) -> Result<Self> {
        let guard = InterruptGuard::new();
        let current_directory = env::current_dir()?.canonicalize()?;
        let suite_directory = suite_path.parent().filter(|parent| {
            !parent.as_os_str().is_empty() && !parent.canonicalize().is_ok_and(|parent| parent == current_directory)
        });
        Ok(Self {
            suite_directory: suite_directory.map(Into::into),
            updates_baselines,
            temporary_directory: tempfile::tempdir().context("cannot create a temporary directory")?,
            _guard: guard,
        })
    }

    /// The failure of a case is part of the result. An interrupt is an error.
    pub fn run_cases(&self, cases: &[Case]) -> Result<SuiteResult> {
        let progress_bar = progress::start_bar("running the suite", cases.len());
        let cases = progress_bar.wrap_iter(cases.iter()).map(|case| self.run_case(case)).collect::<Result<_>>()?;
        Ok(SuiteResult { cases })
    }

    fn run_case(&self, case: &Case) -> Result<CaseResult> {
        let start_time = Instant::now();
        let case_directory = tempfile::tempdir_in(absolute(self.temporary_directory.path())?)?;
        let directory = case_directory.path();
        let report = if !case.has_baseline() {
            self.run_compare(case, &case.reference, directory)
        } else if self.updates_baselines {
            self.update_baseline(case, directory)
        } else {
            self.compare_with_stored_baseline(case, directory)
        };
        check_interrupt()?;
        Ok(CaseResult {
            name: case.format_name(),
            command: CaseCommand {
                working_directory: self.suite_directory.clone(),
                invocations: self.list_invocations(case),
            },
            duration: start_time.elapsed(),
            output_lines: read_output_lines(directory),
            report,
        })
    }

    /// Lists the arguments of the invocations that repeat `case`.
    fn list_invocations(&self, case: &Case) -> Vec<Vec<String>> {
        if !case.has_baseline() {
            vec![case.list_compare_arguments(&case.reference)]
        } else if self.updates_baselines {
            // This is not the stored baseline, which only a passing case may replace.
            let new_path = format!("{}.new.jsonl", case.format_baseline_stem());
            vec![case.list_record_arguments(&new_path), case.list_compare_arguments(&new_path)]
        } else {
            vec![case.list_compare_arguments(&case.get_baseline_path())]
        }
    }

    /// Converts a path that is relative to the suite file to one that is relative to the current directory.
    fn resolve_path(&self, path: &str) -> PathBuf {
        self.suite_directory.as_ref().map_or_else(|| path.into(), |directory| directory.join(path))
    }

    fn compare_with_stored_baseline(&self, case: &Case, case_directory: &Path) -> Result<Value> {
        let baseline_path = case.get_baseline_path();
        let resolved_path = self.resolve_path(&baseline_path);
        ensure!(
            resolved_path.exists(),
            "{} does not exist; record it with --update-baselines",
            resolved_path.display()
        );
        self.run_compare(case, &baseline_path, case_directory)
    }

    /// Records a new baseline and compares the candidate with it, which replays the candidate. Only a pass stores it.
    fn update_baseline(&self, case: &Case, case_directory: &Path) -> Result<Value> {
        let new_path = case_directory.join("baseline.jsonl");
        self.run_child(case, &case.list_record_arguments(&new_path.to_string_lossy()), case_directory)?;
        let report = self.run_compare(case, &new_path.to_string_lossy(), case_directory)?;
        if CaseStatus::from_report(&report) == CaseStatus::Pass {
            let stored_path = self.resolve_path(&case.get_baseline_path());
            copy_trace(&new_path, &stored_path).with_context(|| format!("cannot write {}", stored_path.display()))?;
        }
        Ok(report)
    }

    /// Runs `compare`, and returns its JSON report.
    fn run_compare(&self, case: &Case, reference: &str, case_directory: &Path) -> Result<Value> {
        let report_path = case_directory.join("report.json");
        self.run_child(
            case,
            &case.list_reporting_arguments(reference, &report_path.to_string_lossy()),
            case_directory,
        )?;
        Ok(serde_json::from_slice(&fs::read(report_path)?)?)
    }

    /// Runs this program with `arguments`. The exit status of any verdict is a success.
    fn run_child(&self, case: &Case, arguments: &[String], case_directory: &Path) -> Result<()> {
        let log_file = File::create(case_directory.join(LOG_FILE_NAME))?;
        let mut command = Command::new(env::current_exe()?);
        command
            .args(arguments)
            // A child that is killed cannot remove its temporary files.
            .env("TMPDIR", case_directory)
            .env(SHARED_DIRECTORY_VARIABLE, absolute(self.temporary_directory.path())?)
            .stdout(log_file.try_clone()?)
            .stderr(log_file);
        if let Some(suite_directory) = &self.suite_directory {
            command.current_dir(suite_directory);
        }
        let Some(status) = run_command(&mut command, Some(case.timeout))? else {
            bail!("timed out after {} s", case.timeout.as_secs());
        };
        if matches!(status.code(), Some(0 | 1 | 3)) {
            return Ok(());
        }
        match read_output_lines(case_directory).last().and_then(|line| line.strip_prefix("error: ")) {
            Some(message) => bail!("{message}"),
            None => bail!("the process failed ({status})"),
        }
    }
}

/// Reads the last lines of a case's log.
fn read_output_lines(case_directory: &Path) -> Vec<String> {
    let bytes = fs::read(case_directory.join(LOG_FILE_NAME)).unwrap_or_default();
    let log = String::from_utf8_lossy(&bytes);
    // A child reports the signal that stops it at the timeout as an interrupt.
    let is_interrupt_error = |line: &str| line.starts_with("error: ") && line.ends_with(": interrupted");
    let lines: Vec<_> = log.lines().filter(|line| !is_interrupt_error(line)).collect();
    lines[lines.len().saturating_sub(MAX_OUTPUT_LINE_COUNT)..].iter().map(ToString::to_string).collect()
}

/// Copies a trace and its side file. Neither destination is replaced until both copies are complete.
fn copy_trace(source_path: &Path, destination_path: &Path) -> Result<()> {
    fs::create_dir_all(destination_path.with_file_name(""))?;
    replace_file(destination_path, |trace_copy_path| {
        fs::copy(source_path, trace_copy_path)?;
        replace_file(&get_side_file_path(destination_path), |side_copy_path| {
            fs::copy(get_side_file_path(source_path), side_copy_path)?;
            Ok(())
        })
    })
}
