//! Generating models with `synth`, and rejecting models and inputs that cannot be run correctly.

use std::fs;

use llama_parity::gguf::{Gguf, GgufWriter, MetadataValue, Weight};

use crate::common::{CommandOutput, TestDirectory, get_cause, get_location, read_trace_row, read_weight_row};

/// Writes `modified.gguf`: `model.gguf` with `edit_row` applied to each row of each weight named `*{suffix}`.
fn write_model_with_weights(directory: &TestDirectory, suffix: &str, edit_row: fn(&mut [f32])) {
    let compute_row = |weight: &Weight, row_index| {
        let mut row = read_weight_row(weight, row_index);
        if weight.name.ends_with(suffix) {
            edit_row(&mut row);
        }
        row
    };
    directory.write_modified_model("model.gguf", "F16", compute_row, |_| {});
}

/// Writes `modified.gguf`: `model.gguf` with the metadata `key` set to `value`.
fn write_model_with_metadata(directory: &TestDirectory, key: &str, value: MetadataValue) {
    directory
        .write_modified_model("model.gguf", "F16", read_weight_row, |writer| writer.set_metadata(key, value).unwrap());
}

#[test]
fn synth_is_deterministic_for_a_seed() {
    let directory = TestDirectory::with_model("qwen3").enable_multithreading();
    directory.run_checked("synth qwen3 -o same-seed.gguf");
    directory.run_checked("synth qwen3 -o other-seed.gguf --seed 1");
    assert!(directory.read_bytes("model.gguf") == directory.read_bytes("same-seed.gguf"));
    assert!(directory.read_bytes("model.gguf") != directory.read_bytes("other-seed.gguf"));
}

#[test]
fn synthetic_biases_norms_and_attention_each_affect_the_logits() {
    let directory = TestDirectory::with_model("qwen2");
    let compute_logits = |model: &str| {
        directory.run_checked(&format!("record rust -m {model} -o trace.jsonl --detail layers"));
        read_trace_row(&directory.open_trace("trace.jsonl"), "logits", 0, 51)
    };
    let healthy_logits = compute_logits("model.gguf");
    let squared_norm: f32 = healthy_logits.iter().map(|value| value * value).sum();
    let assert_logits_change = |suffix: &str, edit_row: fn(&mut [f32])| {
        write_model_with_weights(&directory, suffix, edit_row);
        let logits = compute_logits("modified.gguf");
        let squared_error: f32 =
            logits.iter().zip(&healthy_logits).map(|(modified, healthy)| (modified - healthy).powi(2)).sum();
        assert!((squared_error / squared_norm).sqrt() > 0.1, "{suffix}");
    };
    assert_logits_change("attn_q.bias", |row| row.fill(0.0));
    assert_logits_change("attn_v.bias", |row| row.fill(0.0));
    assert_logits_change("ffn_norm.weight", |row| row.fill(1.0));
    assert_logits_change("attn_k.weight", |row| row.iter_mut().for_each(|value| *value *= 0.7));
}

#[test]
fn nan_weight_diverges_on_both_sides() {
    let directory = TestDirectory::with_model("llama");
    write_model_with_weights(&directory, "blk.2.ffn_norm.weight", |row| row[0] = f32::NAN);
    let report = directory.run_compare("rust:cpu rust:f64 -m modified.gguf", 1);
    assert_eq!(get_location(&report).0, "blk.2.ffn_norm");
    assert_eq!(get_cause(&report), ("non-finite", "both"));
}

#[test]
fn synth_rejects_invalid_shapes_and_paths_without_writing_a_file() {
    let directory = TestDirectory::new();
    directory.assert_error(
        "synth llama --heads 4 --kv-heads 3 -o model.gguf",
        "head count (4) is not a multiple of the KV head count (3)",
    );
    directory.assert_error("synth llama --width 96 --type Q4_K -o model.gguf", "blocks of 256");
    directory.assert_error("synth llama -o missing/model.gguf", "parent directory does not exist");
    assert_eq!(fs::read_dir(directory.get_path("")).unwrap().count(), 0);
}

#[test]
fn missing_or_truncated_model_is_a_one_line_error() {
    let directory = TestDirectory::with_model("llama");
    directory.assert_error("compare -m missing.gguf", "missing.gguf: No such file");
    directory.assert_error("compare", "pass -m MODEL");
    directory.assert_error("compare -m hf:owner/repository", "hf:OWNER/REPO/FILE");
    let bytes = directory.read_bytes("model.gguf");
    let cases = [(0, "not a GGUF"), (4, "truncated"), (300, "truncated"), (bytes.len() - 1, "truncated")];
    for (length, expected_message) in cases {
        directory.write_file("prefix.gguf", &bytes[..length]);
        directory.assert_error("compare -m prefix.gguf", expected_message);
    }
}

#[test]
fn unsupported_or_inconsistent_metadata_and_tensors_are_rejected() {
    let directory = TestDirectory::with_model("llama");
    let cases = [
        ("general.architecture", MetadataValue::String("mamba".into()), "architecture \"mamba\" has no graph"),
        ("llama.rope.scaling.yarn_beta_fast", MetadataValue::Float(4.0), "llama.rope.scaling.yarn_beta_fast"),
        ("llama.block_count", MetadataValue::Int(4_000_000_000), "and only 39 tensors"),
        ("llama.attention.sliding_window", MetadataValue::Int(16), "llama.attention.sliding_window"),
        (
            "llama.attention.head_count",
            MetadataValue::String("four".into()),
            "expected a positive integer, found \"four\"",
        ),
        ("llama.block_count", MetadataValue::Int(5), "no tensor blk.4.attn_norm.weight"),
        ("llama.feed_forward_length", MetadataValue::Int(500), "expected 500 by 256"),
    ];
    for (key, value, expected_message) in cases {
        write_model_with_metadata(&directory, key, value);
        directory.assert_error("record rust -m modified.gguf -o trace.jsonl", expected_message);
    }
    directory.write_modified_model("model.gguf", "F16", read_weight_row, |writer| {
        writer.add_tensor("blk.0.attn_sinks.weight", 1, 4, |_| vec![0.0; 4])
    });
    directory.assert_error("record rust -m modified.gguf -o trace.jsonl", "blk.0.attn_sinks.weight");
}

#[test]
fn llama_cpp_failure_or_abort_is_a_one_line_error() {
    let directory = TestDirectory::with_model("llama");
    write_model_with_metadata(&directory, "llama.block_count", MetadataValue::Int(5));
    directory.assert_error("record llama.cpp -m modified.gguf -o trace.jsonl", "llama.cpp exited with status 2");
    write_model_with_metadata(&directory, "llama.block_count", MetadataValue::Int(100_000));
    directory.assert_error("record llama.cpp -m modified.gguf -o trace.jsonl", "llama.cpp crashed");
    directory.assert_error("record llama.cpp:vulkan -m model.gguf -o trace.jsonl", "finds no vulkan device");
    directory.assert_error("record llama.cpp@. -m model.gguf -o trace.jsonl", "BUILD_SHARED_LIBS");
}

#[test]
fn arguments_that_are_invalid_for_the_model_are_rejected() {
    let directory = TestDirectory::with_model("llama");
    let cases = [
        ("--tokens 1,512", "token 512 is not in the model's vocabulary"),
        ("llama.cpp --tokens 1,512", "token 512 is not in the model's vocabulary"),
        ("-p hello", "has no tokenizer"),
        ("--layers 0,4", "the model has 4"),
        ("--inject rope-pairing@4", "cannot inject rope-pairing@4: the model has 4 layers"),
    ];
    for (arguments, expected_message) in cases {
        directory.assert_error(&format!("compare {arguments} -m model.gguf"), expected_message);
    }
}

#[test]
fn cuda_without_a_device_is_an_error() {
    let directory = TestDirectory::with_model("llama");
    let mut command = directory.create_command("compare rust:cuda -m model.gguf");
    let output = CommandOutput::from_command(command.env("CUDA_VISIBLE_DEVICES", ""));
    assert!(
        output.status == 2 && output.stderr.starts_with("error: the candidate failed: cannot run on CUDA: "),
        "{}",
        output.stderr
    );
}

#[test]
fn split_model_opens_from_any_of_its_files() {
    let directory = TestDirectory::with_model("qwen2");
    let model = Gguf::open(&directory.get_path("model.gguf")).unwrap();
    let weights: Vec<_> = model.iter_weights().collect();
    for (part_index, part_weights) in weights.chunks(weights.len().div_ceil(3)).enumerate() {
        let mut writer = if part_index == 0 { GgufWriter::with_metadata_from(&model) } else { GgufWriter::default() };
        writer.set_split_metadata(part_index as u16, 3, weights.len() as i32);
        for &weight in part_weights {
            writer.add_tensor(&weight.name, weight.row_count, weight.width, |index| read_weight_row(weight, index));
        }
        let path = directory.get_path(&format!("split-{:05}-of-00003.gguf", part_index + 1));
        writer.write_file(&path, "F16".parse().unwrap()).unwrap();
    }
    let single_file_report = directory.run_compare("rust:cpu -m model.gguf", 0);
    let split_report = directory.run_compare("rust:cpu -m split-00002-of-00003.gguf", 0);
    assert_eq!(split_report["checkpoints"], single_file_report["checkpoints"]);
    directory.run_shell_checked("mv split-00003-of-00003.gguf renamed.gguf");
    directory.assert_error("compare -m split-00001-of-00003.gguf", "split-00003-of-00003.gguf: No such file");
    directory.assert_error("compare -m renamed.gguf", "is one of 3 files");
}
