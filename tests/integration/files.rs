//! Validation of the input traces, and protection of existing files from the outputs.

use serde_json::json;

use crate::common::{TestDirectory, create_logits_traces, write_logits_trace};

#[test]
fn trace_of_another_model_is_an_error() {
    let directory = TestDirectory::with_model("llama");
    directory.run_checked("synth llama --seed 1 -o other.gguf");
    directory.run_checked("record rust -m model.gguf -o trace.jsonl");
    directory.run_checked("record rust -m other.gguf -o other.jsonl");
    directory.assert_error("compare trace.jsonl -m other.gguf", "trace.jsonl:1: model_hash mismatch");
    directory.assert_error("compare trace.jsonl other.jsonl", "(from other.jsonl), found xxh3:");
    write_logits_trace(&directory, "narrow", &[1, 2], json!([[1, 2], [3, 4]]));
    directory.assert_error("compare narrow -m model.gguf", "narrow:2: logits width mismatch: expected 512");
    let directory = create_logits_traces(json!([[1, 2]]), json!([[1, 2, 3]]));
    directory
        .assert_error("compare candidate reference", "logits width mismatch: expected 3 (from the reference), found 2");
}

#[test]
fn missing_trace_or_truncated_side_file_is_an_error() {
    let directory = TestDirectory::with_model("llama");
    directory.assert_error("compare missing.jsonl -m model.gguf", "cannot read missing.jsonl");
    directory.assert_error("show model.gguf", "a model, not a trace");
    directory.run_checked("record rust -m model.gguf -o trace.jsonl");
    directory.write_file("trace.jsonl.bin", [0; 100]);
    directory.assert_error("show trace.jsonl", "trace.jsonl.bin is truncated");
}

#[test]
fn trace_without_tokens_takes_them_from_the_command_line() {
    let directory = TestDirectory::with_model("llama");
    directory.run_checked("record rust -m model.gguf -o trace.jsonl --tokens 4,5,6 --inline --first 4");
    let mut lines = directory.read_json_lines("trace.jsonl");
    lines.retain(|line| line["tokens"].is_null());
    directory.write_json_lines("no-tokens.jsonl", &lines);
    directory.assert_error("compare no-tokens.jsonl -m model.gguf", "does not list its input tokens");
    directory.run_compare("no-tokens.jsonl -m model.gguf --tokens 4,5,6", 0);
    directory.assert_error("compare trace.jsonl -m model.gguf --tokens 4,9", "was fed token 5 at position 1");
}

#[test]
fn output_never_overwrites_another_file_type_and_a_failed_run_keeps_the_previous_trace() {
    let directory = TestDirectory::with_model("llama");
    directory.run_checked("record rust -m model.gguf -o trace.jsonl");
    let read_files = || ["model.gguf", "trace.jsonl", "trace.jsonl.bin"].map(|name| directory.read_bytes(name));
    let initial_contents = read_files();
    directory.assert_error("record rust -m model.gguf -o ./model.gguf", "it contains a model");
    directory.assert_error("compare --json trace.jsonl -m model.gguf", "it contains a trace");
    directory.assert_error("compare trace.jsonl -m model.gguf --csv trace.jsonl.bin", "one of the inputs");
    directory.assert_error("synth llama -o trace.jsonl", "it contains a trace");
    directory.run_shell_checked("echo weights >stories.bin; cp trace.jsonl trace.jsonl.partial");
    directory.assert_error("record rust -m model.gguf -o stories", "stories.bin belongs to no trace");
    directory.assert_error("record trace.jsonl.partial --sketch -m model.gguf -o trace.jsonl", "rename it first");
    assert_eq!(directory.read_text("stories.bin"), "weights\n");
    assert!(directory.read_bytes("trace.jsonl.partial") == initial_contents[1]);
    std::os::unix::fs::symlink("trace.jsonl", directory.get_path("link")).unwrap();
    directory.assert_error("record rust -m model.gguf -o link", "not a link");
    directory.assert_error("record rust -m model.gguf -o trace.jsonl --tokens 1,2,9999", "vocabulary");
    assert!(read_files() == initial_contents);
}
