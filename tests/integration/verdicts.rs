//! The verdict and the diff metrics of `compare`.

use std::io::Read;
use std::process::Stdio;

use serde_json::json;

use crate::common::{
    TestDirectory, assert_all_ok, create_logits_traces, get_cause, get_checkpoint, get_location, list_diagnostic_ids,
    write_logits_trace,
};

#[test]
fn metrics_equal_their_closed_form_values() {
    let directory = create_logits_traces(json!([[1, 0], [4, 3]]), json!([[1, 0], [3, 4]]));
    let report = directory.run_compare("candidate reference", 1);
    let logits = get_checkpoint(&report, "logits");
    let expected_metrics = [
        ("max_abs", 1.0),
        ("mean_abs", 0.5),
        ("relative_l2", 2f64.sqrt() / 5.0),
        ("cosine", 0.96),
        ("max_kl", 0.5f64.tanh()),
        ("top1", 0.5),
        ("top5", 1.0),
    ];
    for (metric, expected) in expected_metrics {
        assert!((logits[metric].as_f64().unwrap() - expected).abs() < 1e-6, "{metric}");
    }
    assert_eq!(get_location(&report), ("logits", 1));
    assert_eq!(logits["flips"][0]["near_tie"], false);
}

#[test]
fn top_token_flip_at_a_near_tie_passes() {
    let directory = create_logits_traces(json!([[1, 0, 0], [9.002, 9.0, 1]]), json!([[1, 0, 0], [9.0, 9.001, 1]]));
    let report = directory.run_compare("candidate reference", 0);
    let flip = &get_checkpoint(&report, "logits")["flips"][0];
    assert_eq!(flip["candidate"], 0);
    assert_eq!(flip["reference"], 1);
    assert_eq!(flip["near_tie"], true);
}

#[test]
fn nan_never_passes() {
    let finite = json!([[1, 2], [3, 4]]);
    let with_nan = json!([[1, 2], [3, "nan"]]);
    let cases = [(&with_nan, &finite, "candidate"), (&finite, &with_nan, "reference"), (&with_nan, &with_nan, "both")];
    for (candidate, reference, side) in cases {
        let directory = create_logits_traces(candidate.clone(), reference.clone());
        for options in ["", "--atol 1e30"] {
            let report = directory.run_compare(&format!("candidate reference {options}"), 1);
            assert_eq!(get_cause(&report), ("non-finite", side));
            assert_eq!(get_location(&report).1, 1);
        }
    }
    let masked = json!([[1, 2], [3, "-inf"]]);
    create_logits_traces(masked.clone(), masked).run_compare("candidate reference", 0);
}

#[test]
fn fixed_tolerance_replaces_the_diff_thresholds() {
    let directory = create_logits_traces(json!([[1, 2], [3, 4.001]]), json!([[1, 2], [3, 4]]));
    let cases = [("", 0), ("--atol 0.0005", 1), ("--atol 0.002", 0), ("--rtol 0.0002", 1), ("--rtol 0.0003", 0)];
    for (options, expected_status) in cases {
        directory.run_compare(&format!("candidate reference {options}"), expected_status);
    }
}

#[test]
fn diff_thresholds_detect_a_fault_and_pass_a_long_prompt() {
    let directory = TestDirectory::with_model("qwen2");
    let tokens: Vec<_> = (0..1000).map(|index| (index % 500).to_string()).collect();
    for (source, name) in [("rust", "healthy"), ("rust --inject rope-pairing", "faulty"), ("llama.cpp", "reference")] {
        directory.run_checked(&format!("record {source} -m model.gguf -o {name} --tokens {}", tokens.join(",")));
    }
    let report = directory.run_compare("healthy reference", 0);
    assert_eq!(report["replayed"], false);
    assert_eq!(report["details"]["no_replay"], json!({"id": "no-model"}));
    assert_eq!(get_location(&directory.run_compare("faulty reference", 1)), ("blk.0.q_rope", 1));
}

#[test]
fn different_tokens_are_reported_as_the_cause() {
    let directory = TestDirectory::new();
    write_logits_trace(&directory, "candidate", &[1, 2], json!([[1, 2], [3, 4]]));
    write_logits_trace(&directory, "reference", &[1, 9], json!([[1, 2], [8, 1]]));
    let report = directory.run_compare("candidate reference", 1);
    assert_eq!(get_location(&report), ("embedding", 1));
    assert_eq!(get_cause(&report).0, "tokens");
}

#[test]
fn insufficient_or_implausible_data_is_inconclusive() {
    let cases = [
        (json!([[1, 2]]), json!([[1, 2], [3, 4]]), "only-position-zero-compared"),
        (json!([]), json!([[1, 2], [3, 4]]), "no-common-rows"),
        (json!([[1, 2], [3, 4]]), json!([[1, 2], [3, -1e18]]), "implausible-reference-logit"),
    ];
    for (candidate, reference, warning_id) in cases {
        let report = create_logits_traces(candidate, reference).run_compare("candidate reference", 3);
        assert!(list_diagnostic_ids(&report, "warnings").contains(&warning_id), "{report}");
        assert!(report["first_divergence"].is_null(), "{report}");
    }
}

#[test]
fn truncated_trace_is_inconclusive_unless_it_has_a_fault() {
    let directory = TestDirectory::with_model("llama");
    for (options, expected_status) in [("", 3), ("--inject rope-pairing", 1)] {
        directory.run_checked(&format!("record rust -m model.gguf -o trace.jsonl {options}"));
        let text = directory.read_text("trace.jsonl");
        let last_record_offset = text.rfind("{\"checkpoint\"").unwrap();
        for length in [last_record_offset, last_record_offset + 20] {
            directory.write_file("trace.jsonl", &text[..length]);
            directory.run_compare("trace.jsonl -m model.gguf", expected_status);
            assert_eq!(directory.run_command("show trace.jsonl").status, 3);
        }
    }
}

#[test]
fn records_written_before_sigkill_are_compared() {
    let directory = TestDirectory::with_model("llama");
    let arguments = "generate rust:cpu -m model.gguf --tokens 1,2,3 -n 30000 --trace trace.jsonl";
    let mut child = directory.create_command(arguments).stdout(Stdio::piped()).spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0; 20]).unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    let output = directory.run_command("compare trace.jsonl -m model.gguf --json -");
    assert!(matches!(output.status, 0 | 3), "{}", output.stderr);
    let report = output.parse_json();
    assert_eq!(assert_all_ok(&report), 63);
    assert!(get_checkpoint(&report, "logits")["positions"].as_u64().unwrap() >= 5);
}
