//! SmolLM2-135M-Instruct and GPT-2. `scripts/test` converts the models and runs these tests.

use llama_parity::gguf::MetadataValue;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

use crate::common::{
    TestDirectory, assert_all_ok, assert_fitted_parameter, count_divergences, get_cause, get_checkpoint, get_location,
    get_real_model_path, get_smollm2_path, read_weight_row,
};

#[test]
#[ignore = "needs the files of scripts/models"]
fn each_weight_type_passes_and_detects_an_injected_fault() {
    let directory = TestDirectory::new();
    for model in ["f16", "q8_0", "q4_k_m"].map(get_smollm2_path) {
        assert_eq!(assert_all_ok(&directory.run_compare(&format!("-m {model}"), 0)), 453);
        let report = directory.run_compare(&format!("-m {model} --inject rope-pairing"), 1);
        assert_eq!(get_location(&report), ("blk.0.q_rope", 1));
    }
}

#[test]
#[ignore = "needs the files of scripts/models"]
fn atypical_prompts_and_truncated_rows_pass() {
    let directory = TestDirectory::new();
    for model in ["f16", "q8_0", "q4_k_m"].map(get_smollm2_path) {
        for options in [
            "-p '日本語のテキスト 12345 ..... .....'",
            "-p 'a a a a a a a a a a a a a a a a' --first 16",
            "--first 1",
            "--tokens 504,30",
        ] {
            directory.run_compare(&format!("-m {model} {options}"), 0);
        }
    }
}

#[test]
#[ignore = "needs the files of scripts/models"]
fn generated_haiku_matches_llama_cpp() {
    let words =
        ["lantern", "glacier", "thirteen", "saffron", "monsoon", "pebble", "violin", "comet", "harvest", "ember"];
    let word = words.choose(&mut rand::rng()).unwrap();
    let prompt = format!("Write a haiku about GPU computing that includes the word \"{word}\".");
    let directory = TestDirectory::new();
    let model = get_smollm2_path("f16");
    let [candidate_text, reference_text] = ["rust", "llama.cpp"].map(|engine| {
        directory.run_checked(&format!(
            "generate {engine} -m {model} -p '{prompt}' -n 100 --trace {engine}.jsonl --detail layers"
        ))
    });
    println!("{word}:\n{candidate_text}");
    assert!(candidate_text.split_whitespace().count() > 5, "{word}: {candidate_text}");
    // llama.cpp is fed the candidate's tokens, so its top token is known even after the texts differ.
    let report = directory.run_compare(&format!("rust.jsonl -m {model}"), 0);
    let flips = get_checkpoint(&report, "logits")["flips"].as_array().unwrap();
    assert!(
        candidate_text == reference_text || flips.first().is_some_and(|flip| flip["near_tie"] == true),
        "{word}:\n{candidate_text}\n{reference_text}"
    );
}

#[test]
#[ignore = "needs the files of scripts/models"]
fn chat_template_is_applied_to_the_prompt() {
    let directory = TestDirectory::new();
    let model = get_smollm2_path("q8_0");
    let tokenize_prompt = |options: &str| {
        directory.run_checked(&format!("generate -m {model} -n 1 --trace trace.jsonl --detail layers {options}"));
        directory.read_json_lines("trace.jsonl")[1]["tokens"].clone()
    };
    let raw_prompt = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n";
    let tokens = tokenize_prompt("--system 'Be brief.' -p Hi");
    assert_eq!(tokens, tokenize_prompt(&format!("--raw -p '{raw_prompt}'")));
    assert_eq!(tokens[0], 1);
}

#[test]
#[ignore = "needs the files of scripts/models"]
fn both_engines_record_the_same_seven_checkpoints() {
    let directory = TestDirectory::new();
    let model = get_smollm2_path("f16");
    // The lines after the header, with each array of values replaced by its length.
    let [candidate_lines, reference_lines] = ["rust", "llama.cpp"].map(|engine| {
        let trace_name = format!("{engine}.jsonl");
        directory.run_checked(&format!(
            "record {engine} -m {model} -o {trace_name} --detail layers --layers 0,5,10,23 --first 16 --inline"
        ));
        let mut lines = directory.read_json_lines(&trace_name).split_off(1);
        for values in lines.iter_mut().filter_map(|line| line.get_mut("values")) {
            *values = values.as_array().unwrap().len().into();
        }
        lines
    });
    assert_eq!(candidate_lines, reference_lines);
    let names: Vec<_> = candidate_lines[1..8].iter().map(|line| line["checkpoint"].as_str().unwrap()).collect();
    assert_eq!(names, ["embedding", "blk.0.out", "blk.5.out", "blk.10.out", "blk.23.out", "output_norm", "logits"]);
    assert_eq!(candidate_lines[1]["values"], 37 * 16);
    assert_eq!(assert_all_ok(&directory.run_compare("rust.jsonl llama.cpp.jsonl", 0)), 7);
}

#[test]
#[ignore = "needs the files of scripts/models"]
fn wrong_norm_epsilon_is_diagnosed_with_int8_activations() {
    let directory = TestDirectory::new();
    let model = get_smollm2_path("q8_0");
    directory.write_modified_model(&model, "Q8_0", read_weight_row, |writer| {
        writer.set_metadata("llama.attention.layer_norm_rms_epsilon", MetadataValue::Float(1e-6)).unwrap()
    });
    directory.run_checked("record llama.cpp -m modified.gguf -o trace.jsonl");
    directory.anonymize_trace("trace.jsonl");
    let report = directory.run_compare(&format!("trace.jsonl -m {model}"), 1);
    assert_eq!(get_location(&report).0, "blk.0.attn_norm");
    assert_eq!(get_cause(&report), ("norm-epsilon", "candidate"));
    assert_fitted_parameter(&report, "norm-epsilon", 1e-6);
    assert!(report["candidate"]["arithmetic"]["8-bit activations in blocks of 32"].is_array());
    assert_eq!(count_divergences(&report), 1);
}

#[test]
#[ignore = "needs the files of scripts/models"]
fn tokenizer_sampler_and_detokenizer_faults_diverge_with_correct_tensors() {
    let directory = TestDirectory::new();
    let model = get_smollm2_path("q8_0");
    let record_tokens =
        |tokens: &str| directory.record_anonymous_trace(&format!("-m {model} --tokens {tokens} --detail layers"));
    let compare_with_line = |lines: &[Value], extra_line: Value, expected_status| {
        directory.write_json_lines("trace.jsonl", &[lines, &[extra_line]].concat());
        directory.run_compare(&format!("trace.jsonl -m {model}"), expected_status)
    };
    let tokens = [504, 3575, 282, 4649, 314];
    let lines = record_tokens(&tokens.map(|token| token.to_string()).join(","));
    let report =
        compare_with_line(&lines, json!({"pos": 0, "tokens": tokens, "prompt": "The capital of France is"}), 0);
    assert_eq!(report["prompt"], "The capital of France is");
    compare_with_line(&lines, json!({"pos": 4, "sampled": 7042, "text": " Paris"}), 0);
    let doubled_bos_lines = record_tokens("1,1,504");
    let cases = [
        (&lines, json!({"pos": 0, "tokens": tokens, "prompt": "The capital of Spain is"}), "tokens", 3),
        (&doubled_bos_lines, json!({}), "tokens", 1),
        (&lines, json!({"pos": 4, "sampled": 9}), "sampling", 4),
        (&lines, json!({"pos": 4, "sampled": 7042, "text": "ĠParis"}), "detokenizer", 4),
    ];
    for (lines, extra_line, cause, position) in cases {
        let report = compare_with_line(lines, extra_line, 1);
        assert_eq!(get_cause(&report), (cause, "candidate"));
        assert_eq!(get_location(&report).1, position);
    }
}

#[test]
#[ignore = "needs the files of scripts/models"]
fn prompts_of_only_attention_sinks_pass() {
    let directory = TestDirectory::new();
    let model = get_smollm2_path("f16");
    for tokens in ["1,2", "0,0,0,0", "100,100,100,100,100,100,100,100"] {
        for options in ["--detail layers", "--detail layers --flash-attn off", "--detail layers --layers 0,5,10,23"] {
            directory.run_compare(&format!("-m {model} --tokens {tokens} {options}"), 0);
        }
    }
}

#[test]
#[ignore = "needs the files of scripts/models"]
fn sketch_passes_another_engine_whose_rounding_error_is_concentrated_in_one_column() {
    let directory = TestDirectory::new();
    let chat_prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n";
    for (variant, prompt) in [("q8_0", chat_prompt), ("q4_k_m", &"a ".repeat(60))] {
        let model = get_smollm2_path(variant);
        directory.run_checked(&format!(
            "record llama.cpp -m {model} -p '{prompt}' --detail layers --sketch -o sketch.jsonl"
        ));
        directory.run_compare(&format!("rust:cpu sketch.jsonl -m {model}"), 0);
    }
}

#[test]
#[ignore = "needs the files of scripts/models"]
fn gpt2_generates_text_passes_and_detects_an_injected_fault() {
    let directory = TestDirectory::new();
    let f16_model = get_real_model_path("gpt2", "f16");
    let text =
        directory.run_checked(&format!("generate rust:cpu -m {f16_model} -p 'Monday, Tuesday, Wednesday,' -n 3"));
    assert_eq!(text.trim(), "Thursday, Friday");
    for model in [f16_model, get_real_model_path("gpt2", "q8_0")] {
        assert_eq!(assert_all_ok(&directory.run_compare(&format!("rust:cpu -m {model}"), 0)), 147);
        assert_eq!(assert_all_ok(&directory.run_compare(&format!("rust:cpu -m {model} --detail layers"), 0)), 15);
        let report = directory.run_compare(&format!("rust:cpu -m {model} --inject activation@7"), 1);
        assert_eq!(get_location(&report).0, "blk.7.ffn_act");
        assert_eq!(get_cause(&report), ("activation", "candidate"));
    }
}

#[test]
#[ignore = "needs the files of scripts/models"]
fn chat_template_has_time_and_memory_limits() {
    let directory = TestDirectory::new();
    let nested_loops = "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}";
    let exponential_string =
        "{% set n = namespace(s='x') %}{% for _ in range(50) %}{% set n.s = n.s ~ n.s %}{% endfor %}";
    for template in [nested_loops, exponential_string] {
        directory.write_modified_model(&get_smollm2_path("f16"), "F16", read_weight_row, |writer| {
            writer.set_metadata("tokenizer.chat_template", MetadataValue::String(template.into())).unwrap()
        });
        directory
            .assert_error("generate rust:cpu -m modified.gguf -p hello", "cannot render the model's chat template");
    }
}
