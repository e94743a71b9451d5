//! The default and thorough probes, and the coverage gaps that a report lists.

use serde_json::json;

use crate::common::{TestDirectory, assert_all_ok, assert_diagnostic, get_checkpoint, get_repository_path};

const SMALL_MODEL: &str = "llama --type F32 --layers 2 --width 64 --ffn 64 --vocab 128";

#[test]
fn thorough_probe_detects_faults_that_the_default_probe_does_not_exercise() {
    let directory = TestDirectory::with_model(SMALL_MODEL);
    directory.run_shell_checked("llama-parity export c && llama-parity export c-example");
    let source_path = get_repository_path("tests/batching_engine.c");
    // The C condition under which the engine is faulty, and the sequence and position of the first divergence.
    let cases =
        [("0", None), ("pos > 256", Some((0, 257))), ("seq == 1", Some((1, 1))), ("chunk_size > 64", Some((0, 73)))];
    for (condition, expected_position) in cases {
        directory.run_shell_checked(&format!(
            "cc -O2 -pthread -I. '-DFAULT_CONDITION=({condition})' '{source_path}' -o engine -lm"
        ));
        let report = directory.run_compare("cmd:./engine -m model.gguf", 0);
        assert_diagnostic(&report, "not_exercised", json!({"id": "second-sequence"}));
        let expected_status = i32::from(expected_position.is_some());
        let report = directory.run_compare("cmd:./engine -m model.gguf --probe thorough", expected_status);
        let divergence = &report["first_divergence"];
        assert_eq!(divergence["seq"].as_u64().zip(divergence["position"].as_u64()), expected_position, "{condition}");
        if expected_position.is_some() {
            assert_eq!(divergence["checkpoint"], "blk.0.out");
        }
        assert_eq!(report["details"]["notes"], json!([]));
    }
}

#[test]
fn both_engines_pass_the_thorough_probe_with_no_coverage_gap() {
    for weight_type in ["F16", "Q4_K_M"] {
        let directory = TestDirectory::with_model(&format!("qwen2 --layers 2 --type {weight_type}"));
        let report = directory.run_compare("llama.cpp rust:cpu -m model.gguf --probe thorough", 0);
        assert_eq!(assert_all_ok(&report), 33);
        assert_eq!(get_checkpoint(&report, "logits")["positions"], 701);
        assert_eq!(report["details"]["not_exercised"], json!([]));
    }
}

#[test]
fn thorough_probe_has_each_call_length_and_a_batch_of_two_sequences() {
    let directory = TestDirectory::with_model(SMALL_MODEL);
    directory.run_command("record 'cmd:cp $PARITY_PROBE probe' -m model.gguf -o trace.jsonl --probe thorough");
    let count_tokens = |call: &str| Vec::from_iter(call.split('|').map(|tokens| tokens.split_whitespace().count()));
    let call_lengths: Vec<_> = directory.read_text("probe").lines().map(count_tokens).collect();
    for token_count in [1, 2, 8, 9, 17, 33, 65, 512] {
        assert!(call_lengths.contains(&vec![token_count]), "{token_count}");
    }
    assert!(call_lengths.contains(&vec![7, 12]));
}

#[test]
fn short_prompt_reports_its_coverage_gaps() {
    let report = TestDirectory::with_model(SMALL_MODEL).run_compare("-m model.gguf --tokens 1,2 --layers 1", 0);
    for coverage_gap in [
        json!({"id": "call-length", "min": 1, "max": 1}),
        json!({"id": "later-prefill"}),
        json!({"id": "positions-beyond", "position": 256}),
        json!({"id": "unrecorded-layers", "layers": [0]}),
    ] {
        assert_diagnostic(&report, "not_exercised", coverage_gap);
    }
}
