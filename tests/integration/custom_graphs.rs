//! Graphs that no architecture builder produces, compared through the library.

use llama_parity::comparison::{Attribution, ComparisonInput, ComparisonResult, SideInput, Verdict, compare_traces};
use llama_parity::engine::cpu::CpuEngine;
use llama_parity::engine::{Engine, EngineConfig, ForwardCall, LogitRows, RecordingConfig};
use llama_parity::fault::{Cause, FaultKind, FaultyGraph};
use llama_parity::graph::{Graph, Model, Node};
use llama_parity::trace::{Checkpoint, Encoding, Header, Position, Selection, Stage, Trace};

use crate::common::TestDirectory;

/// Runs `candidate_graph` and the graph of `model` on the CPU engine, and compares their traces.
fn compare_graph(
    directory: &TestDirectory,
    model: &Model,
    candidate_graph: FaultyGraph,
    selection: &Selection,
) -> ComparisonResult {
    let tokens: Vec<_> = (1..=24).collect();
    let record_trace = |name: &str, graph: FaultyGraph| {
        let path = directory.get_path(name);
        let recording = RecordingConfig {
            path: path.clone(),
            header: Header::default(),
            selection: selection.clone(),
            encoding: Encoding::SideFile,
        };
        let config = EngineConfig { recording: Some(recording), ..EngineConfig::new(tokens.len(), tokens.len()) };
        let mut engine = Box::new(CpuEngine::<f32>::new(graph, config).unwrap());
        let call = ForwardCall { start: Position { seq: 0, pos: 0 }, tokens: tokens.clone() };
        engine.forward(&call, LogitRows::Every).unwrap();
        engine.flush().unwrap();
        Trace::open_with_display_path(&path, &path, &model.list_custom_checkpoints()).unwrap()
    };
    let traces = [
        record_trace("candidate.jsonl", candidate_graph),
        record_trace("reference.jsonl", model.require_graph().unwrap().clone().into()),
    ];
    let sides = traces.each_ref().map(SideInput::from_stored_trace);
    compare_traces(&ComparisonInput { sides, model: Some(model), selection, fixed_tolerance: None }, None).unwrap()
}

fn find_output_node(graph: &Graph, layer: u32) -> usize {
    graph.find_node(Checkpoint::Layer(layer, Stage::Out)).unwrap()
}

#[test]
fn custom_checkpoint_names_take_their_order_and_class_from_the_graph() {
    let directory = TestDirectory::with_model("llama");
    let model = directory.open_model();
    let mut graph = model.require_graph().unwrap().clone();
    // The names descend within a layer, so that alphabetical order would report the wrong checkpoint first.
    for (node_id, node) in graph.nodes.iter_mut().enumerate() {
        if let Checkpoint::Layer(_, stage) = &mut node.checkpoint
            && matches!(stage, Stage::QRope | Stage::KRope | Stage::Attn)
        {
            *stage = Stage::from_graph_name(&format!("custom_{}", 999 - node_id));
        }
    }
    let rope_node_id = graph.find_node("blk.1.attn_v".parse().unwrap()).unwrap() + 1;
    let rope_checkpoint = graph.nodes[rope_node_id].checkpoint;
    assert!(rope_checkpoint.is_custom());
    let model = model.with_graph(graph.clone());

    let healthy = compare_graph(&directory, &model, graph.clone().into(), &Selection::default());
    assert_eq!(healthy.get_verdict(), Verdict::Pass, "{:?}", healthy.diagnostics);

    let select_fault = |node: &Node| (node.checkpoint.get_layer() == Some(1)).then_some(FaultKind::RopePairing);
    let faulty_graph = FaultyGraph::new(&graph, select_fault).unwrap();
    let faulty = compare_graph(&directory, &model, faulty_graph, &Selection::default());
    let divergence = &faulty.divergences[0];
    assert_eq!(
        (divergence.checkpoint, divergence.get_cause(), divergence.attribution),
        (rope_checkpoint, Cause::RopePairing, Attribution::Candidate)
    );
}

#[test]
fn replay_keeps_a_value_that_a_much_later_node_reads() {
    let directory = TestDirectory::with_model("llama --layers 8");
    let model = directory.open_model();
    let standard_graph = model.require_graph().unwrap().clone();
    let mut graph = standard_graph.clone();
    let [source_id, reader_id] = [0, 7].map(|layer| find_output_node(&graph, layer));
    assert!(reader_id - source_id > 100);
    graph.nodes[reader_id].inputs[0] = source_id;
    let model = model.with_graph(graph.clone());
    // No layer is recorded, so the replay of `output_norm` has to compute both ends of the skip connection.
    let selection = Selection { layers: Some(Vec::new()), ..Selection::default() };

    let healthy = compare_graph(&directory, &model, graph.into(), &selection);
    assert_eq!(healthy.get_verdict(), Verdict::Pass, "{:?}", healthy.divergences);

    let faulty = compare_graph(&directory, &model, standard_graph.into(), &selection);
    let divergence = &faulty.divergences[0];
    assert_eq!((divergence.checkpoint, divergence.attribution), (Checkpoint::OutputNorm, Attribution::Candidate));
}
