//! Plans the launch of `cuda/matvec.cu` for the projections of one token.

use itertools::Itertools;

use super::fusion::FusedProjection;
use super::kernels::{MIN_BLOCKS_PER_SM, THREADS_PER_BLOCK, WARP_SIZE, translation_unit};
use super::plan::{Planner, get_activation_name};
use super::task::{KernelLaunch, arguments};
use super::weights::WeightFormat;
use crate::gguf::Weight;
use crate::graph::{NodeId, Op};

const WARPS_PER_BLOCK: usize = THREADS_PER_BLOCK / WARP_SIZE;
/// Shared memory per block for the kernel's static arrays and for the driver.
const RESERVED_SHARED_BYTES: usize = 4096;
/// The registers per thread that may hold weights, for a small and for a large matrix.
const SMALL_MATRIX_REGISTER_BUDGET: usize = 100;
const LARGE_MATRIX_REGISTER_BUDGET: usize = 48;
/// Prefetching a larger matrix into L2 only delays the previous kernel.
const MAX_L2_PREFETCH_BYTES: usize = 20 << 20;

/// The values of the kernel's host macros of the same names.
struct MatvecTiling {
    rows_in_flight: usize,
    pipeline_depth: usize,
    rows_per_block: usize,
    use_l2_prefetch: bool,
}

/// Returns the size of the input vector in shared memory, where each 32 floats are padded to 36.
fn count_staged_bytes(column_count: usize) -> usize {
    column_count.div_ceil(32) * 36 * size_of::<f32>()
}

impl Planner<'_> {
    /// Returns whether an input row of `weight` fits in a block's shared memory.
    pub fn fits_matvec(&self, weight: &Weight) -> bool {
        count_staged_bytes(weight.width) + RESERVED_SHARED_BYTES <= self.properties.max_shared_bytes
    }

    /// Plans `projection` for row `input_row` of its input.
    pub fn plan_matvec(&self, projection: &FusedProjection, input_row: usize) -> KernelLaunch {
        let &FusedProjection { norm, ref linear_nodes, epilogue } = projection;
        let nodes = &self.graph.nodes;
        let get_weight_and_bias = |node_id: NodeId| match &nodes[node_id].op {
            Op::Linear { weight, bias, .. } => (weight, bias.as_ref()),
            _ => unreachable!("node {node_id} of linear_nodes is not Op::Linear"),
        };
        let weights: Vec<_> = linear_nodes.clone().map(|node_id| get_weight_and_bias(node_id).0).collect();
        let formats: Vec<_> = weights.iter().copied().map(WeightFormat::from_weight).collect();
        let activation = epilogue.and_then(|node_id| match nodes[node_id].op {
            Op::Activation(activation) => Some(activation),
            _ => None,
        });
        let column_count = weights[0].width;
        let is_gated = activation.is_some();
        let matrices_per_block = if is_gated { 2 } else { 1 };
        let row_counts: Vec<_> = weights.iter().step_by(matrices_per_block).map(|weight| weight.row_count).collect();
        let tiling = self.select_tiling(&formats, row_counts.iter().sum(), matrices_per_block, column_count);

        let mut arguments = self.build_norm_arguments(norm, linear_nodes.start, input_row);
        arguments.extend(arguments![
            epilogue.map(|node_id| self.get_input(node_id, 0)),
            epilogue.map(|node_id| self.get_output(node_id))
        ]);
        for node_id in linear_nodes.clone() {
            let (weight, bias) = get_weight_and_bias(node_id);
            arguments.extend(arguments![
                self.layout.get_weight(weight),
                bias.map(|bias| self.layout.get_weight(bias)),
                self.get_output(node_id),
                weight.row_count
            ]);
        }
        let epilogue_name = match epilogue {
            None => "NONE",
            Some(_) if is_gated => "GATE",
            Some(_) => "RESIDUAL",
        };
        let unit = translation_unit!(
            ["weights.cuh", "matvec.cu"],
            COLUMN_COUNT = column_count,
            WEIGHT_TYPES = formats.iter().map(|format| format.weight_type).join(", "),
            MATRIX_COUNT = formats.len(),
            HAS_NORM = norm.is_some(),
            EPILOGUE = epilogue_name,
            ACTIVATION = activation.and_then(get_activation_name).unwrap_or("silu"),
            ROWS_IN_FLIGHT = tiling.rows_in_flight,
            PIPELINE_DEPTH = tiling.pipeline_depth,
            ROWS_PER_BLOCK = tiling.rows_per_block,
            USE_L2_PREFETCH = tiling.use_l2_prefetch,
        );
        let block_count = row_counts.iter().map(|row_count| row_count.div_ceil(tiling.rows_per_block)).sum();
        KernelLaunch {
            shared_bytes: count_staged_bytes(column_count),
            ..KernelLaunch::new(unit, "compute_matvec", block_count, arguments)
        }
    }

    /// `row_count` is the total over all matrices, in which a gate row and its up row count as one.
    fn select_tiling(
        &self,
        formats: &[WeightFormat],
        row_count: usize,
        matrices_per_block: usize,
        column_count: usize,
    ) -> MatvecTiling {
        let find_max = |get_value: fn(&WeightFormat) -> usize| formats.iter().map(get_value).max().unwrap_or(1);
        let sm_count = self.properties.sm_count;
        let chunks_per_lane = find_max(WeightFormat::count_chunks_per_row).div_ceil(WARP_SIZE);
        let registers_per_chunk = find_max(|format| format.registers_per_chunk) * matrices_per_block;
        let block_shared_bytes = count_staged_bytes(column_count) + RESERVED_SHARED_BYTES;
        let blocks_per_sm = (self.properties.max_shared_bytes / block_shared_bytes).min(MIN_BLOCKS_PER_SM);
        let rows_per_warp = row_count.div_ceil(blocks_per_sm * sm_count * WARPS_PER_BLOCK);
        // A small matrix is bound by the latency of its slowest warp, so each warp loads all of its weights up front.
        // In a large matrix, two rows in flight suffice to amortize the reads of the input.
        let is_small = row_count.div_ceil(sm_count * WARPS_PER_BLOCK) * chunks_per_lane * registers_per_chunk
            <= SMALL_MATRIX_REGISTER_BUDGET;
        let register_budget = if is_small { SMALL_MATRIX_REGISTER_BUDGET } else { LARGE_MATRIX_REGISTER_BUDGET };
        let max_rows_in_flight = if is_small { WARP_SIZE } else { 2 / matrices_per_block };
        let rows_in_flight = compute_tile_size(rows_per_warp, max_rows_in_flight);
        let row_tiles_per_warp = rows_per_warp.div_ceil(rows_in_flight).min(WARP_SIZE / rows_in_flight);
        let weight_bytes = row_count * matrices_per_block * find_max(WeightFormat::count_row_bytes);
        MatvecTiling {
            rows_in_flight,
            pipeline_depth: compute_tile_size(
                chunks_per_lane,
                register_budget / (registers_per_chunk * rows_in_flight),
            ),
            rows_per_block: row_tiles_per_warp * rows_in_flight * WARPS_PER_BLOCK,
            use_l2_prefetch: weight_bytes <= MAX_L2_PREFETCH_BYTES,
        }
    }
}

/// Returns the smallest tile size that covers `item_count` items with as few tiles as `max_tile_size` does.
fn compute_tile_size(item_count: usize, max_tile_size: usize) -> usize {
    item_count.div_ceil(item_count.div_ceil(max_tile_size.max(1)))
}
