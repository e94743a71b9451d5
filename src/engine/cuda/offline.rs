//! Compiles a graph's kernels without a GPU.

use anyhow::Result;
use rayon::prelude::*;

use super::device::DeviceProperties;
use super::kernels::CompileTarget;
use super::layout::Layout;
use super::plan::Planner;
use super::task::iter_translation_units;
use crate::engine::EngineConfig;
use crate::graph::Graph;

/// Returns the cubin of each translation unit that `graph` can use on a device with `properties`. Requires NVRTC.
pub fn compile_kernels(graph: &Graph, properties: DeviceProperties) -> Result<Vec<Vec<u8>>> {
    let is_recorded = vec![true; graph.nodes.len()];
    let layout = Layout::new(graph, &EngineConfig::new(2, 2), &is_recorded);
    let plan_call = |token_count, skipped_count| {
        Planner { graph, layout: &layout, properties, is_recorded: &is_recorded, token_count }
            .plan_forward_call(skipped_count)
    };
    let tasks: Vec<_> = [plan_call(1, 0), plan_call(2, 0), plan_call(2, 1)].into_iter().flatten().collect();
    let units: Vec<_> = iter_translation_units(&tasks).collect();
    units.par_iter().map(|unit| unit.compile(CompileTarget::Cubin(properties.compute_capability))).collect()
}
