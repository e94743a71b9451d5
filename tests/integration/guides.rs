//! The commands in the guides to recording an engine: `docs/c.md`, `docs/rust.md` and `docs/python.md`.

use std::fs;

use crate::common::TestDirectory;

/// Runs the `sh` blocks of the guide at `path` in an empty directory, after the shell commands `setup`.
///
/// The comment on each `compare` line is a comma-separated list of strings that its output must contain.
fn run_guide(path: &str, setup: &str) {
    let markdown = fs::read_to_string(path).unwrap();
    let lines: Vec<_> =
        markdown.split("```sh\n").skip(1).flat_map(|block| block.split("```").next().unwrap().lines()).collect();
    let is_compare = |line: &str| line.contains("llama-parity compare");
    let mut script = format!("set -e\n{setup}\n");
    for line in &lines {
        if is_compare(line) {
            script += &format!("echo REPORT_START; {{ {line}\n}} || [ $? = 1 ]\n");
        } else {
            script += &format!("{line}\n");
        }
    }
    let stdout = TestDirectory::new().run_shell_checked(&script);
    let compare_lines: Vec<_> = lines.iter().filter(|line| is_compare(line)).collect();
    let reports: Vec<_> = stdout.split("REPORT_START\n").skip(1).collect();
    assert_eq!(compare_lines.len(), 2);
    assert_eq!(reports.len(), 2);
    for (line, report) in compare_lines.iter().zip(reports) {
        let (_, comment) = line.split_once("# ").unwrap();
        assert!(comment.split(", ").all(|expected| report.contains(expected)), "{line}\n{report}");
    }
}

#[test]
fn c_guide_gives_its_documented_verdicts() {
    run_guide("docs/c.md", "");
}

#[test]
#[ignore = "downloads and builds crates"]
fn rust_guide_gives_its_documented_verdicts() {
    // A persistent target directory keeps the compiled dependencies between runs.
    let target_directory = concat!(env!("CARGO_TARGET_TMPDIR"), "/rust-guide");
    run_guide("docs/rust.md", &format!("export CARGO_TARGET_DIR='{target_directory}' CARGO_PROFILE_DEV_DEBUG=false"));
}

#[test]
#[ignore = "downloads packages"]
fn python_guide_gives_its_documented_verdicts() {
    run_guide("docs/python.md", "");
}
