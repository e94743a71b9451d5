//! Translates a forward call into a list of tasks. This requires no GPU.

use super::device::DeviceProperties;
use super::fusion::{FusedProjection, FusionGroup, partition_graph};
use super::kernels::{THREADS_PER_BLOCK, WARP_SIZE, translation_unit};
use super::layout::{BufferOffset, Layout, MAX_DEQUANTIZED_BYTES};
use super::task::{Gemm, KernelArgument, KernelLaunch, StridedMatrix, Task, arguments};
use super::weights::WeightFormat;
use crate::gguf::Weight;
use crate::graph::{Activation, Attention, Experts, Graph, NodeId, Op, Route};
use crate::trace::Dtype;

/// Plans forward calls of `token_count` tokens.
pub struct Planner<'a> {
    pub graph: &'a Graph,
    pub layout: &'a Layout,
    pub properties: DeviceProperties,
    /// Indexed by node id.
    pub is_recorded: &'a [bool],
    pub token_count: usize,
}

impl Planner<'_> {
    /// Plans a forward call without logits for its first `skipped_count` tokens. A single-token plan uses fused kernels
    /// and has no [`Task::Record`]: see [`Self::plan_deferred_recording`].
    pub fn plan_forward_call(&self, skipped_count: usize) -> Vec<Task> {
        let logits_node = self.graph.nodes.len() - 1;
        let mut tasks = Vec::new();
        if self.token_count > 1 {
            for node_id in 0..=logits_node {
                tasks.extend(self.plan_node(node_id, if node_id == logits_node { skipped_count } else { 0 }));
                if self.is_recorded[node_id] {
                    tasks.extend(self.plan_recording(node_id));
                }
            }
            return tasks;
        }
        for group in partition_graph(self.graph, |weight| self.fits_matvec(weight)) {
            match group {
                FusionGroup::Unfused(node_id) => tasks.extend(self.plan_node(node_id, 0)),
                FusionGroup::Projection(fused) => tasks.push(Task::Kernel(self.plan_matvec(&fused, 0))),
                FusionGroup::Attention(fused) => tasks.push(Task::Kernel(self.plan_fused_attention(&fused))),
            }
        }
        tasks
    }

    /// Plans the recording of the nodes outside [`Layout::packed_nodes`] after a single-token call. Their inputs remain
    /// valid after the call.
    pub fn plan_deferred_recording(&self) -> Vec<Task> {
        (0..self.graph.nodes.len())
            .filter(|node_id| self.is_recorded[*node_id] && !self.layout.packed_nodes.contains(node_id))
            .flat_map(|node_id| self.plan_recording(node_id))
            .collect()
    }

    pub fn get_output(&self, node_id: NodeId) -> BufferOffset {
        self.layout.get_output(node_id, self.token_count)
    }

    pub fn get_input(&self, node_id: NodeId, input_index: usize) -> BufferOffset {
        self.get_output(self.graph.nodes[node_id].inputs[input_index])
    }

    /// Returns the `input`, `norm_weights`, `norm_output` and `epsilon` arguments of a fused kernel, for row
    /// `input_row` of the input of `norm`. Without a norm, the input is that of `consumer` and the other three are
    /// zero.
    pub fn build_norm_arguments(
        &self,
        norm: Option<NodeId>,
        consumer: NodeId,
        input_row: usize,
    ) -> Vec<KernelArgument> {
        let first_node_id = norm.unwrap_or(consumer);
        let first_node = &self.graph.nodes[first_node_id];
        let input_width = self.graph.nodes[first_node.inputs[0]].width;
        let input = self.get_input(first_node_id, 0).add_floats(input_row * input_width);
        match &first_node.op {
            Op::Norm { weight, epsilon, .. } => {
                arguments![input, self.layout.get_weight(weight), self.get_output(first_node_id), f64::from(*epsilon)]
            }
            _ => arguments![input, None, None, 0.0],
        }
    }

    /// Returns the fields of `RopeTable` in `cuda/common.cuh`.
    pub fn build_rope_table_arguments(&self, node_id: NodeId) -> Vec<KernelArgument> {
        let Op::Rope(rope) = &self.graph.nodes[node_id].op else { unreachable!("node {node_id} is not Op::Rope") };
        let (pair_stride, second_element_offset) = rope.get_pair_layout();
        arguments![self.layout.get_rope_table(node_id), pair_stride, second_element_offset, rope.n_rot / 2]
    }

    /// Plans the recording of a node. Attention probabilities are computed here, because no other node reads them.
    fn plan_recording(&self, node_id: NodeId) -> Vec<Task> {
        let Op::Probs(Attention { head_count, kv_head_count, head_size, scale, window }) = self.graph.nodes[node_id].op
        else {
            return vec![Task::Record(node_id)];
        };
        let unit = translation_unit!(
            ["attention_probs.cu"],
            HEAD_COUNT = head_count,
            KV_HEAD_COUNT = kv_head_count,
            HEAD_SIZE = head_size,
            WINDOW_SIZE = window.unwrap_or(0)
        );
        let arguments = arguments![
            self.get_output(node_id),
            self.get_input(node_id, 0),
            self.get_input(node_id, 1),
            self.layout.forward_call,
            scale,
            self.token_count
        ];
        let launch = KernelLaunch::new(unit, "compute_attention_probs", self.token_count * head_count, arguments);
        vec![Task::Kernel(launch), Task::Record(node_id)]
    }

    /// Plans one unfused node. The argument order follows the kernel signatures in `cuda/`.
    fn plan_node(&self, node_id: NodeId, skipped_count: usize) -> Vec<Task> {
        let &Self { layout, token_count, .. } = self;
        let node = &self.graph.nodes[node_id];
        let output = self.get_output(node_id);
        let element_count = token_count * node.width;
        let get_input = |input_index| self.get_input(node_id, input_index);
        let get_optional_weight = |weight: &Option<Weight>| weight.as_ref().map(|weight| layout.get_weight(weight));
        let launch = match &node.op {
            Op::Probs(_) => return Vec::new(),
            Op::Linear { weight, bias, cap } => {
                let mut tasks = if token_count - skipped_count == 1 && self.fits_matvec(weight) {
                    let projection = FusedProjection { norm: None, linear_nodes: node_id..node_id + 1, epilogue: None };
                    vec![Task::Kernel(self.plan_matvec(&projection, skipped_count))]
                } else {
                    self.plan_gemm(node_id, weight, bias.as_ref(), skipped_count)
                };
                if let Some(cap) = *cap {
                    let capped_count = element_count - skipped_count * node.width;
                    tasks.push(Task::Kernel(plan_elementwise("apply_soft_cap", output, capped_count, arguments![cap])));
                }
                return tasks;
            }
            Op::Embed { weight, scale, positions } => {
                let arguments = arguments![
                    output,
                    layout.get_weight(weight),
                    layout.forward_call,
                    token_count,
                    *scale,
                    get_optional_weight(positions)
                ];
                plan_dequantization("embed_tokens", weight, token_count, arguments)
            }
            Op::Norm { weight, bias, epsilon, is_centered } => {
                let group_count = element_count / weight.width;
                let threads_per_group = if weight.width > THREADS_PER_BLOCK { THREADS_PER_BLOCK } else { WARP_SIZE };
                let unit = translation_unit!(
                    ["norm.cu"],
                    GROUP_SIZE = weight.width,
                    THREADS_PER_GROUP = threads_per_group,
                    IS_CENTERED = is_centered
                );
                let arguments = arguments![
                    output,
                    get_input(0),
                    layout.get_weight(weight),
                    get_optional_weight(bias),
                    f64::from(*epsilon),
                    group_count
                ];
                let block_count = (group_count * threads_per_group).div_ceil(THREADS_PER_BLOCK);
                KernelLaunch::new(unit, "normalize_rows", block_count, arguments)
            }
            Op::Rope(rope) => {
                let pair_count = element_count / 2;
                let unit = translation_unit!(["rope.cu"], COLUMN_COUNT = node.width, HEAD_SIZE = rope.head_size);
                let mut arguments = arguments![output, get_input(0), layout.forward_call, pair_count];
                arguments.extend(self.build_rope_table_arguments(node_id));
                KernelLaunch::new(unit, "apply_rope", pair_count.div_ceil(THREADS_PER_BLOCK), arguments)
            }
            Op::Route(Route { used_count, is_renormalized }) => {
                let unit = translation_unit!(
                    ["route.cu"],
                    EXPERT_COUNT = node.width,
                    ACTIVE_EXPERT_COUNT = used_count,
                    RENORMALIZE = is_renormalized
                );
                KernelLaunch::new(unit, "route_tokens", token_count, arguments![output, get_input(0)])
            }
            Op::Experts(experts @ Experts { weight, expert_count, used_count, sums_slots }) => {
                let rows_per_expert = experts.count_rows_per_expert();
                let unit = translation_unit!(
                    ["weights.cuh", "experts.cu"],
                    WEIGHT_TYPE = WeightFormat::from_weight(weight).weight_type,
                    COLUMN_COUNT = weight.width,
                    ROWS_PER_EXPERT = rows_per_expert,
                    EXPERT_COUNT = expert_count,
                    ACTIVE_EXPERT_COUNT = used_count,
                    REDUCE_EXPERTS = sums_slots
                );
                let arguments = arguments![output, get_input(0), get_input(1), layout.get_weight(weight), token_count];
                let block_count = (token_count * rows_per_expert * WARP_SIZE).div_ceil(THREADS_PER_BLOCK);
                KernelLaunch::new(unit, "multiply_experts", block_count, arguments)
            }
            Op::Attention(_) => self.plan_attention(node_id),
            Op::Cache => {
                let arguments = arguments![get_input(0), layout.forward_call, node.width];
                plan_elementwise("append_to_cache", output, element_count, arguments)
            }
            Op::Add => plan_elementwise("add_tensors", output, element_count, arguments![get_input(0), get_input(1)]),
            Op::Activation(activation) => {
                let kernel_name = format!("activate_{}", get_activation_name(*activation).unwrap_or_default());
                let up = node.inputs.get(1).map(|&up_node| self.get_output(up_node));
                plan_elementwise(&kernel_name, output, element_count, arguments![get_input(0), up])
            }
        };
        vec![Task::Kernel(launch)]
    }

    /// Plans a linear node as a cuBLAS GEMM, which uses tensor cores unless the matrix is stored in f32.
    fn plan_gemm(&self, node_id: NodeId, weight: &Weight, bias: Option<&Weight>, skipped_count: usize) -> Vec<Task> {
        let layout = self.layout;
        let &Weight { row_count, width: column_count, .. } = weight;
        let format = WeightFormat::from_weight(weight);
        let operand_dtype = format.get_operand_dtype();
        let token_count = self.token_count - skipped_count;
        let output = self.get_output(node_id);
        let mut input = self.get_input(node_id, 0).add_floats(skipped_count * column_count);
        let mut tasks = Vec::new();
        if operand_dtype != Dtype::F32 {
            let previous_node = &self.graph.nodes[node_id - 1];
            let is_already_converted = self.token_count > 1
                && previous_node.inputs == self.graph.nodes[node_id].inputs
                && matches!(&previous_node.op, Op::Linear { weight, .. }
                    if WeightFormat::from_weight(weight).get_operand_dtype() == operand_dtype);
            if !is_already_converted {
                let kernel_name = format!("convert_to_{operand_dtype}");
                let element_count = token_count * column_count;
                let launch = plan_elementwise(&kernel_name, layout.converted_input, element_count, arguments![input]);
                tasks.push(Task::Kernel(launch));
            }
            input = layout.converted_input;
        }
        if let Some(bias) = bias {
            let arguments = arguments![layout.get_weight(bias), row_count];
            tasks.push(Task::Kernel(plan_elementwise("broadcast_bias", output, token_count * row_count, arguments)));
        }
        let packed_weights = layout.get_weight(weight);
        let gemm = Gemm {
            operand_dtype,
            output: StridedMatrix { offset: output, row_stride: row_count },
            input: StridedMatrix { offset: input, row_stride: column_count },
            weights: StridedMatrix { offset: packed_weights, row_stride: format.count_padded_columns() },
            token_count,
            weight_row_count: row_count,
            accumulates: bias.is_some(),
        };
        if !format.weight_type.is_quantized() {
            tasks.push(Task::Gemm(gemm));
            return tasks;
        }
        let rows_per_tile =
            MAX_DEQUANTIZED_BYTES / operand_dtype.get_byte_size() / column_count / WARP_SIZE * WARP_SIZE;
        for first_row in (0..row_count).step_by(rows_per_tile) {
            let tile_row_count = rows_per_tile.min(row_count - first_row);
            let source = packed_weights.add_bytes(first_row * format.count_row_bytes());
            let arguments = arguments![layout.dequantized_weights, source, tile_row_count];
            tasks.push(Task::Kernel(plan_dequantization("dequantize_to_f16", weight, tile_row_count, arguments)));
            tasks.push(Task::Gemm(Gemm {
                output: StridedMatrix { offset: output.add_floats(first_row), row_stride: row_count },
                weights: StridedMatrix { offset: layout.dequantized_weights, row_stride: column_count },
                weight_row_count: tile_row_count,
                ..gemm
            }));
        }
        tasks
    }
}

/// Returns the name of the device function for `activation`, or `None` if `cuda/common.cuh` has none.
pub fn get_activation_name(activation: Activation) -> Option<&'static str> {
    match activation {
        Activation::Silu => Some("silu"),
        Activation::Gelu => Some("gelu"),
        _ => None,
    }
}

/// Plans a kernel of `cuda/dequantize.cu`, with one thread for each chunk of `row_count` rows of `weight`.
fn plan_dequantization(
    kernel_name: &str,
    weight: &Weight,
    row_count: usize,
    arguments: Vec<KernelArgument>,
) -> KernelLaunch {
    let format = WeightFormat::from_weight(weight);
    let unit = translation_unit!(
        ["weights.cuh", "dequantize.cu"],
        WEIGHT_TYPE = format.weight_type,
        COLUMN_COUNT = weight.width
    );
    let block_count = (row_count * format.count_chunks_per_row()).div_ceil(THREADS_PER_BLOCK);
    KernelLaunch::new(unit, kernel_name, block_count, arguments)
}

/// Plans a kernel of `cuda/elementwise.cu`, whose arguments are `output`, `element_count` and then `extra_arguments`.
fn plan_elementwise(
    kernel_name: &str,
    output: BufferOffset,
    element_count: usize,
    extra_arguments: Vec<KernelArgument>,
) -> KernelLaunch {
    const ELEMENTS_PER_THREAD: usize = 4;
    KernelLaunch::new(
        translation_unit!(["elementwise.cu"], ELEMENTS_PER_THREAD = ELEMENTS_PER_THREAD),
        kernel_name,
        element_count.div_ceil(THREADS_PER_BLOCK * ELEMENTS_PER_THREAD),
        [arguments![output, element_count], extra_arguments].concat(),
    )
}
