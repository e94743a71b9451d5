//! Traces, baselines and suites that released versions wrote. They must keep their verdicts, so never regenerate them.

use serde_json::json;

use crate::common::{TestDirectory, get_cause, get_checkpoint, get_location, get_repository_path, select_records};

const BASELINE: &str = "baselines/synth-llama-layers-2-width-32-ffn-32-08baf9d8.jsonl";

/// Copies the files of release 0.1.0, and generates their model. Their headers have its hash, so this also checks that
/// `synth` writes the same bytes.
fn copy_release_files() -> TestDirectory {
    let directory = TestDirectory::with_model("llama --layers 2 --width 32 --ffn 32 --heads 2 --kv-heads 1 --vocab 32");
    directory.run_shell_checked(&format!("cp -r '{}'/. .", get_repository_path("tests/fixtures/release-0.1.0")));
    directory
}

#[test]
fn healthy_traces_pass() {
    let directory = copy_release_files();
    for arguments in ["healthy.jsonl", "healthy.jsonl pinned.jsonl", &format!("healthy.jsonl {BASELINE}")] {
        let report = directory.run_compare(&format!("{arguments} -m model.gguf"), 0);
        assert_eq!(get_checkpoint(&report, "logits")["positions"], 9, "{arguments}");
    }
}

#[test]
fn faulty_trace_diverges_with_the_same_cause() {
    let directory = copy_release_files();
    for reference in ["llama.cpp", "pinned.jsonl", BASELINE] {
        let report = directory.run_compare(&format!("faulty.jsonl {reference} -m model.gguf"), 1);
        assert_eq!(get_location(&report), ("blk.0.q_rope", 1), "{reference}");
        assert_eq!(get_cause(&report), ("rope-pairing", "candidate"), "{reference}");
    }
    let report = directory.run_compare("faulty.jsonl pinned.jsonl", 1);
    assert_eq!(get_location(&report), ("blk.0.out", 1));
    assert_eq!(get_cause(&report), ("unknown", "unknown"));
}

/// Release 0.1.0 had no `pinned` key, and marked the pinned llama.cpp only in the text of `build`.
#[test]
fn unknown_cause_is_not_attributed_to_the_pinned_llama_cpp() {
    let directory = copy_release_files();
    let mut lines = directory.read_json_lines("pinned.jsonl");
    for record in select_records(&mut lines, |name| name == "logits") {
        record["values"][3] = json!(record["values"][3].as_f64().unwrap() + 5.0);
    }
    let pinned_build = lines[0]["build"].clone();
    for (build, expected_side) in [(pinned_build, "unknown"), (json!("llama.cpp b1"), "reference")] {
        lines[0]["build"] = build;
        directory.write_json_lines("modified.jsonl", &lines);
        let report = directory.run_compare("healthy.jsonl modified.jsonl -m model.gguf", 1);
        assert_eq!((get_location(&report).0, get_cause(&report)), ("logits", ("unknown", expected_side)));
    }
}

#[test]
fn suite_finds_its_baseline_and_passes() {
    let directory = copy_release_files();
    let output = directory.run_command("suite --json -");
    assert_eq!(output.status, 0, "{}", output.stderr);
    let report = output.parse_json();
    let statuses: Vec<_> = report["cases"].as_array().unwrap().iter().map(|case| &case["status"]).collect();
    assert_eq!(statuses, ["pass", "pass"]);
}
