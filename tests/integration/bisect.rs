//! `bisect`, on generated Git histories of the C example.

use std::process::Stdio;

use serde_json::Value;

use crate::common::{TestDirectory, get_cause, get_location, has_exited, wait_until};

const BUILD_OPTION: &str = "--build 'cc -O1 -pthread engine.c -o engine -lm'";

const BREAK_BUILD: &str = "echo 'not C' >>engine.c";
const FIX_BUILD: &str = "sed -i '$d' engine.c";
const CHANGE_ROUNDING: &str = "sed -i 's/float sum = 0;/double sum = 0;/' engine.c";
const ADD_GQA_FAULT: &str =
    "sed -i 's|head / (model.head_count / model.kv_head_count)|head % model.kv_head_count|' engine.c";
const FIX_GQA_FAULT: &str =
    "sed -i 's|head % model.kv_head_count|head / (model.head_count / model.kv_head_count)|' engine.c";
const ADD_ACTIVATION_FAULT: &str = "sed -i 's/i++) up.i. \\*= gate.i. \\/ (1 + expf(-gate.i.))/i++) up[i] *= layer == 2 ? fmaxf(gate[i], 0) : gate[i] \\/ (1 + expf(-gate[i]))/' engine.c";

/// Creates a repository of 20 commits, tagged `c0` to `c19`. Each of `edits` is a commit index and a shell command.
fn create_history(edits: &[(usize, &str)]) -> TestDirectory {
    let directory = TestDirectory::with_model("llama --type F32 --width 64 --ffn 64 --vocab 128");
    directory.run_shell_checked("llama-parity export c && llama-parity export c-example && git init -q -b main");
    directory.run_shell_checked(
        "git config user.name test && git config user.email test@example.com && git config commit.gpgsign false",
    );
    for index in 0..20 {
        let edit = edits.iter().find(|(edit_index, _)| *edit_index == index).map_or("true", |(_, edit)| edit);
        directory.run_shell_checked(&format!(
            "{edit}; echo {index} >count; git add engine.c *.h count; git commit -qm 'commit {index}'; git tag c{index}"
        ));
    }
    directory
}

/// Returns the JSON report and the standard error of a bisection that must find a divergence.
fn run_bisect(directory: &TestDirectory, options: &str) -> (Value, String) {
    let output = directory
        .run_command(&format!("bisect cmd:./engine -m model.gguf {BUILD_OPTION} --threads 1 {options} --json -"));
    assert_eq!(output.status, 1, "{}", output.stderr);
    (output.parse_json(), output.stderr)
}

fn get_commit_hash(directory: &TestDirectory, tag: &str) -> String {
    directory.run_shell_checked(&format!("git rev-parse {tag}")).trim().into()
}

/// Returns the state of the working tree, the index, the refs, the user's own bisection and the worktrees.
fn read_repository_state(directory: &TestDirectory) -> String {
    directory.run_shell_checked(
        "git status --short; git diff; git diff --cached; git for-each-ref; git rev-parse HEAD; git bisect log; \
         git worktree list; ls .git",
    )
}

/// Returns an edit that adds an outlier to layer 2's output at position `pos`. No cause explains it.
fn format_outlier_edit(pos: usize) -> String {
    format!("sed -i '/blk.%d.out/i if (layer == 2 \\&\\& pos == {pos}) x[{pos}] += 9;' engine.c")
}

#[test]
fn reports_the_commit_checkpoint_and_cause_without_changing_the_repository() {
    let directory = create_history(&[
        (2, CHANGE_ROUNDING),
        (4, ADD_GQA_FAULT),
        (9, BREAK_BUILD),
        (10, FIX_BUILD),
        (12, FIX_GQA_FAULT),
        (13, ADD_ACTIVATION_FAULT),
        (14, BREAK_BUILD),
        (16, FIX_BUILD),
    ]);
    // The repository has a `git bisect` in progress, staged and unstaged changes, and a hook.
    directory.run_shell_checked(
        "git bisect start c19 c5; echo staged >count; git add count; echo edited >>engine.c; \
         printf '#!/bin/sh\ntouch '$PWD/hook-output >.git/hooks/post-checkout; chmod +x .git/hooks/*",
    );
    let initial_state = read_repository_state(&directory);
    let (report, log) = run_bisect(&directory, "--good c0 --bad c19");
    assert_eq!(report["commit"], get_commit_hash(&directory, "c13"), "{log}");
    assert_eq!(get_location(&report).0, "blk.2.out");
    assert_eq!(get_cause(&report), ("activation", "candidate"));
    assert!(log.contains("the build failed") && log.contains("First bad commit: "), "{log}");
    // The good commit may have a different fault than the bisected one.
    assert_eq!(run_bisect(&directory, "--good c5 --bad c13").0["commit"], get_commit_hash(&directory, "c13"));
    assert_eq!(run_bisect(&directory, "--good c0 --bad c8").0["commit"], get_commit_hash(&directory, "c4"));
    assert_eq!(read_repository_state(&directory), initial_state);
}

#[test]
fn fault_that_both_endpoints_have_is_not_bisected() {
    let directory = create_history(&[(1, ADD_GQA_FAULT), (7, ADD_ACTIVATION_FAULT)]);
    let (report, _) = run_bisect(&directory, "--good c2");
    assert_eq!(report["commit"], get_commit_hash(&directory, "c7"));
    assert_eq!(get_cause(&report).0, "activation");
}

#[test]
fn skipped_commits_give_a_commit_range() {
    let directory = create_history(&[(5, BREAK_BUILD), (6, ADD_ACTIVATION_FAULT), (7, FIX_BUILD)]);
    let (report, log) = run_bisect(&directory, "--good c0");
    let subjects: Vec<_> = report["commits"].as_array().unwrap().iter().map(|commit| &commit["subject"]).collect();
    assert!(report["commit"].is_null(), "{log}");
    assert_eq!(subjects, ["commit 5", "commit 6", "commit 7"], "{log}");
}

#[test]
fn endpoints_are_validated_first() {
    let directory = create_history(&[(3, BREAK_BUILD), (4, FIX_BUILD), (10, ADD_ACTIVATION_FAULT)]);
    let cases = [
        ("--good c0 --bad c9", "does not diverge"),
        ("--good c11", "--good c11 also diverges at blk.2.out"),
        ("--good c3", "cannot test --good c3: the build failed"),
        ("--good c99", "c99 is not a commit"),
    ];
    for (endpoints, expected_message) in cases {
        let output = directory.run_command(&format!("bisect cmd:./engine -m model.gguf {BUILD_OPTION} {endpoints}"));
        assert!(output.status == 2 && output.stderr.contains(expected_message), "{endpoints}: {}", output.stderr);
    }
    assert_eq!(directory.run_shell_checked("git worktree list").lines().count(), 1);
}

#[test]
fn sigint_kills_the_build_and_removes_the_worktree() {
    let directory = create_history(&[(10, ADD_ACTIVATION_FAULT)]);
    directory.run_shell_checked("git bisect start; mkdir tmp");
    let initial_state = read_repository_state(&directory);
    let pid_path = directory.get_path("tmp/pid");
    let build_option = format!(
        "--build 'cc -pthread engine.c -o engine -lm; grep -qx 9 count || exit 0; sleep 600 & echo $! >{}; wait'",
        pid_path.display()
    );
    let mut command = directory.create_command(&format!("bisect cmd:./engine -m model.gguf --good c0 {build_option}"));
    let mut child = command.env("TMPDIR", directory.get_path("tmp")).stderr(Stdio::null()).spawn().unwrap();
    wait_until("the build of c9 blocks", || {
        assert_eq!(child.try_wait().unwrap(), None);
        pid_path.metadata().is_ok_and(|metadata| metadata.len() > 0)
    });
    directory.run_shell_checked(&format!("kill -INT {}", child.id()));
    assert_eq!(child.wait().unwrap().code(), Some(2));
    assert!(has_exited(&directory.read_text("tmp/pid")));
    assert_eq!(directory.run_shell_checked("rm tmp/pid; ls tmp"), "");
    assert_eq!(read_repository_state(&directory), initial_state);
}

#[test]
fn commit_in_which_the_fault_is_unobservable_is_skipped() {
    let limit_positions = "sed -i 's/pos < CONTEXT_LENGTH/pos < 10/' engine.c";
    let remove_limit = "sed -i 's/pos < 10/pos < CONTEXT_LENGTH/' engine.c";
    let directory = create_history(&[(3, &format_outlier_edit(40)), (5, limit_positions), (15, remove_limit)]);
    assert_eq!(run_bisect(&directory, "--good c0").0["commit"], get_commit_hash(&directory, "c3"));

    let remove_outlier = "sed -i '/pos == 9/d' engine.c";
    let directory =
        create_history(&[(2, &format_outlier_edit(9)), (12, remove_outlier), (14, &format_outlier_edit(40))]);
    assert_eq!(run_bisect(&directory, "--good c0").0["commit"], get_commit_hash(&directory, "c14"));
}
