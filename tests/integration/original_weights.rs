//! Engines that load the original weights, from which the GGUF was converted.

use llama_parity::gguf::{MetadataValue, Weight};
use serde_json::{Value, json};

use crate::common::{
    TestDirectory, assert_all_ok, get_cause, get_location, read_scaled_row, read_unpermuted_row, read_weight_row,
};

/// Creates a directory with `model.gguf` in F32, and its trace `trace.jsonl` with `header`.
fn create_f32_trace(header: Value, record_options: &str) -> TestDirectory {
    let directory = TestDirectory::with_model("llama --type F32");
    let mut lines = directory.record_anonymous_trace(&format!("-m model.gguf {record_options}"));
    lines[0] = header;
    directory.write_json_lines("trace.jsonl", &lines);
    directory
}

fn create_original_weights_trace(record_options: &str) -> TestDirectory {
    create_f32_trace(json!({"parity": 1, "weights": "original"}), record_options)
}

#[test]
fn quantization_error_passes_only_if_the_header_declares_original_weights() {
    let directory = create_original_weights_trace("");
    for weight_type in ["F16", "BF16", "Q8_0", "Q6_K", "Q4_0", "Q4_K", "Q2_K"] {
        directory.write_modified_model("model.gguf", weight_type, read_weight_row, |_| {});
        for options in ["", "--detail layers", "--first 16"] {
            let report = directory.run_compare(&format!("trace.jsonl -m modified.gguf {options}"), 0);
            assert!(assert_all_ok(&report) >= 7, "{weight_type} {options}");
        }
    }
    directory.anonymize_trace("trace.jsonl");
    directory.write_modified_model("model.gguf", "Q4_0", read_weight_row, |_| {});
    directory.run_compare("trace.jsonl -m modified.gguf", 1);
}

#[test]
fn wrong_weight_is_attributed_to_the_model_file() {
    let directory = create_original_weights_trace("");
    let compute_row = |weight: &Weight, row_index| {
        read_scaled_row(weight, row_index, if &*weight.name == "blk.1.ffn_down.weight" { 2.0 } else { 1.0 })
    };
    directory.write_modified_model("model.gguf", "Q4_0", compute_row, |_| {});
    let report = directory.run_compare("trace.jsonl -m modified.gguf", 1);
    assert_eq!(get_location(&report).0, "blk.1.ffn_down");
    assert_eq!(get_cause(&report), ("output-scale", "model"));

    directory.write_modified_model("model.gguf", "Q8_0", read_unpermuted_row, |_| {});
    let output = directory.run_command("compare trace.jsonl -m modified.gguf --json report.json");
    let report = serde_json::from_str(&directory.read_text("report.json")).unwrap();
    assert_eq!(get_location(&report), ("blk.0.attn_q", 0));
    assert_eq!(get_cause(&report), ("qk-permutation", "model"));
    assert!(output.stdout.starts_with("DIVERGED  blk.0.attn_q, from position 0, in the model file"));
}

#[test]
fn wrong_op_is_attributed_to_the_engine_unless_it_defines_the_model() {
    let directory = create_original_weights_trace("--inject activation");
    directory.write_modified_model("model.gguf", "Q8_0", read_weight_row, |_| {});
    assert_eq!(get_cause(&directory.run_compare("trace.jsonl -m modified.gguf", 1)), ("activation", "candidate"));

    let directory = create_f32_trace(json!({"parity": 1, "weights": "original", "defines_model": true}), "");
    directory.write_modified_model("model.gguf", "Q8_0", read_weight_row, |writer| {
        writer.set_metadata("llama.rope.freq_base", MetadataValue::Float(1e6)).unwrap()
    });
    assert_eq!(get_cause(&directory.run_compare("trace.jsonl -m modified.gguf", 1)), ("rope-base", "model"));
}

#[test]
fn adjacent_rope_pairing_in_the_split_halves_layout_is_attributed_to_the_engine() {
    let directory = create_original_weights_trace("--inject qk-permutation");
    for detail in ["ops", "layers"] {
        let report = directory.run_compare(&format!("trace.jsonl -m model.gguf --detail {detail}"), 1);
        assert_eq!(get_cause(&report), ("qk-permutation", "candidate"));
    }
}
