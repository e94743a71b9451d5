//! The CPU engine, in f32 or f64.

mod faults;
mod ops;

use std::collections::HashMap;

use anyhow::Result;

pub(crate) use faults::{evaluate_experts, evaluate_with_fault};
pub(crate) use ops::{OpArguments, evaluate_op};

use super::{BUILD, Engine, EngineConfig, ForwardCall, LogitRows};
use crate::fault::{CallBoundaries, FaultKind, FaultyGraph};
use crate::graph::{Graph, NodeId, Op};
use crate::numerics::kernels::NoRounding;
use crate::numerics::{Matrix, Real};
use crate::trace::{Checkpoint, Recorder};

pub struct CpuEngine<T> {
    graph: Graph,
    kernel_faults: HashMap<NodeId, FaultKind>,
    last_readers: Vec<NodeId>,
    config: EngineConfig,
    recorder: Option<Recorder>,
    /// One per cache slot.
    sequences: Vec<SequenceState<T>>,
    logits: Vec<f32>,
}

#[derive(Clone)]
struct SequenceState<T> {
    /// Each node's output while it is live. Caches persist between forward calls.
    outputs: Vec<Matrix<T>>,
    /// The position after each forward call so far.
    call_ends: Vec<usize>,
}

impl<T: Real> CpuEngine<T> {
    pub fn new(graph: impl Into<FaultyGraph>, config: EngineConfig) -> Result<Self> {
        let FaultyGraph { graph, kernel_faults } = graph.into();
        let recorder = config
            .recording
            .as_ref()
            .map(|recording| recording.create_recorder(BUILD.into(), "CPU".into()))
            .transpose()?;
        let outputs = graph.nodes.iter().map(|node| Matrix::new_zeroed(0, node.width)).collect();
        let sequences = vec![SequenceState { outputs, call_ends: Vec::new() }; config.sequence_count];
        let last_readers = graph.compute_last_readers();
        Ok(Self { graph, kernel_faults, last_readers, config, recorder, sequences, logits: Vec::new() })
    }

    /// Computes a node, and records it if it is selected.
    fn run_node(&mut self, node_id: NodeId, call: &ForwardCall, logits: LogitRows) -> Result<()> {
        let node = &self.graph.nodes[node_id];
        let SequenceState { outputs, call_ends } = &mut self.sequences[self.config.get_slot(call)];
        let recorder =
            self.recorder.as_ref().filter(|recorder| recorder.get_selection().includes_checkpoint(node.checkpoint));
        if matches!(node.op, Op::Probs(_)) && recorder.is_none() {
            return Ok(());
        }
        let skipped_count = if node.checkpoint == Checkpoint::Logits { logits.count_skipped_rows(call) } else { 0 };
        if skipped_count > 0 {
            let input = &mut outputs[node.inputs[0]];
            input.values.drain(..skipped_count * input.width);
        }
        let inputs: Vec<_> = node.inputs.iter().map(|&input| &outputs[input]).collect();
        let positions: Vec<_> = (call.start.pos + skipped_count..call.get_end().pos).collect();
        let arguments = OpArguments {
            inputs: &inputs,
            tokens: &call.tokens,
            positions: &positions,
            calls: CallBoundaries(call_ends),
            rounding: &NoRounding,
        };
        let output = evaluate_with_fault(&node.op, self.kernel_faults.get(&node_id), arguments);
        if let Some(recorder) = recorder {
            let start = call.start.plus(skipped_count);
            recorder.record(node.checkpoint, start, output.width, &T::narrow_to_f32(&output.values))?;
        }
        match node.op {
            Op::Cache => {
                let cache = &mut outputs[node_id].values;
                cache.truncate(call.start.pos * node.width);
                cache.extend(output.values);
            }
            Op::Probs(_) => {}
            _ => outputs[node_id] = output,
        }
        for &input in &node.inputs {
            if self.last_readers[input] == node_id && !matches!(self.graph.nodes[input].op, Op::Cache) {
                outputs[input].values = Vec::new();
            }
        }
        Ok(())
    }
}

impl<T: Real> Engine for CpuEngine<T> {
    fn forward(&mut self, call: &ForwardCall, logits: LogitRows) -> Result<&[f32]> {
        let slot = self.config.get_slot(call);
        let call_ends = &mut self.sequences[slot].call_ends;
        self.config.validate_call(call, call_ends.last().copied().unwrap_or(0), self.graph.get_vocabulary_size())?;
        call_ends.retain(|&end| end <= call.start.pos);
        call_ends.push(call.get_end().pos);
        self.recorder.iter().try_for_each(|recorder| recorder.tokens(call.start, &call.tokens))?;
        // The scope moves this loop to a pool thread, which then takes part in each op instead of blocking on it.
        rayon::scope(|_| (0..self.graph.nodes.len()).try_for_each(|node_id| self.run_node(node_id, call, logits)))?;
        self.recorder.iter().try_for_each(|recorder| recorder.end(call.get_end()))?;
        let logits = &self.sequences[slot].outputs[self.graph.nodes.len() - 1];
        self.logits = T::narrow_to_f32(logits.get_row(logits.count_rows() - 1)).into_owned();
        Ok(&self.logits)
    }
}
