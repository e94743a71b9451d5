//! The CUDA engine. `docs/cuda.md` says how to run these tests.

use std::env;
use std::path::Path;

use llama_parity::engine::cpu::CpuEngine;
use llama_parity::engine::cuda::{CaptureMode, CudaEngine};
use llama_parity::engine::{Engine, EngineConfig, ForwardCall, LogitRows, RecordingConfig};
use llama_parity::graph::Model;
use llama_parity::llama_cpp::Tokenizer;
use llama_parity::source::{Probe, ProbeKind};
use llama_parity::trace::{Encoding, Header, Position, Selection, Stage};

use crate::architectures::check_architectures;
use crate::common::{
    CommandOutput, OPTIONAL_CHECKPOINTS, TestDirectory, assert_all_ok, format_tokens_option, get_location,
    get_max_relative_l2, get_smollm2_path,
};

/// Creates a directory with `model.gguf`. Its commands are multithreaded, because some of these models are large.
fn create_model(synth_arguments: &str) -> TestDirectory {
    let directory = TestDirectory::new().enable_multithreading();
    directory.run_checked(&format!("synth {synth_arguments} -o model.gguf"));
    directory
}

/// Returns the quoted source argument for the CUDA build of llama.cpp.
fn get_llama_cuda_source() -> String {
    let prefix = env::var("PARITY_LLAMA_CUDA").expect("PARITY_LLAMA_CUDA must be set to a CUDA build of llama.cpp");
    format!("'llama.cpp:cuda@{prefix}'")
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_matches_the_cpu_to_f32_rounding() {
    for model in [
        "llama --rope-factors",
        "qwen2 --tied --width 224 --heads 14 --ffn 301 --vocab 1001",
        "qwen3 --head-size 160",
        "gemma3",
        "phi3",
        "gpt2",
        "qwen3moe --ffn 301",
    ] {
        let directory = create_model(&format!("{model} --type F32"));
        for tokens_option in [String::new(), format_tokens_option(7), format_tokens_option(600)] {
            let arguments = format!("rust:cuda rust:f64 -m model.gguf {OPTIONAL_CHECKPOINTS} {tokens_option}");
            let report = directory.run_compare(&arguments, 0);
            assert!(assert_all_ok(&report) >= 63, "{model}");
            let max_error = get_max_relative_l2(&report);
            assert!(max_error < 5e-5, "{model}: {max_error}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_weight_type_passes_and_detects_an_injected_fault() {
    for weight_type in ["F16", "BF16", "Q8_0", "Q4_K_M", "Q4_0", "Q5_0", "Q5_K", "Q3_K"] {
        let directory = create_model(&format!("qwen2 --type {weight_type}"));
        let report = directory.run_compare("-m model.gguf", 0);
        assert_eq!(assert_all_ok(&report), 63);
        assert_eq!(report["candidate"]["name"], "rust:cuda");
        let report = directory.run_compare("rust:cuda -m model.gguf --inject rope-pairing", 1);
        assert_eq!(get_location(&report), ("blk.0.q_rope", 1));
    }
}

#[test]
#[ignore = "needs a GPU, and a CUDA build of llama.cpp in PARITY_LLAMA_CUDA"]
fn each_architecture_passes_against_llama_cpp_and_detects_an_injected_fault() {
    check_architectures("rust:cuda", &get_llama_cuda_source());
}

#[test]
#[ignore = "needs a GPU"]
fn out_of_memory_is_a_one_line_error() {
    let directory = create_model("llama --layers 64 --width 32 --heads 64 --kv-heads 64 --head-size 256");
    directory.assert_error("generate rust:cuda -m model.gguf --tokens 1 -n 32000", "out of memory");
}

/// The input row of `ffn_down` exceeds a block's shared memory, so even a decode step uses cuBLAS.
#[test]
#[ignore = "needs a GPU"]
fn matmul_input_larger_than_shared_memory_passes() {
    assert_all_ok(&create_model("llama --layers 1 --ffn 65536 --type Q8_0").run_compare("rust:cuda -m model.gguf", 0));
}

#[test]
#[ignore = "needs a GPU"]
fn older_compute_capabilities_pass() {
    for model in ["qwen3 --type Q4_K_M", "qwen2 --type F16"] {
        let directory = create_model(model);
        for capability in ["75", "80"] {
            let mut command = directory.create_command("compare rust:cuda -m model.gguf");
            let output = CommandOutput::from_command(command.env("PARITY_CUDA_ARCH", capability));
            assert_eq!(output.status, 0, "{model} for {capability}:\n{}{}", output.stdout, output.stderr);
        }
    }
}

/// A decode step computes in f32 from the stored weights, for every weight type.
#[test]
#[ignore = "needs a GPU"]
fn fused_decode_matches_the_cpu_to_f32_rounding() {
    let wide_models = ["F16", "Q8_0", "Q4_0", "Q5_0", "Q4_K_M", "Q5_K"].map(|weight_type| {
        format!("llama --layers 1 --width 1024 --heads 8 --ffn 8960 --vocab 20001 --type {weight_type}")
    });
    let narrow_model = "qwen3 --head-size 10 --ffn 301 --type BF16";
    for (synth_arguments, position_count) in wide_models.iter().map(|model| (&**model, 70)).chain([(narrow_model, 140)])
    {
        let directory = create_model(synth_arguments);
        let model = directory.open_model();
        let graph = model.require_graph().unwrap();
        let config = EngineConfig::new(140, 1);
        let mut cuda_engine = CudaEngine::new(graph.clone(), config.clone(), CaptureMode::default()).unwrap();
        let mut cpu_engine = CpuEngine::<f64>::new(graph.clone(), config).unwrap();
        for pos in 0..position_count {
            let call = ForwardCall { start: Position::new(pos), tokens: vec![pos as u32 * 37 % 512] };
            let cuda_logits = cuda_engine.forward(&call, LogitRows::Last).unwrap();
            let cpu_logits = cpu_engine.forward(&call, LogitRows::Last).unwrap();
            assert!(
                cuda_logits.iter().zip(cpu_logits).all(|(actual, expected)| (actual - expected).abs() < 1e-4),
                "{synth_arguments} at position {pos}"
            );
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn thorough_probe_passes_and_is_reproducible() {
    for weight_type in ["F16", "Q4_K_M"] {
        let directory = create_model(&format!("qwen2 --type {weight_type}"));
        let report = directory.run_compare("rust:cuda -m model.gguf --probe thorough --repeat 3", 0);
        assert_eq!(assert_all_ok(&report), 63);
        assert!(report["repeat"]["not_reproducible"].is_null());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn generation_matches_the_cpu() {
    let directory = create_model("qwen3 --type F32");
    let generate_tokens =
        |engine| directory.run_checked(&format!("generate {engine} -m model.gguf {} -n 40", format_tokens_option(20)));
    assert_eq!(generate_tokens("rust:cuda"), generate_tokens("rust:cpu"));
}

/// Returns the bits of the logits of the default probe. If `trace_path` is given, it records every checkpoint there.
fn compute_logit_bits(model: &Model, logit_rows: LogitRows, trace_path: Option<&Path>) -> Vec<u32> {
    let probe = Probe::from_model(model, &mut Tokenizer::new(model), None, ProbeKind::Default).unwrap();
    let recording = trace_path.map(|path| RecordingConfig {
        path: path.into(),
        header: Header::default(),
        selection: Selection { extra_stages: Stage::OPT_IN.into(), ..Selection::default() },
        encoding: Encoding::SideFile,
    });
    let config = EngineConfig { recording, ..probe.to_engine_config() };
    let mut engine =
        Box::new(CudaEngine::new(model.require_graph().unwrap().clone(), config, CaptureMode::default()).unwrap());
    let logits = probe.iter_calls().flat_map(|call| engine.forward(call, logit_rows).unwrap().to_vec());
    let bits = logits.map(f32::to_bits).collect();
    engine.flush().unwrap();
    bits
}

#[test]
#[ignore = "needs a GPU"]
fn logits_and_traces_are_bitwise_identical_in_every_capture_mode() {
    for (synth_arguments, ring_sizes) in [("qwen3", &[1000, 65_536][..]), ("qwen2.5-0.5b", &[300_000])] {
        let directory = create_model(synth_arguments);
        let model = directory.open_model();
        for logit_rows in [LogitRows::Last, LogitRows::Every] {
            let unrecorded_bits = compute_logit_bits(&model, logit_rows, None);
            let recorded_bits = compute_logit_bits(&model, logit_rows, Some(&directory.get_path("recorded.jsonl")));
            assert!(unrecorded_bits == recorded_bits);
        }
        for first_option in ["", "--first 13"] {
            let record_trace = |capture_option: &str| {
                directory.run_checked(&format!(
                    "record rust:cuda -m model.gguf -o trace.jsonl {OPTIONAL_CHECKPOINTS} {first_option} {capture_option}"
                ));
                [directory.read_bytes("trace.jsonl"), directory.read_bytes("trace.jsonl.bin")]
            };
            let blocking_trace = record_trace("--capture blocking");
            assert!(record_trace("") == blocking_trace);
            for ring_size in ring_sizes {
                assert!(record_trace(&format!("--ring-size {ring_size}")) == blocking_trace, "{ring_size}");
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU and compute-sanitizer"]
fn compute_sanitizer_reports_no_errors() {
    for model in [
        "qwen3 --head-size 160",
        "qwen2 --width 224 --heads 14 --ffn 301 --vocab 1001 --type BF16",
        "gemma3 --type Q8_0",
        "phi3",
        "gpt2",
        "qwen3moe --type Q4_K",
        "llama --width 1024 --heads 8 --ffn 8960 --vocab 20001 --type Q4_K_M",
    ] {
        let directory = create_model(&format!("{model} --layers 1"));
        let record_command = directory.create_command(&format!(
            "record rust:cuda -m model.gguf -o trace.jsonl --ring-size 200000 {OPTIONAL_CHECKPOINTS} {}",
            format_tokens_option(150)
        ));
        let run_sanitizer = |tool| {
            let mut command = directory.create_program_command("compute-sanitizer");
            command.args(["--tool", tool, "--print-limit", "0"]);
            command.arg(record_command.get_program()).args(record_command.get_args());
            let output = CommandOutput::from_command(&mut command);
            assert_eq!(output.status, 0, "{tool}, {model}:\n{}{}", output.stdout, output.stderr);
            output.stdout
        };
        let memcheck_log = run_sanitizer("memcheck");
        assert!(memcheck_log.contains("ERROR SUMMARY: 0 errors"), "{model}:\n{memcheck_log}");
        let racecheck_log = run_sanitizer("racecheck");
        // Racecheck reports hazards inside cuBLAS's `nvjet_` kernels for Hopper, in their private shared memory.
        let mut messages =
            racecheck_log.lines().filter(|line| !line.contains(" access at nvjet_") && line.len() > "========= ".len());
        assert!(messages.nth(1).is_some_and(|line| line.contains("RACECHECK SUMMARY")), "{model}:\n{racecheck_log}");
    }
}

#[test]
#[ignore = "needs a GPU, scripts/models, and a CUDA build of llama.cpp in PARITY_LLAMA_CUDA"]
fn full_size_and_real_models_pass_against_llama_cpp_on_the_cpu_and_on_cuda() {
    let cuda_reference = get_llama_cuda_source();
    let directory = create_model("qwen2.5-0.5b");
    for (model, checkpoint_count) in [("model.gguf".into(), 363), (get_smollm2_path("slice"), 123)] {
        for reference in ["llama.cpp", &cuda_reference] {
            let report = directory.run_compare(&format!("rust:cuda {reference} -m {model}"), 0);
            assert_eq!(assert_all_ok(&report), checkpoint_count);
            let max_error = get_max_relative_l2(&report);
            println!("{model} against {}: maximum relative_l2 {max_error:.1e}", report["reference"]["device"]);
        }
        let arguments = format!("rust:cuda {cuda_reference} -m {model} {OPTIONAL_CHECKPOINTS}");
        assert_all_ok(&directory.run_compare(&arguments, 0));
    }
}
