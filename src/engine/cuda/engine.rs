//! Loads a graph onto the GPU and enqueues its forward calls.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, Result, ensure};
use cudarc::driver::{CudaEvent, PinnedHostSlice, result};

use super::attention::MAX_HEAD_SIZE;
use super::device::Device;
use super::layout::Layout;
use super::memory::DeviceMemory;
use super::plan::{Planner, get_activation_name};
use super::program::{ModuleCache, Program};
use super::recording::{CaptureMode, DeviceRecorder, DeviceRows};
use crate::engine::{BUILD, Engine, EngineConfig, ForwardCall, LogitRows};
use crate::fault::FaultyGraph;
use crate::graph::{Graph, NodeId, Op};

pub struct CudaEngine {
    // Must be dropped before `model`: its destructor waits for pending copies from the model's memory.
    recorder: Option<DeviceRecorder>,
    /// The forward programs linked so far, by token count and by the number of tokens without logits.
    programs: HashMap<(usize, usize), Program>,
    /// Runs after a single-token call, and records the checkpoints outside [`Layout::packed_nodes`].
    deferred_recording: Program,
    modules: ModuleCache,
    model: DeviceModel,
    config: EngineConfig,
    /// The token count of each cache slot.
    cache_lengths: Vec<usize>,
    /// The logits of the last token.
    host_logits: PinnedHostSlice<f32>,
    /// Recorded after the copy to `host_logits`.
    logits_copied: CudaEvent,
}

/// A graph with its buffers on a GPU.
struct DeviceModel {
    graph: Graph,
    /// Indexed by node id.
    is_recorded: Vec<bool>,
    layout: Layout,
    memory: DeviceMemory,
    device: Device,
}

impl DeviceModel {
    fn load(graph: Graph, config: &EngineConfig) -> Result<Self> {
        let device = Device::open()?;
        let selection = config.recording.as_ref().map(|recording| &recording.selection);
        let is_recorded: Vec<_> = graph
            .nodes
            .iter()
            .map(|node| selection.is_some_and(|selection| selection.includes_checkpoint(node.checkpoint)))
            .collect();
        let layout = Layout::new(&graph, config, &is_recorded);
        let memory = DeviceMemory::new(&device.stream, &layout)
            .context("cannot load the model onto the GPU; use fewer tokens, or rust:cpu")?;
        Ok(Self { graph, is_recorded, layout, memory, device })
    }

    fn create_planner(&self, token_count: usize) -> Planner<'_> {
        Planner {
            graph: &self.graph,
            layout: &self.layout,
            properties: self.device.properties,
            is_recorded: &self.is_recorded,
            token_count,
        }
    }

    /// Returns the rows that a node writes during `call`. `first_cache_row` is the KV cache row of the sequence's
    /// position 0, and `skipped_count` is the number of leading tokens without logits.
    fn locate_rows(
        &self,
        node_id: NodeId,
        call: &ForwardCall,
        first_cache_row: usize,
        skipped_count: usize,
    ) -> DeviceRows {
        let node = &self.graph.nodes[node_id];
        let token_count = call.tokens.len();
        let output = self.layout.get_output(node_id, token_count);
        let (offset, column_count, skipped_count) = match node.op {
            Op::Cache => (output.add_floats((first_cache_row + call.start.pos) * node.width), node.width, 0),
            Op::Probs(_) => (output, node.width * call.get_end().pos, 0),
            _ => (output, node.width, if node_id == self.graph.nodes.len() - 1 { skipped_count } else { 0 }),
        };
        DeviceRows {
            checkpoint: node.checkpoint,
            start: call.start.plus(skipped_count),
            address: self.memory.get_address(offset),
            row_count: token_count - skipped_count,
            column_count,
        }
    }
}

impl CudaEngine {
    pub fn new(graph: impl Into<FaultyGraph>, config: EngineConfig, capture_mode: CaptureMode) -> Result<Self> {
        let FaultyGraph { graph, kernel_faults } = graph.into();
        let has_kernel =
            |op: &Op| !matches!(op, &Op::Activation(activation) if get_activation_name(activation).is_none());
        ensure!(
            kernel_faults.is_empty() && graph.nodes.iter().all(|node| has_kernel(&node.op)),
            "this fault can be injected only in rust:cpu"
        );
        let exceeds_head_size = |op: &Op| matches!(op, Op::Attention(attention) if attention.head_size > MAX_HEAD_SIZE);
        ensure!(
            !graph.nodes.iter().any(|node| exceeds_head_size(&node.op)),
            "rust:cuda supports a head size of at most {MAX_HEAD_SIZE}; use rust:cpu"
        );
        let model = DeviceModel::load(graph, &config)?;
        let DeviceModel { device, memory, .. } = &model;

        let mut modules = ModuleCache::default();
        let mut decode_program = modules.link_program(device, memory, model.create_planner(1).plan_forward_call(0))?;
        decode_program.capture_graph(device, memory)?;
        let programs = [((1, 0), decode_program)].into();
        let deferred_recording =
            modules.link_program(device, memory, model.create_planner(1).plan_deferred_recording())?;

        let context = device.stream.context();
        // SAFETY: the buffer is written before it is read. The flags are 0 because cudarc's default, write-combined
        // memory, is slow to read on the host.
        let host_logits = unsafe { context.alloc_pinned_with_flags(model.graph.get_vocabulary_size(), 0) }?;
        let logits_copied = context.new_event(None)?;
        let recorder = match &config.recording {
            Some(recording) => {
                let recorder = recording.create_recorder(BUILD.into(), device.name.clone())?;
                Some(DeviceRecorder::new(&device.stream, recorder, capture_mode)?)
            }
            None => None,
        };
        let cache_lengths = vec![0; config.sequence_count];
        Ok(Self {
            recorder,
            programs,
            deferred_recording,
            modules,
            model,
            config,
            cache_lengths,
            host_logits,
            logits_copied,
        })
    }

    /// Enqueues `call`, which must have passed [`EngineConfig::validate_call`], and the copy of its last row of logits
    /// to the host.
    fn enqueue_call(&mut self, call: &ForwardCall, first_cache_row: usize, skipped_count: usize) -> Result<()> {
        let model @ DeviceModel { device, memory, layout, .. } = &self.model;
        let token_count = call.tokens.len();
        let stream = device.stream.cu_stream();
        let locate_rows = |node_id| model.locate_rows(node_id, call, first_cache_row, skipped_count);
        // The `ForwardCall` of `cuda/common.cuh`.
        let call_words = [&[call.start.pos.try_into()?, first_cache_row.try_into()?], &call.tokens[..]].concat();
        let logits = locate_rows(model.graph.nodes.len() - 1);
        let last_row_address =
            logits.address + ((logits.row_count - 1) * logits.column_count * size_of::<f32>()) as u64;
        let mut record_rows =
            |checkpoints| self.recorder.as_mut().map_or(Ok(()), |recorder| recorder.record_rows(checkpoints));
        let program = match self.programs.entry((token_count, skipped_count)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let tasks = model.create_planner(token_count).plan_forward_call(skipped_count);
                entry.insert(self.modules.link_program(device, memory, tasks)?)
            }
        };
        // SAFETY: `call` has been validated, and each program was planned for `token_count`. A copy from pageable
        // memory reads its source before it returns, and `host_logits` has no other borrow while `self` is borrowed
        // mutably.
        unsafe {
            result::memcpy_htod_async(memory.get_address(layout.forward_call), &call_words, stream)?;
            program.run(device, memory, |node_id| record_rows(vec![locate_rows(node_id)]))?;
            result::memcpy_dtoh_async(self.host_logits.as_mut_slice()?, last_row_address, stream)?;
            self.logits_copied.record(&device.stream)?;
            if token_count == 1 {
                record_rows(layout.packed_nodes.iter().copied().map(locate_rows).collect())?;
                self.deferred_recording.run(device, memory, |node_id| record_rows(vec![locate_rows(node_id)]))?;
            }
        }
        Ok(())
    }
}

impl Engine for CudaEngine {
    fn forward(&mut self, call: &ForwardCall, logit_rows: LogitRows) -> Result<&[f32]> {
        let slot = self.config.get_slot(call);
        let end = call.get_end();
        self.config.validate_call(call, self.cache_lengths[slot], self.model.graph.get_vocabulary_size())?;
        self.model.device.stream.context().bind_to_thread()?;
        if let Some(recorder) = &mut self.recorder {
            let call = call.clone();
            recorder.enqueue_write(move |recorder| recorder.tokens(call.start, &call.tokens))?;
        }
        self.enqueue_call(call, slot * self.config.context_length, logit_rows.count_skipped_rows(call))?;
        if let Some(recorder) = &mut self.recorder {
            recorder.enqueue_write(move |recorder| recorder.end(end))?;
        }
        self.cache_lengths[slot] = end.pos;
        self.logits_copied.synchronize()?;
        Ok(self.host_logits.as_slice()?)
    }

    fn flush(&mut self) -> Result<()> {
        self.recorder.as_mut().map_or(Ok(()), DeviceRecorder::flush)
    }
}
