//! Format inference and tolerances: a small fault must not pass as rounding, and rounding must not diverge.

use llama_parity::comparison::{ComparisonInput, Method, SideInput, compare_traces};
use llama_parity::gguf::Weight;
use llama_parity::trace::Selection;
use serde_json::json;

use crate::common::{
    TestDirectory, assert_all_ok, create_model_and_trace, get_cause, get_checkpoint, get_location, map_record_values,
    read_scaled_row, read_weight_row, select_records,
};

#[test]
fn one_percent_error_does_not_pass_as_int8_activations() {
    let (directory, mut lines) = create_model_and_trace("llama --type Q8_0", "");
    map_record_values(&mut lines, "logits", |pos, column, value| {
        value + 0.01 * ((pos * 512 + column) as f64 * 1.7).sin()
    });
    directory.write_json_lines("trace.jsonl", &lines);
    let report = directory.run_compare("trace.jsonl -m model.gguf", 1);
    assert_eq!(get_location(&report).0, "logits");
    let int8_checkpoint_kinds = &report["reference"]["arithmetic"]["8-bit activations in blocks of 32"];
    assert!(int8_checkpoint_kinds.as_array().unwrap().contains(&json!("logits")));
}

#[test]
fn small_scale_error_in_every_layer_does_not_pass_as_bf16() {
    let directory = TestDirectory::with_model("qwen2 --type F32");
    let compute_row = |weight: &Weight, row_index| {
        read_scaled_row(weight, row_index, if weight.name.ends_with("norm.weight") { 0.996 } else { 1.0 })
    };
    directory.write_modified_model("model.gguf", "F32", compute_row, |_| {});
    for (options, checkpoint) in [("--detail layers", "blk.0.out"), ("--first 16", "blk.0.attn_norm")] {
        let lines = directory.record_anonymous_trace(&format!("-m modified.gguf {options}"));
        directory.write_json_lines("trace.jsonl", &lines);
        let report = directory.run_compare("trace.jsonl -m model.gguf", 1);
        assert_eq!(get_location(&report).0, checkpoint);
        assert_eq!(get_cause(&report).0, "output-scale");
    }
}

#[test]
fn small_error_in_most_layers_of_an_f32_engine_does_not_pass_as_f16() {
    let (directory, mut lines) = create_model_and_trace("llama", "");
    lines.retain(|line| {
        line["checkpoint"].as_str().is_none_or(|name| !name.starts_with("blk.") || name.ends_with(".out"))
    });
    for layer in 1..4 {
        // The error matches no fault kind, and is only in the decode steps.
        map_record_values(&mut lines, &format!("blk.{layer}.out"), |pos, column, value| {
            value + if pos >= 48 { 1e-3 * ((layer * column) as f64).sin() } else { 0.0 }
        });
    }
    directory.write_json_lines("trace.jsonl", &lines);
    assert_eq!(get_location(&directory.run_compare("trace.jsonl -m model.gguf", 1)), ("blk.1.out", 48));
}

#[test]
fn pass_reports_its_tolerance_and_segment_depth() {
    let directory = TestDirectory::with_model("qwen2");
    let report = directory.run_compare("-m model.gguf --detail layers", 0);
    assert_eq!(report["replayed"], true);
    assert!(report["details"]["no_replay"].is_null());
    let checkpoint = get_checkpoint(&report, "blk.2.out");
    assert!(checkpoint["own_error"].as_f64().unwrap() < checkpoint["budget"].as_f64().unwrap());

    // The JSON report has the segment depth only as text, so this uses the library.
    directory.run_checked("record rust -m model.gguf --detail layers -o candidate.jsonl");
    directory.run_checked("record llama.cpp -m model.gguf --detail layers -o reference.jsonl");
    let traces = ["candidate.jsonl", "reference.jsonl"].map(|name| directory.open_trace(name));
    let input = ComparisonInput {
        sides: traces.each_ref().map(SideInput::from_stored_trace),
        model: Some(&directory.open_model()),
        selection: &Selection::default(),
        fixed_tolerance: None,
    };
    let method = compare_traces(&input, None).unwrap().method;
    let Method::Replay { max_depth, .. } = method else { panic!("expected a replay, found {method:?}") };
    // The library does not export the type of `max_depth`.
    assert_eq!(format!("{max_depth:?}"), "SingleLayer");
}

#[test]
fn layer_with_a_negligible_output_does_not_imply_f32_for_the_other_layers() {
    let directory = TestDirectory::with_model("llama --type F32");
    for scaled_weights in [&["blk.1.attn_output"][..], &["blk.1.attn_output", "blk.1.ffn_down"]] {
        let compute_row = |weight: &Weight, row_index| {
            let is_scaled = scaled_weights.iter().any(|prefix| weight.name.starts_with(prefix));
            read_scaled_row(weight, row_index, if is_scaled { 1e-4 } else { 1.0 })
        };
        directory.write_modified_model("model.gguf", "F32", compute_row, |_| {});
        directory.run_compare("llama.cpp rust:cpu -m modified.gguf --detail layers", 0);
    }
}

#[test]
fn rounding_error_before_a_nan_is_within_tolerance() {
    let directory = TestDirectory::with_model("llama --type F32");
    let compute_row = |weight: &Weight, row_index| {
        if weight.name.starts_with("blk.0.ffn_norm") { vec![f32::NAN; 256] } else { read_weight_row(weight, row_index) }
    };
    directory.write_modified_model("model.gguf", "F32", compute_row, |_| {});
    directory.run_checked("record llama.cpp -m modified.gguf -o trace.jsonl");
    directory.anonymize_trace("trace.jsonl");
    let report = directory.run_compare("trace.jsonl -m model.gguf", 1);
    assert_eq!(get_location(&report).0, "blk.0.ffn_norm");
    assert_eq!(get_cause(&report).0, "non-finite");
}

#[test]
fn logit_that_both_sides_mask_passes_and_does_not_hide_a_fault() {
    let (directory, mut original_lines) = create_model_and_trace("llama", "--detail layers");
    for mask_value in [-1e4, -1e9, -1e39] {
        for (name, sign) in [("healthy", 1.0), ("negated", -1.0)] {
            let mut lines = original_lines.clone();
            map_record_values(
                &mut lines,
                "logits",
                |_, column, value| {
                    if column == 9 { mask_value } else { sign * value }
                },
            );
            directory.write_json_lines(name, &lines);
        }
        for model_option in ["", "-m model.gguf"] {
            assert_all_ok(&directory.run_compare(&format!("healthy healthy {model_option}"), 0));
            assert_eq!(get_location(&directory.run_compare(&format!("negated healthy {model_option}"), 1)).0, "logits");
        }
    }

    let mut lines = directory.read_json_lines("healthy");
    for record in select_records(&mut lines, |name| name == "logits") {
        let removed_row_count = record["shape"][0].as_u64().unwrap() - 1;
        record["values"].as_array_mut().unwrap().drain(..removed_row_count as usize * 512);
        record["pos"] = (record["pos"].as_u64().unwrap() + removed_row_count).into();
        record["shape"][0] = 1.into();
    }
    directory.write_json_lines("last-rows", &lines);
    assert_all_ok(&directory.run_compare("last-rows healthy -m model.gguf", 0));

    map_record_values(&mut original_lines, "logits", |pos, _, value| if pos == 5 { -1e39 } else { value });
    directory.write_json_lines("masked-row", &original_lines);
    assert_eq!(get_location(&directory.run_compare("masked-row masked-row", 1)), ("logits", 5));
}

#[test]
fn quantized_cache_does_not_rule_out_int8_activations_in_truncated_rows() {
    for (model, cache_type) in [("qwen2", "q8_0"), ("phi3", "q4_0")] {
        let directory = TestDirectory::with_model(&format!("{model} --layers 2 --width 128 --ffn 256 --type Q8_0"));
        directory.run_compare(&format!("-m model.gguf --first 3 --cache-type {cache_type}"), 0);
    }
}
