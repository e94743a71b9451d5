//! Crashes, timeouts, signals and resource limits. Each gives one message and the documented exit status, and leaks no
//! process or file.

use crate::common::{CommandOutput, TestDirectory, has_exited, wait_until};

/// Asserts exit status 2, and exactly one `error:` line, which contains `expected_message`.
#[track_caller]
fn assert_error_line(output: &CommandOutput, expected_message: &str) {
    let errors: Vec<_> = output.stderr.lines().filter(|line| line.starts_with("error: ")).collect();
    assert!(
        output.status == 2 && errors.len() == 1 && errors[0].contains(expected_message),
        "expected status 2 and {expected_message:?}, found status {}: {}",
        output.status,
        output.stderr
    );
}

#[test]
fn engine_crash_gives_a_partial_report_and_keeps_existing_outputs() {
    let directory = TestDirectory::with_model("llama");
    directory.run_checked("record rust -m model.gguf -o complete.jsonl --inline --inject rope-base@1");
    directory.write_file("report.json", "{\n}");
    let crashing_engine = "'cmd:head -36 complete.jsonl >$PARITY_TRACE; kill -SEGV $$'";
    let output = directory.run_command(&format!("compare {crashing_engine} -m model.gguf --json report.json"));
    assert_error_line(&output, "SIGSEGV");
    assert_error_line(
        &output,
        "the trace has 34 records and 0 complete forward calls, and the last record is blk.2.attn_k at position 0",
    );
    assert!(output.stderr.contains("DIVERGED  blk.1.q_rope"), "{}", output.stderr);
    assert_eq!(directory.read_text("report.json"), "{\n}");

    let initial_trace = directory.read_bytes("complete.jsonl");
    let output = directory.run_command(&format!("record {crashing_engine} -m model.gguf -o complete.jsonl"));
    assert_error_line(&output, "the last record is blk.2.attn_k");
    directory.assert_error("record cmd:true -m model.gguf -o complete.jsonl", "wrote nothing");
    assert!(directory.read_bytes("complete.jsonl") == initial_trace);
}

#[test]
fn engine_timeout_or_failure_leaks_no_process() {
    let directory = TestDirectory::with_model("llama");
    let cases = [("wait", "--timeout 1", "timed out after 1 s"), ("exit 3", "", "exit status: 3")];
    for (last_command, options, expected_message) in cases {
        let arguments = format!("compare 'cmd:sleep 600 & echo $! >pid; {last_command}' -m model.gguf {options}");
        directory.assert_error(&arguments, expected_message);
        wait_until("the engine's child process exits", || has_exited(&directory.read_text("pid")));
    }
}

/// A file size limit simulates a full disk: writes fail in the same way, with `EFBIG` instead of `ENOSPC`.
#[test]
fn full_disk_preserves_existing_files() {
    let directory = TestDirectory::with_model("llama");
    directory.run_checked("record rust -m model.gguf -o trace.jsonl");
    directory.run_checked("compare trace.jsonl trace.jsonl --html report.html");
    let read_files =
        || ["model.gguf", "trace.jsonl", "trace.jsonl.bin", "report.html"].map(|name| directory.read_bytes(name));
    let initial_contents = read_files();
    for arguments in [
        "record rust -m model.gguf -o trace.jsonl",
        "record llama.cpp -m model.gguf -o trace.jsonl",
        "compare -m model.gguf",
        "compare trace.jsonl trace.jsonl --html report.html",
        "synth llama --seed 1 -o model.gguf",
    ] {
        let script = format!("trap '' XFSZ; ulimit -f 8; CUDA_VISIBLE_DEVICES= TMPDIR=. llama-parity {arguments}");
        assert_error_line(&directory.run_shell(&script), "File too large");
        assert!(read_files() == initial_contents, "{arguments}");
        assert!(!directory.run_shell_checked("ls -A").contains(".llama-parity"), "{arguments}");
    }
}

#[test]
fn recording_larger_than_the_free_disk_space_is_rejected_before_it_starts() {
    let directory = TestDirectory::with_model("llama --layers 64 --heads 128 --ffn 8");
    let options = format!("-m model.gguf --also attn_probs --tokens {}", vec!["1"; 60_000].join(","));
    directory.assert_error(&format!("record rust -o trace.jsonl {options}"), "would require 59.");
    directory.assert_error(&format!("compare {options}"), "--detail layers, --layers, --first");
    directory.assert_error(
        "generate -m model.gguf --trace trace.jsonl --also attn_probs --tokens 1 -n 60000",
        "would require",
    );
    assert!(!directory.get_path("trace.jsonl").exists());
}

#[test]
fn closed_stdout_pipe_does_not_change_the_exit_status() {
    let directory = TestDirectory::with_model("llama");
    for (options, expected_status) in [("", 0), ("--inject rope-base", 1)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = directory.create_command(&format!("compare -m model.gguf {options}"));
        let output = CommandOutput::from_command(command.stdout(writer));
        assert_eq!(output.stderr, "");
        assert_eq!(output.status, expected_status);
    }
}

#[test]
fn signal_removes_temporary_files_and_kills_llama_cpp() {
    let directory = TestDirectory::with_model("llama --layers 8 --width 512 --ffn 4096");
    let slow_compare =
        format!("compare llama.cpp -m model.gguf --threads 1 --detail layers --tokens {}", vec!["1"; 20_000].join(","));
    let slow_synth = "synth qwen2.5-0.5b --type Q4_K_M -o large.gguf";
    for (arguments, signal, subprocess_count) in
        [(&*slow_compare, "INT", 1), (&slow_compare, "TERM", 1), (slow_synth, "INT", 0)]
    {
        let mut child = directory.create_command(arguments).env("TMPDIR", directory.get_path("")).spawn().unwrap();
        wait_until("a temporary file exists", || {
            !directory.run_shell_checked("find . -path './.llama-parity*' -type f").is_empty()
        });
        let subprocess_ids =
            directory.run_shell_checked(&format!("grep -ls '^PPid:.{}$' /proc/*/status | cut -d/ -f3", child.id()));
        assert_eq!(subprocess_ids.lines().count(), subprocess_count);
        directory.run_shell_checked(&format!("kill -{signal} {}", child.id()));
        assert_eq!(child.wait().unwrap().code(), Some(130));
        assert_eq!(directory.run_shell_checked("ls -A"), "model.gguf\n");
        wait_until("llama.cpp exits", || subprocess_ids.lines().all(has_exited));
    }
}

#[test]
fn trace_that_exceeds_a_size_limit_is_rejected() {
    let directory = TestDirectory::new();
    let format_record =
        |name: &str, fields: &str| format!("{{\"checkpoint\":\"{name}\",\"dtype\":\"f32\",{fields}}}\n");
    let large_record = format_record("embedding", "\"shape\":[4000000,1],\"offset\":0");
    let nested_values = format!("{}1{}", "[".repeat(65), "]".repeat(65));
    let cases = [
        (format_record("embedding", "\"shape\":[65536,65536],\"offset\":0"), "and 2147483648 values"),
        (
            format_record("embedding", &format!("\"shape\":[1,1],\"values\":{nested_values}")),
            "nesting depth exceeds 64",
        ),
        (format_record("blk.4000000000.out", "\"shape\":[1,1],\"values\":[1]"), "layer index exceeds 65535"),
        (format_record(&"x".repeat(2000), "\"shape\":[1,1],\"values\":[1]"), "longer than 1024 bytes"),
        (large_record.repeat(17), "67108864 rows"),
    ];
    for (text, expected_message) in cases {
        directory.write_file("trace.jsonl", text);
        directory.assert_error("show trace.jsonl", expected_message);
    }
    directory.write_file("trace.jsonl", large_record);
    directory.run_shell_checked("mkfifo trace.jsonl.bin; truncate -s 2049M long-line.jsonl");
    directory.assert_error("show trace.jsonl", "not a regular file");
    directory.assert_error("show long-line.jsonl", "the line is longer than");
}
