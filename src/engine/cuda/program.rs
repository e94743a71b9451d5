//! Resolves a plan to loaded kernels and device addresses, and runs it directly or as a CUDA graph.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::sys::{self, CUfunction_attribute};
use cudarc::driver::{CudaFunction, CudaGraph, CudaModule};
use cudarc::nvrtc::Ptx;
use itertools::Itertools;
use rayon::prelude::*;

use super::device::Device;
use super::launch::{launch_gemm, launch_kernel};
use super::memory::DeviceMemory;
use super::task::{Gemm, KernelArgument, KernelLaunch, Task, iter_translation_units};
use crate::graph::NodeId;
use crate::system::progress;

/// The loaded modules, by the preamble of their translation unit.
#[derive(Default)]
pub struct ModuleCache(HashMap<String, Arc<CudaModule>>);

pub struct Program {
    instructions: Vec<Instruction>,
    /// `instructions` as a CUDA graph, once captured.
    cuda_graph: Option<CudaGraph>,
    has_run: bool,
}

enum Instruction {
    Kernel { function: CudaFunction, grid_size: [u32; 2], shared_bytes: u32, arguments: Vec<u64> },
    Gemm(Gemm),
    Record(NodeId),
}

impl ModuleCache {
    /// Loads the modules of `tasks` that are not yet cached, and converts `tasks` to a program that accesses `memory`.
    pub fn link_program(&mut self, device: &Device, memory: &DeviceMemory, tasks: Vec<Task>) -> Result<Program> {
        let missing_units =
            iter_translation_units(&tasks).filter(|unit| !self.0.contains_key(&unit.preamble)).collect_vec();
        let target = device.compile_target;
        let _spinner = (!missing_units.is_empty()).then(|| progress::start_spinner("compiling kernels"));
        let images = missing_units.par_iter().map(|unit| unit.load_or_compile(target)).collect::<Result<Vec<_>>>()?;
        for (unit, image) in missing_units.into_iter().zip(images) {
            self.0.insert(unit.preamble.clone(), device.stream.context().load_module(Ptx::from_binary(image))?);
        }
        let instructions = tasks.into_iter().map(|task| match task {
            Task::Kernel(launch) => self
                .link_kernel(memory, &launch)
                .with_context(|| format!("cannot load the kernel {}", launch.kernel_name)),
            Task::Gemm(gemm) => Ok(Instruction::Gemm(gemm)),
            Task::Record(node_id) => Ok(Instruction::Record(node_id)),
        });
        Ok(Program { instructions: instructions.collect::<Result<_>>()?, cuda_graph: None, has_run: false })
    }

    fn link_kernel(&self, memory: &DeviceMemory, launch: &KernelLaunch) -> Result<Instruction> {
        let function = self.0[&launch.unit.preamble].load_function(&launch.kernel_name)?;
        if launch.shared_bytes > 0 {
            function.set_attribute(
                CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                launch.shared_bytes.try_into()?,
            )?;
        }
        let resolve_argument = |argument: &KernelArgument| match *argument {
            KernelArgument::Pointer(offset) => memory.get_address(offset),
            KernelArgument::Bits(bits) => bits,
        };
        let [grid_x, grid_y] = launch.grid_size;
        Ok(Instruction::Kernel {
            function,
            grid_size: [grid_x.try_into()?, grid_y.try_into()?],
            shared_bytes: launch.shared_bytes.try_into()?,
            arguments: launch.arguments.iter().map(resolve_argument).collect(),
        })
    }
}

impl Program {
    /// Enqueues the program, and calls `record_node` at each point in the stream where a recorded node's output is
    /// valid.
    ///
    /// # Safety
    /// The program must have been linked with `memory`. The `ForwardCall` in `memory` must have passed
    /// `EngineConfig::validate_call`, and have the token count that the program was planned for.
    pub unsafe fn run(
        &mut self,
        device: &Device,
        memory: &DeviceMemory,
        record_node: impl FnMut(NodeId) -> Result<()>,
    ) -> Result<()> {
        // Capturing a graph costs more than one launch of it saves, so it is deferred until the second run.
        if std::mem::replace(&mut self.has_run, true) {
            self.capture_graph(device, memory)?;
        }
        match &self.cuda_graph {
            Some(cuda_graph) => Ok(cuda_graph.launch()?),
            // SAFETY: guaranteed by the caller.
            None => unsafe { self.enqueue_instructions(device, memory, record_node) },
        }
    }

    /// # Safety
    /// The requirements of [`Self::run`] apply.
    unsafe fn enqueue_instructions(
        &self,
        device: &Device,
        memory: &DeviceMemory,
        mut record_node: impl FnMut(NodeId) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: guaranteed by the caller. The layout sizes each buffer for `max_batch_size` and `context_length`.
        self.instructions.iter().try_for_each(|instruction| unsafe {
            match instruction {
                Instruction::Kernel { function, grid_size, shared_bytes, arguments } => {
                    launch_kernel(device, function, *grid_size, *shared_bytes, arguments)
                }
                Instruction::Gemm(gemm) => launch_gemm(device, memory, gemm),
                Instruction::Record(node_id) => record_node(*node_id),
            }
        })
    }

    /// Captures the program as a CUDA graph, unless it is empty or records nodes, which requires host code.
    pub fn capture_graph(&mut self, device: &Device, memory: &DeviceMemory) -> Result<()> {
        let is_record = |instruction: &Instruction| matches!(instruction, Instruction::Record(_));
        if self.cuda_graph.is_some() || self.instructions.is_empty() || self.instructions.iter().any(is_record) {
            return Ok(());
        }
        device.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        // SAFETY: no kernel executes during stream capture.
        let enqueue_result = unsafe { self.enqueue_instructions(device, memory, |_| Ok(())) };
        // cudarc requires a flag. This one has no effect, because the graph has no allocation nodes.
        let capture_result =
            device.stream.end_capture(sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        enqueue_result?;
        self.cuda_graph = capture_result?;
        if let Some(cuda_graph) = &self.cuda_graph {
            cuda_graph.upload()?;
        }
        Ok(())
    }
}
