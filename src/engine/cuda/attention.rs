//! Selects the attention kernel and plans its launch.

use super::fusion::{FusedAttention, NormRopeNodes};
use super::kernels::{MIN_BLOCKS_PER_SM, THREADS_PER_BLOCK, WARP_SIZE, translation_unit};
use super::layout::MAX_SPLIT_COUNT;
use super::plan::Planner;
use super::task::{KernelArgument, KernelLaunch, arguments};
use super::weights::WeightFormat;
use crate::graph::{Attention, NodeId, Op};
use crate::trace::Dtype;

/// The largest head size whose partial sums fit in a block's shared memory.
pub const MAX_HEAD_SIZE: usize = 1024;

impl Planner<'_> {
    /// Plans an unfused attention node. It uses tensor cores only if the following projection does.
    pub fn plan_attention(&self, node_id: NodeId) -> KernelLaunch {
        let Attention { head_count, kv_head_count, head_size, scale, window } = self.get_attention(node_id);
        let next_matrix = self.graph.nodes[node_id..].iter().find_map(|node| node.op.get_matrix());
        let has_16_bit_operands = self.token_count > 1
            && next_matrix.is_some_and(|weight| WeightFormat::from_weight(weight).get_operand_dtype() != Dtype::F32);
        let supports_flash =
            self.properties.compute_capability >= 75 && head_size.is_multiple_of(16) && head_size <= 256;
        let get_input = |input_index| self.get_input(node_id, input_index);
        if !(has_16_bit_operands && supports_flash) {
            // Only `query_arguments.input` is used. The other 8 words of `query_arguments`, the 9 of `key_arguments`
            // and `new_values` are zero.
            let qkv_arguments = [arguments![get_input(0)], vec![KernelArgument::Bits(0); 18]].concat();
            return self.plan_f32_attention(node_id, 1, false, qkv_arguments);
        }
        let unit = translation_unit!(
            ["flash_attention.cu"],
            HEAD_COUNT = head_count,
            KV_HEAD_COUNT = kv_head_count,
            HEAD_SIZE = head_size,
            WINDOW_SIZE = window.unwrap_or(0)
        );
        let arguments = arguments![
            self.get_output(node_id),
            get_input(0),
            get_input(1),
            get_input(2),
            self.layout.forward_call,
            scale,
            self.token_count
        ];
        let block_count = self.token_count.div_ceil(16 * THREADS_PER_BLOCK / WARP_SIZE) * head_count;
        KernelLaunch::new(unit, "compute_flash_attention", block_count, arguments)
    }

    pub fn plan_fused_attention(&self, fused: &FusedAttention) -> KernelLaunch {
        let &FusedAttention { ref query, ref key, attention } = fused;
        let new_values = self.get_input(self.graph.nodes[attention].inputs[2], 0);
        let resident_block_count = MIN_BLOCKS_PER_SM * self.properties.sm_count;
        let max_split_count =
            (resident_block_count / self.get_attention(attention).head_count).clamp(1, MAX_SPLIT_COUNT);
        let qkv_arguments =
            [self.build_norm_rope_arguments(query), self.build_norm_rope_arguments(key), arguments![new_values]];
        self.plan_f32_attention(attention, max_split_count, true, qkv_arguments.concat())
    }

    fn get_attention(&self, node_id: NodeId) -> Attention {
        let Op::Attention(attention) = self.graph.nodes[node_id].op else {
            unreachable!("node {node_id} is not Op::Attention")
        };
        attention
    }

    /// Plans `cuda/attention.cu`. `qkv_arguments` are its `query_arguments`, `key_arguments` and `new_values`.
    fn plan_f32_attention(
        &self,
        node_id: NodeId,
        max_split_count: usize,
        is_fused: bool,
        qkv_arguments: Vec<KernelArgument>,
    ) -> KernelLaunch {
        let Attention { head_count, kv_head_count, head_size, scale, window } = self.get_attention(node_id);
        // A lane processes about eight elements of each key.
        let lanes_per_key = head_size.div_ceil(8).next_power_of_two().min(WARP_SIZE);
        let keys_in_flight = if head_size > 8 * WARP_SIZE { 1 } else { 4 };
        let unit = translation_unit!(
            ["attention.cu"],
            HEAD_COUNT = head_count,
            KV_HEAD_COUNT = kv_head_count,
            HEAD_SIZE = head_size,
            WINDOW_SIZE = window.unwrap_or(0),
            LANES_PER_KEY = lanes_per_key,
            KEYS_IN_FLIGHT = keys_in_flight,
            MAX_SPLIT_COUNT = max_split_count,
            IS_FUSED = is_fused,
        );
        let arguments = arguments![
            self.get_output(node_id),
            self.get_input(node_id, 1),
            self.get_input(node_id, 2),
            self.layout.forward_call,
            scale,
            self.layout.split_partials,
            self.layout.arrival_counters
        ];
        let keys_per_tile = THREADS_PER_BLOCK / lanes_per_key * keys_in_flight;
        let split_count = max_split_count.min(self.layout.context_length.div_ceil(keys_per_tile));
        KernelLaunch {
            grid_size: [self.token_count * head_count, split_count],
            ..KernelLaunch::new(unit, "compute_attention", 0, [arguments, qkv_arguments].concat())
        }
    }

    /// Returns the fields of `NormRopeArguments` in `cuda/attention.cu`.
    fn build_norm_rope_arguments(&self, &NormRopeNodes { norm, rope }: &NormRopeNodes) -> Vec<KernelArgument> {
        let norm_arguments = self.build_norm_arguments(norm, rope, 0);
        [norm_arguments, self.build_rope_table_arguments(rope), arguments![self.get_output(rope)]].concat()
    }
}
