//! Each architecture, and the features that are specific to it.

use llama_parity::engine::cpu::CpuEngine;
use llama_parity::engine::{Engine, LogitRows, RecordingConfig};
use llama_parity::fault::{FaultKind, FaultyGraph};
use llama_parity::graph::Graph;
use llama_parity::source::Probe;
use llama_parity::trace::{Encoding, Header, Selection};
use serde_json::json;

use crate::common::{
    TestDirectory, assert_all_ok, assert_diagnostic, get_cause, get_checkpoint, get_location, select_records,
};

/// Each architecture and RoPE scaling type, with a fault to inject and the checkpoint kind at which it diverges.
const ARCHITECTURES: [(&str, &str, &str); 9] = [
    ("llama", "rope-pairing", "q_rope"),
    ("qwen2", "bias-missing", "attn_q"),
    ("qwen3", "norm-epsilon", "attn_norm"),
    ("qwen3moe", "routing", "ffn_routing"),
    ("gemma3", "activation", "ffn_act"),
    ("phi3", "rope-base", "q_rope"),
    ("gpt2", "attention-scale", "attn"),
    ("llama --rope-scaling linear", "rope-scale", "q_rope"),
    ("qwen3 --rope-scaling yarn", "gate-up-swapped", "ffn_act"),
];

/// Compares `candidate` with `reference` on each of [`ARCHITECTURES`] in F16 and Q8_0: healthy, and with the fault in
/// layer 1.
pub fn check_architectures(candidate: &str, reference: &str) {
    let arguments = format!("{candidate} {reference} -m model.gguf");
    for (model, fault, checkpoint_kind) in ARCHITECTURES {
        for weight_type in ["F16", "Q8_0"] {
            let synth_arguments = format!("{model} --type {weight_type}");
            let directory = TestDirectory::with_model(&synth_arguments);
            let report = directory.run_compare(&arguments, 0);
            assert!(assert_all_ok(&report) >= 51, "{synth_arguments}");
            let checkpoints = report["checkpoints"].as_array().unwrap();
            assert!(checkpoints.iter().all(|entry| entry["relative_l2"].is_number()), "{synth_arguments}");
            assert_eq!(assert_all_ok(&directory.run_compare(&format!("{arguments} --detail layers"), 0)), 7);
            let report = directory.run_compare(&format!("{arguments} --inject {fault}@1"), 1);
            assert_eq!(get_location(&report).0, format!("blk.1.{checkpoint_kind}"), "{synth_arguments}");
            assert_eq!(get_cause(&report), (fault, "candidate"), "{synth_arguments}");
        }
    }
}

/// Records `token_count` tokens to `trace.jsonl`, with the graph of `model.gguf` as `rewrite_graph` changes it.
fn record_rewritten_graph(
    directory: &TestDirectory,
    token_count: u32,
    rewrite_graph: impl FnOnce(&Graph) -> FaultyGraph,
) {
    let graph = rewrite_graph(directory.open_model().require_graph().unwrap());
    let probe = Probe::from_tokens(&Vec::from_iter((0..token_count).map(|index| index * 37 % 512)));
    let mut config = probe.to_engine_config();
    config.recording = Some(RecordingConfig {
        path: directory.get_path("trace.jsonl"),
        header: Header::default(),
        selection: Selection::default(),
        encoding: Encoding::SideFile,
    });
    let mut engine = CpuEngine::<f32>::new(graph, config).unwrap();
    for call in probe.iter_calls() {
        engine.forward(call, LogitRows::Every).unwrap();
    }
}

#[test]
fn each_architecture_passes_and_detects_an_injected_fault() {
    check_architectures("rust:cpu", "llama.cpp");
}

#[test]
fn architecture_specific_faults_are_diagnosed() {
    let cases = [
        ("gemma3", FaultKind::SlidingWindow(None), "blk.0.attn", "attention-mask"),
        ("gemma3", FaultKind::SlidingWindow(Some(17)), "blk.0.attn", "attention-mask"),
        ("gemma3", FaultKind::RopeBase(1e6), "blk.0.q_rope", "rope-base"),
        ("gemma3", FaultKind::SoftCapMissing, "logits", "op-skipped"),
        ("phi3", FaultKind::RopeDimensions(64), "blk.0.q_rope", "rope-missing"),
        ("llama --rope-scaling yarn", FaultKind::RopeFactorsIgnored, "blk.0.q_rope", "rope-scale"),
        ("gpt2", FaultKind::PositionEmbeddingMissing, "embedding", "op-skipped"),
        ("gpt2", FaultKind::NormCentering, "blk.0.attn_norm", "norm-kind"),
        ("qwen3moe --experts-used 3", FaultKind::FewerExperts(2), "blk.0.ffn_routing", "routing"),
        ("qwen3moe", FaultKind::RenormalizationMissing, "blk.0.ffn_routing", "routing"),
    ];
    for (model, fault_kind, checkpoint, cause) in cases {
        let directory = TestDirectory::with_model(&format!("{model} --layers 2"));
        record_rewritten_graph(&directory, 52, |graph| FaultyGraph::new(graph, |_| Some(fault_kind.clone())).unwrap());
        let report = directory.run_compare("trace.jsonl -m model.gguf", 1);
        assert_eq!(get_location(&report).0, checkpoint, "{fault_kind:?}");
        assert_eq!(get_cause(&report), (cause, "candidate"), "{fault_kind:?}");
        let report = directory.run_compare("trace.jsonl -m model.gguf --detail layers", 1);
        assert_eq!(get_cause(&report).0, cause, "{fault_kind:?}");
    }
}

#[test]
fn near_tie_between_experts_passes() {
    let directory = TestDirectory::with_model("qwen3moe --type Q8_0 --experts 64 --experts-used 8 --ffn 64");
    let report = directory.run_compare("rust:cpu -m model.gguf", 0);
    // In at least one row, the sides differ in one of the 8 selected experts.
    assert!(get_checkpoint(&report, "blk.0.ffn_routing")["relative_l2"].as_f64().unwrap() > 0.1);
    for options in ["--detail layers", "--detail layers --layers 3", "--first 16"] {
        let report = directory.run_compare(&format!("rust:cpu -m model.gguf {options}"), 0);
        assert_eq!(get_checkpoint(&report, "logits")["status"], "ok");
    }
}

#[test]
fn expert_checkpoints_keep_their_tolerance_in_an_inline_trace() {
    let directory = TestDirectory::with_model("qwen3moe --layers 2");
    let mut lines = directory.record_anonymous_trace("-m model.gguf");
    let report = directory.run_compare("recorded.jsonl -m model.gguf", 0);
    assert!(get_checkpoint(&report, "blk.0.ffn_gate")["budget"].as_f64().unwrap() < 1e-4);
    for record in select_records(&mut lines, |name| name == "blk.1.ffn_down") {
        record["values"].as_array_mut().unwrap().swap(0, 1);
    }
    directory.write_json_lines("trace.jsonl", &lines);
    assert_eq!(get_location(&directory.run_compare("trace.jsonl -m model.gguf", 1)), ("blk.1.ffn_down", 0));
}

#[test]
fn routing_weight_that_is_printed_as_zero_passes() {
    let directory = TestDirectory::with_model("qwen3moe --layers 2 --experts 32 --experts-used 30 --ffn 32");
    let mut lines = directory.record_anonymous_trace("-m model.gguf --tokens 1,2,3,4,5,6,7,8");
    for record in select_records(&mut lines, |name| name.ends_with("routing")) {
        for routing_weight in record["values"].as_array_mut().unwrap() {
            *routing_weight = ((routing_weight.as_f64().unwrap() * 100.0).round() / 100.0).into();
        }
    }
    directory.write_json_lines("trace.jsonl", &lines);
    directory.run_compare("trace.jsonl -m model.gguf", 0);
}

#[test]
fn long_rope_factors_in_a_short_context_do_not_mask_a_later_fault() {
    let directory = TestDirectory::with_model("phi3");
    record_rewritten_graph(&directory, 52, |graph| {
        let graph = graph.specialize_for_context(usize::MAX);
        FaultyGraph::new(&graph, |node| {
            (node.checkpoint == "blk.3.ffn_norm".parse().unwrap()).then_some(FaultKind::NormCentering)
        })
        .unwrap()
    });
    let report = directory.run_compare("trace.jsonl -m model.gguf --detail layers", 1);
    assert_eq!(get_location(&report).0, "blk.3.out");
    assert_diagnostic(&report, "notes", json!({"id": "long-rope-factors", "side": "candidate"}));
    let coverage_gap = json!({"id": "context-boundary", "boundary": "original-context", "length": 256});
    assert_diagnostic(&report, "not_exercised", coverage_gap);
}

#[test]
fn long_rope_factors_are_optional_in_a_short_context_and_required_in_a_long_one() {
    let directory = TestDirectory::with_model("phi3 --layers 2");
    for token_count in [52, 300] {
        record_rewritten_graph(&directory, token_count, |graph| graph.specialize_for_context(usize::MAX).into());
        assert_all_ok(&directory.run_compare("trace.jsonl -m model.gguf", 0));
    }
    record_rewritten_graph(&directory, 300, |graph| graph.clone().into());
    let report = directory.run_compare("trace.jsonl -m model.gguf", 1);
    assert_eq!(get_location(&report).0, "blk.0.q_rope");
    assert_eq!(get_cause(&report), ("rope-scale", "candidate"));
}

#[test]
fn thorough_probe_exceeds_the_sliding_window() {
    let directory = TestDirectory::with_model("gemma3 --layers 2 --window 900");
    let report = directory.run_compare("rust:cpu -m model.gguf --probe thorough --detail layers", 0);
    assert!(get_checkpoint(&report, "logits")["values"].as_u64().unwrap() > 900 * 512);
}

#[test]
fn prompt_longer_than_the_position_embedding_table_is_an_error() {
    let arguments = format!("compare -m model.gguf --tokens {}", vec!["1"; 4097].join(","));
    TestDirectory::with_model("gpt2").assert_error(&arguments, "has position embeddings for only 4096 positions");
}

#[test]
fn unsupported_architecture_is_diffed_at_the_generic_checkpoints() {
    let directory = TestDirectory::with_model("llama --tied");
    // Gemma 1 has the same tensors as a llama with tied embeddings.
    directory.run_shell_checked("LC_ALL=C sed s/llama/gemma/g model.gguf >gemma.gguf");
    directory.run_checked("record llama.cpp -m gemma.gguf -o trace.jsonl --inline --flash-attn off");
    let report = directory.run_compare("trace.jsonl -m gemma.gguf", 0);
    assert_eq!(assert_all_ok(&report), 7);
    let no_replay = &report["details"]["no_replay"];
    assert_eq!(no_replay["id"], "unsupported-model");
    let reason = no_replay["reason"].as_str().unwrap();
    assert!(reason.contains("architecture") && reason.contains("\"gemma\""), "{reason}");
    let mut lines = directory.read_json_lines("trace.jsonl");
    for record in select_records(&mut lines, |name| name == "blk.2.out") {
        record["values"].as_array_mut().unwrap().reverse();
    }
    directory.write_json_lines("trace.jsonl", &lines);
    assert_eq!(get_location(&directory.run_compare("trace.jsonl -m gemma.gguf", 1)).0, "blk.2.out");
}

#[test]
fn expert_ties_cause_no_false_divergence_and_no_false_pass_without_a_replay() {
    for seed in 0..3 {
        let directory = TestDirectory::with_model(&format!("qwen3moe --type BF16 --seed {seed}"));
        for detail in ["ops", "layers"] {
            directory.run_checked(&format!("record llama.cpp -m model.gguf --detail {detail} -o reference"));
            let compare_candidate = |options: &str| {
                directory
                    .run_checked(&format!("record rust:cpu -m model.gguf --detail {detail} {options} -o candidate"));
                directory.run_command("compare candidate reference --json -")
            };
            let healthy = compare_candidate("");
            assert!(matches!(healthy.status, 0 | 3));
            assert_eq!(get_checkpoint(&healthy.parse_json(), "embedding")["status"], "ok");
            let faulty = compare_candidate("--inject rope-pairing");
            assert_eq!(faulty.status, 1);
            assert!(get_location(&faulty.parse_json()).0.starts_with("blk.0."));
            for fault in ["gate-up-swapped", "routing", "kv-cache"] {
                assert!(matches!(compare_candidate(&format!("--inject {fault}")).status, 1 | 3), "{fault}, {detail}");
            }
        }
    }
}

#[test]
fn truncated_rows_pass() {
    let gemma = "gemma3 --type BF16 --head-size 32 --kv-heads 1 --seed 2";
    for (model, column_count) in [(gemma, 8), ("qwen3moe", 1), ("qwen3moe", 2)] {
        TestDirectory::with_model(model).run_compare(&format!("rust:cpu -m model.gguf --first {column_count}"), 0);
    }
}
