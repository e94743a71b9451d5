//! The CPU engine, compared with llama.cpp and with itself.

use llama_parity::gguf::WeightType;

use crate::common::{
    OPTIONAL_CHECKPOINTS, TestDirectory, assert_all_ok, format_tokens_option, get_checkpoint, get_location,
    get_max_relative_l2,
};

/// The `synth` arguments of each model, and its checkpoint count per layer with [`OPTIONAL_CHECKPOINTS`].
const MODELS: [(&str, usize); 8] = [
    ("llama", 18),
    ("llama --tied --rope-factors --rope-base 500000", 18),
    ("qwen2", 18),
    ("qwen2 --tied --width 224 --heads 14 --ffn 301 --vocab 1001", 18),
    ("qwen3 --head-size 128 --kv-heads 4", 20),
    ("qwen3 --rope-scaling yarn", 20),
    ("qwen3moe", 22),
    ("phi3", 18),
];

#[test]
fn each_architecture_matches_llama_cpp_to_f32_rounding() {
    for (model, checkpoints_per_layer) in MODELS {
        let directory = TestDirectory::with_model(&format!("{model} --type F32"));
        let report =
            directory.run_compare(&format!("rust:cpu -m model.gguf --cache-type f32 {OPTIONAL_CHECKPOINTS}"), 0);
        assert_eq!(assert_all_ok(&report), 4 * checkpoints_per_layer + 3, "{model}");
        let max_error = get_max_relative_l2(&report);
        assert!(max_error < 1e-4, "{model}: {max_error}");
    }
}

#[test]
fn each_architecture_matches_the_single_threaded_result_with_three_threads() {
    for (model, _) in MODELS {
        let directory = TestDirectory::with_model(&format!("{model} --type F32"));
        let options = format!("-m model.gguf {OPTIONAL_CHECKPOINTS}");
        directory.run_checked(&format!("record rust:cpu {options} --threads 1 -o reference.jsonl"));
        let report = directory.run_compare(&format!("rust:cpu reference.jsonl {options} --threads 3"), 0);
        assert_all_ok(&report);
        let max_error = get_max_relative_l2(&report);
        assert!(max_error < 2e-5, "{model}: {max_error}");
    }
}

#[test]
fn fault_in_one_layer_is_located_in_that_layer() {
    let directory = TestDirectory::with_model("qwen2").enable_multithreading();
    let report = directory.run_compare("-m model.gguf --inject rope-pairing@2", 1);
    assert_eq!(get_location(&report), ("blk.2.q_rope", 1));
    assert_eq!(get_checkpoint(&report, "blk.2.attn_q")["status"], "ok");
    assert_eq!(get_checkpoint(&report, "logits")["status"], "inherited");
    let report = directory.run_compare("-m model.gguf --inject rope-pairing@2 --detail layers", 1);
    assert_eq!(get_location(&report).0, "blk.2.out");
}

#[test]
fn every_weight_type_passes() {
    let weight_types: Vec<_> = WeightType::iter_all().collect();
    assert!(weight_types.len() > 20);
    for weight_type in weight_types {
        let directory =
            TestDirectory::with_model(&format!("llama --layers 1 --ffn 256 --vocab 32 --type {weight_type}"));
        assert_all_ok(&directory.run_compare("rust:cpu -m model.gguf", 0));
    }
}

#[test]
fn llama_cpp_passes_with_each_of_its_settings() {
    let directory = TestDirectory::with_model("qwen2");
    for settings in
        ["--flash-attn off --threads 1", "--also k_cache,v_cache", "--cache-type q8_0", "--cache-type bf16 --threads 3"]
    {
        assert_all_ok(&directory.run_compare(&format!("-m model.gguf {settings}"), 0));
    }
}

#[test]
fn f32_and_f64_engines_differ_by_f32_rounding() {
    let report = TestDirectory::with_model("qwen3").run_compare("rust:cpu rust:f64 -m model.gguf", 0);
    let max_error = get_max_relative_l2(&report);
    assert!(max_error > 1e-8 && max_error < 2e-5, "{max_error}");
}

#[test]
fn prefill_and_decode_give_the_same_values() {
    let directory = TestDirectory::with_model("qwen2").enable_multithreading();
    let options = format!("rust:cpu -m model.gguf {OPTIONAL_CHECKPOINTS}");
    let generated = directory.run_checked(&format!("generate {options} --tokens 7 -n 30 --trace decode.jsonl"));
    directory.run_checked(&format!("record {options} --tokens '7 {generated}' -o prefill.jsonl"));
    let report = directory.run_compare("decode.jsonl prefill.jsonl", 0);
    assert_eq!(assert_all_ok(&report), 75);
    assert_eq!(get_checkpoint(&report, "blk.3.attn_probs")["positions"], 30);
    assert!(get_max_relative_l2(&report) < 2e-5);
}

#[test]
fn long_prompt_is_split_into_forward_calls() {
    let directory = TestDirectory::with_model("llama --layers 1");
    let report = directory.run_compare(&format!("-m model.gguf {}", format_tokens_option(700)), 0);
    assert_eq!(get_checkpoint(&report, "logits")["positions"], 700);
}

#[test]
fn generation_is_greedy_or_seeded() {
    let directory = TestDirectory::with_model("llama --type F32");
    let generate_tokens =
        |options: &str| directory.run_checked(&format!("generate {options} -m model.gguf --tokens 1,2,3 -n 20"));
    let greedy = generate_tokens("rust");
    assert_eq!(greedy.split_whitespace().count(), 20);
    assert_eq!(generate_tokens("llama.cpp --flash-attn off --cache-type f32"), greedy);
    assert_eq!(generate_tokens("--temperature 5 --top-k 1"), greedy);
    assert_eq!(generate_tokens("--temperature 5 --top-p 0.0001"), greedy);
    let sampled = generate_tokens("--temperature 1 --seed 4");
    assert_eq!(generate_tokens("--temperature 1 --seed 4"), sampled);
    assert_ne!(generate_tokens("--temperature 1 --seed 5"), sampled);
}

#[test]
fn generated_trace_has_the_last_logits_of_each_call_and_matches_the_other_engine() {
    let directory = TestDirectory::with_model("qwen2");
    for (candidate, reference) in [("rust", "llama.cpp"), ("llama.cpp", "rust")] {
        directory
            .run_checked(&format!("generate {candidate} -m model.gguf --tokens 5,6,7,8,9 -n 3 --trace trace.jsonl"));
        let report = directory.run_compare(&format!("trace.jsonl {reference} -m model.gguf"), 0);
        assert_eq!(assert_all_ok(&report), 63);
        assert_eq!(get_checkpoint(&report, "logits")["positions"], 3);
    }
}

#[test]
fn long_context_passes_without_a_replay() {
    let directory = TestDirectory::with_model("qwen2 --layers 2 --width 64 --heads 1 --kv-heads 1 --ffn 64");
    let tokens_option = format_tokens_option(6000);
    for engine in ["rust:cpu", "llama.cpp"] {
        directory.run_checked(&format!("record {engine} -m model.gguf {tokens_option} -o {engine}.jsonl"));
    }
    assert_all_ok(&directory.run_compare("./rust:cpu.jsonl llama.cpp.jsonl", 0));
}
