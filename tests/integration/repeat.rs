//! `compare --repeat`.

use serde_json::json;

use crate::common::{TestDirectory, get_cause, write_logits_trace};

#[test]
fn multithreaded_cpu_engine_is_bitwise_reproducible() {
    let directory = TestDirectory::with_model("qwen2").enable_multithreading();
    let report = directory.run_compare("rust:cpu -m model.gguf --repeat 3", 0);
    assert_eq!(report["repeat"], json!({"runs": 3, "not_reproducible": null}));
}

#[test]
fn first_checkpoint_that_is_not_reproducible_is_reported() {
    let directory = TestDirectory::with_model("qwen2");
    // The engine records `rust:cpu`, except in the third of its four runs.
    let compare_flaky_engine = |third_source: &str| {
        let script = format!(
            "echo >>runs; [ $(wc -l <runs) = 3 ] && source='{third_source}'\n\
             llama-parity record ${{source:-rust:cpu}} -m model.gguf -o $PARITY_TRACE"
        );
        directory.write_file("flaky.sh", script);
        directory.run_shell("rm -f runs; llama-parity compare 'cmd:sh flaky.sh' -m model.gguf --repeat 4 --json -")
    };

    let output = compare_flaky_engine("rust:cpu --inject unwritten-output@2");
    let report = output.parse_json();
    assert_eq!(output.status, 1);
    assert_eq!(get_cause(&report).0, "unwritten-output");
    assert_eq!(report["repeat"]["runs"], 4);
    assert_eq!(report["repeat"]["not_reproducible"]["checkpoint"], "blk.2.attn");
    assert_eq!(report["repeat"]["not_reproducible"]["pos"], 0);
    let terminal_report = output.stderr;
    assert!(terminal_report.contains("Not reproducible: 4 runs first differ at blk.2.attn, position 0"));

    let output = compare_flaky_engine("rust:f64");
    assert_eq!(output.status, 0);
    assert_eq!(output.parse_json()["repeat"]["not_reproducible"]["checkpoint"], "blk.0.attn_norm");
    let terminal_report = output.stderr;
    assert!(terminal_report.contains("first differ at blk.0.attn_norm") && terminal_report.contains("within rounding"));

    let output = compare_flaky_engine("rust:cpu --layers 0");
    assert_eq!(output.status, 3);
    assert_eq!(output.parse_json()["details"]["warnings"], json!([{"id": "runs-recorded-different-rows"}]));
}

#[test]
fn masked_logits_do_not_count_as_a_difference_between_runs() {
    let directory = TestDirectory::with_model("llama");
    for (name, first_logit) in [("0.jsonl", 1.0), ("1.jsonl", 1.000001)] {
        let mut row = vec![json!(1.0); 512];
        row[..2].clone_from_slice(&[json!(first_logit), json!("-inf")]);
        write_logits_trace(&directory, name, &[1, 2], json!([row, row]));
    }
    directory.write_file("runs", "");
    let candidate = "'cmd:cp $(wc -l <runs).jsonl $PARITY_TRACE; echo >>runs'";
    let report = directory.run_compare(&format!("{candidate} 0.jsonl -m model.gguf --atol 1e-3 --repeat 2"), 0);
    assert!(report["repeat"]["not_reproducible"]["largest"].as_f64().unwrap() < 1e-6, "{}", report["repeat"]);
}

#[test]
fn probe_and_repeat_options_are_rejected_for_a_stored_trace() {
    let directory = TestDirectory::with_model("qwen2");
    directory.run_checked("record rust:cpu -m model.gguf -o trace.jsonl");
    directory.assert_error("compare rust trace.jsonl -m model.gguf --probe thorough", "does not apply");
    directory.assert_error("compare trace.jsonl -m model.gguf --repeat 2", "needs an engine");
}
