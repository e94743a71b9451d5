//! Nonstandard and malformed traces. Each gives the verdict of the canonical trace, or an error with its file and line.

use serde_json::{Value, json};

use crate::common::{
    TestDirectory, assert_diagnostic, format_json_lines, get_cause, get_checkpoint, get_location, list_diagnostic_ids,
};

/// Creates a directory with `model.gguf`, and returns the lines of a trace with a fault in layer 2.
/// Each record has one row.
fn record_faulty_trace(options: &str) -> (TestDirectory, Vec<Value>) {
    let directory = TestDirectory::with_model("qwen2");
    let batched_lines = directory.record_anonymous_trace(&format!(
        "-m model.gguf --tokens 9,8,7,6,5,4 --inject activation@2 --detail layers {options}"
    ));
    let mut lines = vec![json!({"parity": 1, "tokens": [9, 8, 7, 6, 5, 4]})];
    for record in batched_lines.iter().filter(|line| line["values"].is_array()) {
        let width = get_width(record);
        let rows = record["values"].as_array().unwrap().chunks(width);
        for (pos, row) in (record["pos"].as_u64().unwrap()..).zip(rows) {
            lines.push(json!({"checkpoint": record["checkpoint"], "pos": pos, "shape": [1, width], "values": row}));
        }
    }
    (directory, lines)
}

fn get_width(record: &Value) -> usize {
    record["shape"][1].as_u64().unwrap() as usize
}

/// Formats `lines`, with `edit_record` applied to each line after the header.
fn format_edited_records(lines: &[Value], edit_record: impl Fn(&mut Value)) -> String {
    let mut lines = lines.to_vec();
    lines[1..].iter_mut().for_each(edit_record);
    format_json_lines(&lines)
}

#[test]
fn each_variant_gives_the_report_of_the_canonical_trace() {
    let (directory, lines) = record_faulty_trace("");
    let compare_text = |text: &str| {
        directory.write_file("trace.jsonl", text);
        directory.run_compare("trace.jsonl -m model.gguf --threads 1", 1)
    };
    let canonical = format_json_lines(&lines);
    let expected = compare_text(&canonical);
    assert_eq!(get_location(&expected).0, "blk.2.out");
    assert_eq!(get_cause(&expected).0, "activation");
    let assert_same_results = |report: &Value, variant: &str| {
        assert!(report["divergences"] == expected["divergences"], "{variant}");
        assert!(report["checkpoints"] == expected["checkpoints"], "{variant}");
    };

    let use_llama_cpp_name = |record: &mut Value| {
        record["checkpoint"] = json!(match record["checkpoint"].as_str().unwrap() {
            "embedding" => "inp_embd".into(),
            "output_norm" => "result_norm".into(),
            "logits" => "result_output".into(),
            layer_output => format!("l_out-{}", &layer_output[4..5]),
        });
    };
    let format_with_shape =
        |get_shape: fn(&Value) -> Value| format_edited_records(&lines, |record| record["shape"] = get_shape(record));
    let variants = [
        ("CRLF", canonical.replace('\n', "\r\n")),
        ("byte-order mark", format!("\u{feff}{canonical}")),
        ("blank lines", canonical.replace('\n', "\n\n  \n")),
        ("no trailing newline", canonical.trim_end().into()),
        ("reversed lines", format_json_lines(&Vec::from_iter(lines.iter().rev().cloned()))),
        ("duplicate records", canonical.repeat(2)),
        ("shape [width]", format_with_shape(|record| json!([get_width(record)]))),
        ("shape [1, heads, head_size]", format_with_shape(|record| json!([1, get_width(record) / 64, 64]))),
        ("shape as a string", format_with_shape(|record| json!(record["shape"].to_string()))),
        ("llama.cpp's names", format_edited_records(&lines, use_llama_cpp_name)),
    ];
    for (variant, text) in variants {
        assert_same_results(&compare_text(&text), variant);
    }

    let log: String = canonical.lines().map(|line| format!("INFO decode {{n=1}}\n[0.25] {line}\n")).collect();
    let report = compare_text(&log);
    assert_same_results(&report, "interleaved log lines");
    assert_diagnostic(&report, "notes", json!({"id": "skipped-lines", "side": "candidate", "line_count": lines.len()}));
    let output = directory.run_shell("cat trace.jsonl | llama-parity compare - -m model.gguf --threads 1 --json -");
    assert_same_results(&output.parse_json(), "standard input");
}

#[test]
fn legacy_dialects_give_a_verdict() {
    let (directory, lines) = record_faulty_trace("");
    let get_leading_values = |record: &Value| json!(record["values"].as_array().unwrap()[..16]);
    let numbered_records = lines.iter().filter_map(|line| {
        let codes = [("embedding", "C0"), ("blk.0.out", "C1"), ("output_norm", "C24"), ("logits", "C25")];
        let (_, code) = codes.into_iter().find(|(name, _)| line["checkpoint"] == *name)?;
        let values = get_leading_values(line);
        Some(json!({"team": "x", "ref": "ours", "chk": code, "tok": line["pos"], "dims": 16, "dtype": "f32", "values": values}))
    });
    directory.write_json_lines("numbered.jsonl", &Vec::from_iter(numbered_records));
    let report = directory.run_compare("numbered.jsonl -m model.gguf", 1);
    assert_eq!(get_location(&report).0, "output_norm");
    assert_eq!(get_checkpoint(&report, "blk.0.out")["status"], "ok");

    let named_records = lines.iter().filter(|line| line["checkpoint"] == "logits").map(|line| {
        let values = get_leading_values(line);
        json!({"ts": "0", "team": "x", "checkpoint": "logits", "token_idx": line["pos"], "shape": "[1,512]", "values": values})
    });
    directory.write_json_lines("named.jsonl", &Vec::from_iter(named_records));
    assert_eq!(get_location(&directory.run_compare("named.jsonl -m model.gguf --tokens 9,8,7,6,5,4", 1)).0, "logits");
}

#[test]
fn misaligned_and_implausible_traces_give_warnings_and_no_divergence() {
    let directory = TestDirectory::new();
    for (name, start, logit) in [("candidate", 0, 2.5), ("reference", 2, -1e18)] {
        let records = [0, 1, 2, 3].map(|index| {
            json!({"checkpoint": "logits", "token_idx": start + index, "shape": "[1,999]", "values": [logit, 1]})
        });
        directory.write_json_lines(name, &records);
    }
    let report = directory.run_compare("candidate reference", 3);
    let misalignment = json!({"id": "misaligned-positions", "candidate_start": 0, "reference_start": 2});
    assert_diagnostic(&report, "warnings", misalignment);
    assert!(list_diagnostic_ids(&report, "warnings").contains(&"implausible-reference-logit"));
}

#[test]
fn unknown_checkpoint_name_is_unchecked_and_gets_the_nearest_valid_name() {
    let (directory, mut lines) = record_faulty_trace("--layers 0");
    let cases = [
        ("blk.1.atn_q", "blk.1.attn_q"),
        ("embeddings", "embedding"),
        ("model.layers.3.self_attn.o_proj", "blk.3.attn_output"),
        ("layer_2", "blk.2.out"),
        ("blk.1.output", "blk.1.out"),
        ("Qcur-2", "blk.2.attn_q"),
        ("final_norm", "output_norm"),
    ];
    lines.extend(cases.map(|(name, _)| json!({"checkpoint": name, "shape": [1], "values": [0]})));
    directory.write_json_lines("trace.jsonl", &lines);
    let output = directory.run_command("compare trace.jsonl -m model.gguf --json -");
    assert_eq!(output.status, 1, "{}", output.stderr);
    let report = output.parse_json();
    for (name, nearest_name) in cases {
        assert_eq!(get_checkpoint(&report, name)["status"], "unchecked");
        assert_eq!(get_checkpoint(&report, name)["nearest"], nearest_name);
    }
    let terminal_report = output.stderr;
    assert!(terminal_report.contains("blk.1.atn_q (unknown; the nearest name is blk.1.attn_q)"), "{terminal_report}");
}

#[test]
fn malformed_trace_error_has_the_file_line_and_reason() {
    let (directory, lines) = record_faulty_trace("");
    let format_with_field = |line_number: usize, key: &str, value: Value| {
        let mut lines = lines.clone();
        lines[line_number - 1][key] = value;
        format_json_lines(&lines)
    };
    let side_file_record = r#"{"checkpoint":"embedding","shape":[1,256],"dtype":"f32","offset":0}"#;
    let cases = [
        (format_with_field(1, "model_hash", json!("xxh3:00")), "trace.jsonl:1: model_hash mismatch"),
        (
            format_with_field(3, "checkpoint", json!("blk.9.out")),
            "trace.jsonl:3: blk.9.out is not in model.gguf, which has 4 layers",
        ),
        (
            format_with_field(3, "shape", json!([2, 256])),
            "trace.jsonl:3: embedding: expected 512 values for shape [2, 256], found 256",
        ),
        (
            format_with_field(3, "pos", json!(0)),
            "trace.jsonl:3: embedding at position 0 is also on line 2, with different values",
        ),
        (format_json_lines(&lines).replacen("\"pos\":1,", "\"pos\":1,loading\n", 1), "trace.jsonl:3: malformed record"),
        (
            format!("{}\n{side_file_record}\n", lines[0]),
            "trace.jsonl:2: the values are in the side file trace.jsonl.bin, which cannot",
        ),
    ];
    for (text, expected_message) in cases {
        directory.write_file("trace.jsonl", text);
        directory.assert_error("compare trace.jsonl -m model.gguf", expected_message);
    }
    directory.write_file("trace.jsonl.bin", [0; 1000]);
    directory
        .assert_error("compare trace.jsonl -m model.gguf", "trace.jsonl:2: the side file trace.jsonl.bin is truncated");
}

#[test]
fn trace_whose_only_known_checkpoint_is_the_embedding_is_inconclusive() {
    let (directory, lines) = record_faulty_trace("");
    let misspell_name =
        |record: &mut Value| record["checkpoint"] = json!(record["checkpoint"].as_str().unwrap().replace('o', "0"));
    directory.write_file("trace.jsonl", format_edited_records(&lines, misspell_name));
    let report = directory.run_compare("trace.jsonl -m model.gguf", 3);
    assert_diagnostic(&report, "warnings", json!({"id": "only-embedding-compared"}));
}
