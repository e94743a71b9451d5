//! `cmd:` sources, with the example engines in C, CUDA, transformers and candle.

use llama_parity::gguf::MetadataValue;
use serde_json::json;

use crate::common::{
    TestDirectory, append_second_sequence, assert_all_ok, assert_diagnostic, get_cause, get_checkpoint, get_location,
    get_python_path, get_repository_path, get_smollm2_path, list_diagnostic_ids, read_unpermuted_row, read_weight_row,
};

/// Creates a directory with `model.gguf`, and the example that `compile_command` builds as `./engine`.
fn build_c_engine(compile_command: &str) -> TestDirectory {
    let directory = TestDirectory::with_model("llama --type F32");
    directory.run_shell_checked(&format!(
        "llama-parity export c && llama-parity export c-example && {compile_command} -o engine -lm"
    ));
    directory
}

/// Returns the quoted source argument for SmolLM2 in transformers.
fn format_transformers_source(dtype: &str) -> String {
    let python = get_python_path();
    let package = get_repository_path("parity/python");
    let script = get_repository_path("examples/python/hugging_face.py");
    format!("'cmd:PYTHONPATH=\"{package}\" \"{python}\" -B \"{script}\" HuggingFaceTB/SmolLM2-135M-Instruct {dtype}'")
}

#[test]
fn command_source_works_as_either_side() {
    let directory = build_c_engine("cc -std=c99 -O2 -pthread -Wall -Wextra -pedantic -Werror engine.c");
    // The command's stdout must not be part of the report, and its paths must be valid after it changes directory.
    let report = directory.run_compare("'cmd:echo hello; start=$PWD; cd /; $start/engine' -m model.gguf", 0);
    assert_eq!(assert_all_ok(&report), 7);
    assert_eq!(get_checkpoint(&report, "logits")["positions"], 52);
    assert_eq!(report["details"]["notes"], json!([]));

    let report = directory.run_compare("rust:cpu cmd:./engine -m model.gguf --layers 1 --first 8 --tokens 5,6,7", 0);
    assert_eq!(assert_all_ok(&report), 4);
    assert_eq!(get_checkpoint(&report, "logits")["values"], 24);

    directory.run_checked("record cmd:./engine -m model.gguf -o trace.jsonl --tokens 5,6,7,8 --layers 2");
    let report =
        directory.run_compare("'cmd:cp $PARITY_PROBE probe; ./engine' trace.jsonl -m model.gguf --layers 2", 0);
    assert_eq!(assert_all_ok(&report), 4);
    assert_eq!(directory.read_text("probe"), "5\n6\n7\n8\n");

    let report = directory.run_compare("'cmd:PARITY_CALLS=3 ./engine' -m model.gguf", 0);
    assert_diagnostic(&report, "notes", json!({"id": "incomplete-probe", "engine": "cmd:PARITY_CALLS=3 ./engine"}));

    directory.write_modified_model("model.gguf", "F32", read_unpermuted_row, |_| {});
    let report = directory.run_compare("'cmd:PARITY_MODEL=modified.gguf ./engine' -m model.gguf", 1);
    assert!(report["first_divergence"]["origin"].as_str().unwrap().starts_with("engine.c:"));
}

#[test]
fn command_that_writes_no_trace_is_an_error() {
    let directory = TestDirectory::with_model("llama");
    directory.assert_error("compare 'cmd:exit 7' -m model.gguf", "cmd:exit 7 ended with exit status: 7");
    directory.assert_error("compare cmd:true -m model.gguf", "wrote nothing");
    directory
        .assert_error("compare 'cmd:echo hello >$PARITY_TRACE' -m model.gguf", "$PARITY_TRACE): this is not a trace");
    directory.assert_error("compare cmd:true", "needs a model");
}

#[test]
fn probe_is_matched_after_a_warm_up_sequence() {
    let directory = TestDirectory::with_model("llama");
    let probe_options = "-m model.gguf --tokens 5,6,7,8";
    let mut lines = directory.record_anonymous_trace("-m model.gguf --tokens 9,9");
    append_second_sequence(&mut lines, directory.record_anonymous_trace(probe_options));
    directory.write_json_lines("candidate.jsonl", &lines);
    directory.run_checked(&format!("record llama.cpp {probe_options} -o reference.jsonl"));
    for reference in ["llama.cpp", "reference.jsonl"] {
        let arguments = format!("'cmd:cp candidate.jsonl $PARITY_TRACE' {reference} {probe_options}");
        let report = directory.run_compare(&arguments, 0);
        assert_eq!(assert_all_ok(&report), 63);
        assert!(!list_diagnostic_ids(&report, "notes").contains(&"incomplete-probe"), "{}", report["details"]);
    }
}

#[test]
#[ignore = "needs the packages of scripts/python, and the files of scripts/models"]
fn transformers_passes_and_a_wrong_conversion_is_attributed_to_the_model_file() {
    let directory = TestDirectory::new();
    let f16_model = get_smollm2_path("f16");
    directory.write_modified_model(&f16_model, "F16", read_unpermuted_row, |_| {});
    for dtype in ["float32", "bfloat16"] {
        directory.run_checked(&format!("record {} -m {f16_model} -o trace.jsonl", format_transformers_source(dtype)));
        for variant in ["f16", "q8_0", "q4_k_m"] {
            let report = directory.run_compare(&format!("trace.jsonl -m {}", get_smollm2_path(variant)), 0);
            assert_eq!(assert_all_ok(&report), 3 + 30 * 13, "{dtype} {variant}");
        }
        for (detail, checkpoint) in [("ops", "blk.0.attn"), ("layers", "blk.0.out")] {
            let report = directory.run_compare(&format!("trace.jsonl -m modified.gguf --detail {detail}"), 1);
            assert_eq!(get_location(&report).0, checkpoint);
            assert_eq!(get_cause(&report), ("qk-permutation", "model"));
        }
    }
    directory.write_modified_model(&f16_model, "Q8_0", read_weight_row, |writer| {
        writer.set_metadata("llama.rope.freq_base", MetadataValue::Float(1e4)).unwrap()
    });
    assert_eq!(get_cause(&directory.run_compare("trace.jsonl -m modified.gguf", 1)), ("rope-base", "model"));
}

#[test]
#[ignore = "builds candle, and needs the files of scripts/models"]
fn candle_passes_and_diverges_with_unpermuted_weights() {
    let directory = TestDirectory::new();
    let target_directory = concat!(env!("CARGO_TARGET_TMPDIR"), "/candle");
    directory.run_shell_checked(&format!(
        "cargo build --quiet --locked --manifest-path '{}' --target-dir '{target_directory}'",
        get_repository_path("examples/candle/Cargo.toml")
    ));
    let engine = format!("\"{target_directory}/debug/candle-parity\"");
    for variant in ["q8_0", "q4_k_m"] {
        let report = directory.run_compare(&format!("'cmd:{engine}' -m {}", get_smollm2_path(variant)), 0);
        assert_eq!(assert_all_ok(&report), 1);
        assert_eq!(get_checkpoint(&report, "logits")["positions"], 6);
    }
    // The negative control: with only logits recorded, a wrong file must still diverge.
    let model = get_smollm2_path("q8_0");
    directory.write_modified_model(&model, "Q8_0", read_unpermuted_row, |_| {});
    let report = directory.run_compare(&format!("'cmd:PARITY_MODEL=modified.gguf {engine}' -m {model}"), 1);
    assert_eq!(get_cause(&report), ("qk-permutation", "candidate"));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_example_passes_and_detects_a_wrong_rope_base() {
    let directory = build_c_engine("nvcc -Werror all-warnings engine.cu");
    assert_eq!(assert_all_ok(&directory.run_compare("cmd:./engine -m model.gguf", 0)), 7);
    let output = directory.run_command(
        "record 'cmd:compute-sanitizer --error-exitcode 1 ./engine' -m model.gguf -o trace.jsonl --tokens 1,2,3",
    );
    assert!(output.stderr.contains("0 errors"), "{}", output.stderr);
    directory.run_shell_checked("sed -i 's/pos, model.rope_base/pos, 1e6f/' engine.cu && nvcc engine.cu -o engine");
    assert_eq!(get_cause(&directory.run_compare("cmd:./engine -m model.gguf", 1)), ("rope-base", "candidate"));
}
