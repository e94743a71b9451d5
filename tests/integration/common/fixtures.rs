//! Test inputs: weights, token lists and traces.

use llama_parity::gguf::Weight;
use llama_parity::trace::{Position, Trace};
use serde_json::{Value, json};

use super::TestDirectory;

/// The option that also records the checkpoints that are off by default.
pub const OPTIONAL_CHECKPOINTS: &str = "--also attn_probs,k_cache,v_cache";

/// Returns a `--tokens` option with `token_count` ids that are spread over a vocabulary of 512.
pub fn format_tokens_option(token_count: usize) -> String {
    let tokens: Vec<_> = (0..token_count).map(|index| (index * 37 % 512).to_string()).collect();
    format!("--tokens {}", tokens.join(","))
}

pub fn read_weight_row(weight: &Weight, row_index: usize) -> Vec<f32> {
    weight.dequantize_rows(row_index..row_index + 1)
}

pub fn read_scaled_row(weight: &Weight, row_index: usize, factor: f32) -> Vec<f32> {
    read_weight_row(weight, row_index).iter().map(|value| value * factor).collect()
}

/// Maps `index` in the split-halves layout to the index in the interleaved layout, for a head size of 64.
pub fn map_to_interleaved_index(index: usize) -> usize {
    index - index % 64 + index % 32 * 2 + index % 64 / 32
}

/// Reads a row of a llama with a head size of 64, as a converter that omits the Q/K permutation writes it.
pub fn read_unpermuted_row(weight: &Weight, row_index: usize) -> Vec<f32> {
    let is_q_or_k = weight.name.ends_with("attn_q.weight") || weight.name.ends_with("attn_k.weight");
    read_weight_row(weight, if is_q_or_k { map_to_interleaved_index(row_index) } else { row_index })
}

#[track_caller]
pub fn read_trace_row(trace: &Trace, checkpoint: &str, seq: u32, pos: usize) -> Vec<f32> {
    trace.rows(checkpoint.parse().unwrap()).get(Position { seq, pos }).unwrap().to_vec()
}

pub fn format_json_lines(lines: &[Value]) -> String {
    lines.iter().map(|line| format!("{line}\n")).collect()
}

/// Iterates over the records in `lines` whose checkpoint name satisfies `predicate`.
pub fn select_records(lines: &mut [Value], predicate: impl Fn(&str) -> bool) -> impl Iterator<Item = &mut Value> {
    lines.iter_mut().filter(move |line| line["checkpoint"].as_str().is_some_and(&predicate))
}

/// Replaces each value of the checkpoints whose names end with `suffix` by `map_value(position, column, value)`.
pub fn map_record_values(lines: &mut [Value], suffix: &str, map_value: impl Fn(usize, usize, f64) -> f64) {
    for record in select_records(lines, |name| name.ends_with(suffix)) {
        let start = record["pos"].as_u64().unwrap() as usize;
        let width = record["shape"][1].as_u64().unwrap() as usize;
        for (index, value) in record["values"].as_array_mut().unwrap().iter_mut().enumerate() {
            *value = map_value(start + index / width, index % width, value.as_f64().unwrap()).into();
        }
    }
}

/// Appends the trace `other_lines`, without its header, to `lines` as sequence 1.
pub fn append_second_sequence(lines: &mut Vec<Value>, other_lines: Vec<Value>) {
    for mut line in other_lines.into_iter().skip(1) {
        line["seq"] = 1.into();
        lines.push(line);
    }
}

/// Creates a directory with `model.gguf` and its anonymous trace `trace.jsonl`. Also returns the lines of that trace.
pub fn create_model_and_trace(synth_arguments: &str, record_options: &str) -> (TestDirectory, Vec<Value>) {
    let directory = TestDirectory::with_model(synth_arguments);
    let lines = directory.record_anonymous_trace(&format!("-m model.gguf {record_options}"));
    directory.write_json_lines("trace.jsonl", &lines);
    (directory, lines)
}

/// Writes a trace that has only logits. `rows` is an array with one row for each position from 0.
pub fn write_logits_trace(directory: &TestDirectory, name: &str, tokens: &[u32], rows: Value) {
    let mut lines = vec![json!({"parity": 1, "tokens": tokens, "weight_types": ["F16"]})];
    for (pos, row) in rows.as_array().unwrap().iter().enumerate() {
        let width = row.as_array().unwrap().len();
        lines.push(json!({"checkpoint": "logits", "pos": pos, "shape": [1, width], "dtype": "f32", "values": row}));
    }
    directory.write_json_lines(name, &lines);
}

/// Creates a directory with two traces of the tokens 1 and 2, `candidate` and `reference`, that have only logits.
pub fn create_logits_traces(candidate_rows: Value, reference_rows: Value) -> TestDirectory {
    let directory = TestDirectory::new();
    write_logits_trace(&directory, "candidate", &[1, 2], candidate_rows);
    write_logits_trace(&directory, "reference", &[1, 2], reference_rows);
    directory
}
