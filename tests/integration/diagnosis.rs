//! The location, side, cause and scope of a fault. `scripts/scorecard` measures these at scale, on other engines.

use llama_parity::comparison::{Attribution, ComparisonInput, SideInput, compare_traces};
use llama_parity::gguf::{Gguf, MetadataValue, Weight};
use llama_parity::trace::Selection;
use serde_json::{Value, json};

use crate::common::{
    TestDirectory, append_second_sequence, assert_all_ok, assert_diagnostic, assert_fitted_parameter,
    count_divergences, create_model_and_trace, get_cause, get_cause_details, get_checkpoint, get_location,
    map_record_values, map_to_interleaved_index, read_scaled_row, read_weight_row, select_records,
};

#[test]
fn each_injectable_cause_is_located_and_diagnosed() {
    let directory = TestDirectory::with_model("qwen2 --type Q4_0");
    let cases = [
        ("q_rope", "rope-pairing rope-base rope-scale rope-position rope-missing precision"),
        ("attn_q", "qk-permutation bias-missing weight-transposed"),
        ("attn_norm", "norm-epsilon norm-offset norm-kind"),
        ("attn", "unwritten-output gqa-mapping attention-scale attention-mask kv-cache softmax"),
        ("ffn_inp", "residual"),
        ("ffn_norm", "op-skipped"),
        ("ffn_up", "wrong-weight"),
        ("ffn_act", "gate-up-swapped activation"),
        ("ffn_down", "dequantization tail-dropped output-scale non-finite"),
    ];
    for (checkpoint_kind, causes) in cases {
        for cause in causes.split(' ') {
            let report = directory.run_compare(&format!("-m model.gguf --inject {cause}@1"), 1);
            assert_eq!(get_location(&report).0, format!("blk.1.{checkpoint_kind}"), "{cause}");
            assert_eq!(get_cause(&report), (cause, "candidate"));
            assert_eq!(count_divergences(&report), 1, "{cause}");
        }
    }
}

#[test]
fn fault_is_listed_once_with_its_parameter_and_layer_scope() {
    let directory = TestDirectory::with_model("llama");
    let compare_with_scope = |options: &str, layer_scope: Value| {
        let report = directory.run_compare(&format!("-m model.gguf {options}"), 1);
        assert_eq!(count_divergences(&report), 1, "{}", report["divergences"]);
        let expected_scope = json!({"layers": layer_scope, "positions": "all", "heads": null});
        assert_eq!(report["first_divergence"]["cause"]["scope_details"], expected_scope, "{options}");
        report
    };
    let report = compare_with_scope("--inject rope-base", json!({"all": 4}));
    assert_fitted_parameter(&report, "rope-base", 1e6);
    let report = compare_with_scope("--inject rope-base@2 --detail layers", json!({"layers": [2]}));
    assert_fitted_parameter(&report, "rope-base", 1e6);
    let report = compare_with_scope("--inject norm-epsilon", json!({"all": 4}));
    assert_fitted_parameter(&report, "norm-epsilon", 1e-6);
    let report = compare_with_scope("--inject kv-cache --detail layers", json!({"all": 4}));
    let fault = &get_cause_details(&report)["fault"];
    assert_eq!([&fault["kind"], &fault["value"]], ["key-selection", "history-ignored"]);
}

#[test]
fn fault_is_attributed_to_its_side() {
    let (directory, _) = create_model_and_trace("llama", "--inject activation");
    let cases = [
        ("trace.jsonl llama.cpp", "candidate"),
        ("rust trace.jsonl", "reference"),
        ("trace.jsonl trace.jsonl", "both"),
    ];
    for (sides, faulty_side) in cases {
        let report = directory.run_compare(&format!("{sides} -m model.gguf"), 1);
        assert_eq!(get_cause(&report), ("activation", faulty_side));
    }
}

#[test]
fn independent_faults_are_each_listed_with_their_scope() {
    let (directory, mut lines) = create_model_and_trace("llama", "--inject gqa-mapping@1");
    map_record_values(&mut lines, "logits", |pos, _, value| if pos >= 48 { value * 1.01 } else { value });
    directory.write_json_lines("trace.jsonl", &lines);
    let report = directory.run_compare("trace.jsonl -m model.gguf", 1);
    let divergences = report["divergences"].as_array().unwrap().iter().map(|divergence| {
        json!([divergence["checkpoint"], divergence["cause"]["id"], divergence["cause"]["scope_details"]])
    });
    let expected = [
        json!(["blk.1.attn", "gqa-mapping", {"layers": {"layers": [1]}, "positions": "all", "heads": null}]),
        json!(["logits", "output-scale", {"layers": null, "positions": "decode-steps", "heads": null}]),
    ];
    assert_eq!(Vec::from_iter(divergences), expected);
}

#[test]
fn unexplained_error_is_reported_with_its_heads_and_positions() {
    let (directory, mut lines) = create_model_and_trace("llama", "");
    map_record_values(&mut lines, "blk.3.attn", |pos, column, value| {
        if column / 64 == 2 && pos >= 20 { value + 0.1 * (column as f64).sin() } else { value }
    });
    directory.write_json_lines("trace.jsonl", &lines);
    let report = directory.run_compare("trace.jsonl -m model.gguf", 1);
    assert_eq!(get_location(&report), ("blk.3.attn", 20));
    assert_eq!(get_cause(&report), ("unknown", "candidate"));
    let cause = &report["first_divergence"]["cause"];
    assert_eq!(cause["details"]["type"], "unexplained");
    assert_eq!(cause["details"]["pattern"]["location"], json!({"heads": [2]}));
    assert_eq!(cause["scope_details"]["positions"], json!({"from-position": 20}));
}

#[test]
fn sparse_trace_gives_a_suspect_range() {
    let (directory, _) = create_model_and_trace("llama", "--inject gate-up-swapped@1 --detail layers --layers 0,3");
    let report = directory.run_compare("trace.jsonl -m model.gguf", 1);
    let divergence = &report["first_divergence"];
    assert_eq!(divergence["checkpoint"], "blk.3.out");
    assert_eq!(divergence["range"], json!(["blk.1.attn_norm", "blk.3.out"]));
    assert!(divergence["advice"].is_string());
}

#[test]
fn split_halves_head_layout_passes_with_a_note() {
    let (directory, mut lines) = create_model_and_trace("llama", "");
    let is_q_or_k = |name: &str| ["attn_q", "attn_k", "_rope"].iter().any(|suffix| name.ends_with(suffix));
    for record in select_records(&mut lines, is_q_or_k) {
        let values = record["values"].as_array().unwrap();
        record["values"] = (0..values.len()).map(|index| values[map_to_interleaved_index(index)].clone()).collect();
    }
    directory.write_json_lines("trace.jsonl", &lines);
    let report = directory.run_compare("trace.jsonl -m model.gguf", 0);
    assert_eq!(assert_all_ok(&report), 63);
    assert_diagnostic(&report, "notes", json!({"id": "other-head-layout", "side": "candidate", "layout": "halves"}));
}

#[test]
fn buffers_recorded_after_the_last_layer_are_one_stale_buffer_fault() {
    for detail in ["layers", "ops"] {
        let (directory, original_lines) = create_model_and_trace("llama", &format!("--detail {detail}"));
        let mut lines = original_lines.clone();
        for record in select_records(&mut lines, |name| name.starts_with("blk.")) {
            let last_layer_name = format!("blk.3{}", &record["checkpoint"].as_str().unwrap()["blk.0".len()..]);
            let last_layer_record = original_lines
                .iter()
                .find(|other| other["checkpoint"] == *last_layer_name && other["pos"] == record["pos"]);
            record["values"] = last_layer_record.unwrap()["values"].clone();
        }
        directory.write_json_lines("trace.jsonl", &lines);
        let report = directory.run_compare("trace.jsonl -m model.gguf", 1);
        assert_eq!(get_cause(&report).0, "stale-buffer", "{}", report["divergences"]);
        assert_eq!(count_divergences(&report), 1, "{}", report["divergences"]);
    }
}

#[test]
fn token_ids_are_recovered_from_the_embeddings() {
    for model in ["llama --type Q8_0", "gpt2"] {
        let (directory, mut lines) = create_model_and_trace(model, "--tokens 9,8,7,6,5,4 --first 16");
        let lines_without_tokens: Vec<_> = lines.iter().filter(|line| line["tokens"].is_null()).cloned().collect();
        directory.write_json_lines("no-tokens.jsonl", &lines_without_tokens);
        assert_eq!(directory.run_compare("no-tokens.jsonl -m model.gguf", 0)["prompt"], "9 8 7 6 5 4");
        lines[1]["tokens"][2] = 300.into();
        directory.write_json_lines("trace.jsonl", &lines);
        let report = directory.run_compare("trace.jsonl -m model.gguf", 1);
        assert_eq!(get_location(&report), ("embedding", 2));
        assert_eq!(get_cause(&report), ("tokens", "candidate"));
        let expected = json!({"type": "wrong-embedding", "embedded_token": 7, "listed_token": 300});
        assert_eq!(get_cause_details(&report), &expected);
        let report = directory.run_compare("trace.jsonl recorded.jsonl -m model.gguf", 1);
        assert_eq!((get_location(&report), get_cause(&report)), (("embedding", 2), ("tokens", "candidate")));
    }
}

#[test]
fn recorded_weights_are_compared_with_the_model_file() {
    const WEIGHT_NAME: &str = "blk.1.attn_q.weight";
    let (directory, lines) = create_model_and_trace("llama", "--detail layers");
    let compare_with_weight = |values: &[f32], expected_status| {
        let record = json!({"checkpoint": WEIGHT_NAME, "shape": [2, 256], "dtype": "f32", "values": values});
        directory.write_json_lines("trace.jsonl", &[&lines[..], &[record]].concat());
        directory.run_compare("trace.jsonl -m model.gguf", expected_status)
    };
    let model = Gguf::open(&directory.get_path("model.gguf")).unwrap();
    let weight = model.get_weight(WEIGHT_NAME).unwrap().dequantize_all();
    assert_eq!(get_checkpoint(&compare_with_weight(&weight[..512], 0), WEIGHT_NAME)["status"], "ok");

    let other_weight = model.get_weight("blk.0.attn_q.weight").unwrap().dequantize_all();
    let transposed: Vec<_> = (0..512).map(|index| weight[index % 256 * 256 + index / 256]).collect();
    let cases =
        [(&other_weight[..512], "wrong-weight"), (&[0.0; 512], "wrong-weight"), (&transposed, "weight-transposed")];
    for (values, cause) in cases {
        let report = compare_with_weight(values, 1);
        assert_eq!(get_location(&report).0, WEIGHT_NAME);
        assert_eq!(get_cause(&report).0, cause);
    }
}

#[test]
fn wrong_weight_replaces_the_divergence_of_the_node_that_reads_it() {
    // This tensor's name is not that of its checkpoint, `blk.1.ffn_post_norm`.
    const WEIGHT_NAME: &str = "blk.1.post_ffw_norm.weight";
    let directory = TestDirectory::with_model("gemma3");
    let scale_weight = |weight: &Weight, row_index| {
        read_scaled_row(weight, row_index, if &*weight.name == WEIGHT_NAME { 2.0 } else { 1.0 })
    };
    directory.write_modified_model("model.gguf", "F16", scale_weight, |_| {});
    let mut lines = directory.record_anonymous_trace("-m modified.gguf");
    let values = scale_weight(directory.open_model().get_weight(WEIGHT_NAME).unwrap(), 0);
    lines.push(json!({"checkpoint": WEIGHT_NAME, "shape": [1, values.len()], "dtype": "f32", "values": values}));
    directory.write_json_lines("trace.jsonl", &lines);
    let report = directory.run_compare("trace.jsonl -m model.gguf", 1);
    assert_eq!((get_location(&report).0, count_divergences(&report)), (WEIGHT_NAME, 1));
}

#[test]
fn logits_may_omit_only_unused_tokens() {
    const NORMAL_TOKEN_TYPE: i32 = 1;
    const UNUSED_TOKEN_TYPE: i32 = 5;
    let directory = TestDirectory::with_model("llama");
    let token_types = (0..512).map(|token| if token < 500 { NORMAL_TOKEN_TYPE } else { UNUSED_TOKEN_TYPE });
    directory.write_modified_model("model.gguf", "F16", read_weight_row, |writer| {
        writer.set_metadata("tokenizer.ggml.token_type", MetadataValue::IntArray(token_types.collect())).unwrap()
    });
    let complete_lines = directory.record_anonymous_trace("-m modified.gguf --detail layers");
    let compare_with_logit_count = |logit_count: usize, expected_status| {
        let mut lines = complete_lines.clone();
        for record in select_records(&mut lines, |name| name == "logits") {
            let rows = record["values"].as_array().unwrap().chunks(512);
            record["values"] = rows.flat_map(|row| &row[..logit_count]).cloned().collect();
            record["shape"][1] = logit_count.into();
        }
        directory.write_json_lines("trace.jsonl", &lines);
        directory.run_compare("trace.jsonl -m modified.gguf", expected_status)
    };
    compare_with_logit_count(500, 0);
    assert_eq!(get_cause(&compare_with_logit_count(497, 1)), ("tail-dropped", "candidate"));
}

#[test]
fn diff_decides_where_both_sides_differ_from_the_graph() {
    let (directory, mut lines) = create_model_and_trace("llama", "--detail layers");
    map_record_values(&mut lines, "logits", |_, _, value| value.tanh());
    directory.write_json_lines("trace.jsonl", &lines);
    let report = directory.run_compare("trace.jsonl trace.jsonl -m model.gguf", 0);
    assert_diagnostic(&report, "notes", json!({"id": "both-sides-differ-from-graph", "checkpoint": "logits"}));
    assert_eq!(get_cause(&directory.run_compare("trace.jsonl -m model.gguf", 1)), ("unknown", "candidate"));
}

#[test]
fn fault_in_only_the_fused_run_is_marked_fused_only() {
    let directory = TestDirectory::with_model("qwen2");
    directory.run_checked("record rust:cpu -m model.gguf -o unfused.jsonl");
    directory.run_checked("record rust:cpu -m model.gguf -o fused.jsonl --detail layers --inject norm-offset@1");
    let unfused_trace = directory.open_trace("unfused.jsonl");
    let fused_trace = directory.open_trace("fused.jsonl");
    let candidate = SideInput { trace: &unfused_trace, is_live: true, fused_trace: None };
    let reference = SideInput { fused_trace: Some(&fused_trace), ..candidate };
    let input = ComparisonInput {
        sides: [candidate, reference],
        model: Some(&directory.open_model()),
        selection: &Selection::default(),
        fixed_tolerance: None,
    };
    let divergence = compare_traces(&input, None).unwrap().divergences.remove(0);
    assert_eq!(divergence.checkpoint.to_string(), "blk.1.out");
    assert_eq!(divergence.attribution, Attribution::Reference);
    assert!(divergence.is_fused_only);
}

#[test]
fn warm_up_sequence_does_not_determine_the_cause() {
    let directory = TestDirectory::with_model("qwen2");
    let compute_row = |weight: &Weight, row_index| {
        if &*weight.name == "blk.2.attn_v.bias" { vec![0.0; 128] } else { read_weight_row(weight, row_index) }
    };
    directory.write_modified_model("model.gguf", "F16", compute_row, |_| {});
    let mut lines = directory.record_anonymous_trace("-m modified.gguf --detail layers --tokens 0,0,0,0");
    let prompt_lines = directory.record_anonymous_trace("-m modified.gguf --detail layers --tokens 9,8,7,6,5,4,3,2");
    append_second_sequence(&mut lines, prompt_lines);
    directory.write_json_lines("trace.jsonl", &lines);
    let report = directory.run_compare("trace.jsonl -m model.gguf", 1);
    let details = get_cause_details(&report);
    assert_eq!(details["type"], "hypothesis");
    assert_eq!(details["fault"], json!({"kind": "bias-missing", "checkpoint_kinds": ["attn_v"]}));
    assert_eq!(report["prompt"], "9 8 7 6 5 4 3 2");
    assert_eq!(count_divergences(&report), 1);
}
