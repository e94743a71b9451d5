// Rotary position embedding. One thread per pair.
//
// Host macros:
//   COLUMN_COUNT  elements per token, over all heads
//   HEAD_SIZE     elements per head

KERNEL apply_rope(float *output, const float *input, const ForwardCall *call, usize pair_count, const RopeTable table) {
    launch_dependents_and_wait();
    const usize thread_index = get_global_thread_index();
    const usize pair_index = thread_index % (HEAD_SIZE / 2);
    const usize head_offset = thread_index / (HEAD_SIZE / 2) * HEAD_SIZE;
    if (thread_index >= pair_count) return;
    const uint2 columns = table.get_pair_columns(pair_index);
    const float2 rotated =
        rotate_pair({input[head_offset + columns.x], input[head_offset + columns.y]},
                    table.cos_sin[(call->position + head_offset / COLUMN_COUNT) * (HEAD_SIZE / 2) + pair_index]);
    output[head_offset + columns.x] = rotated.x;
    output[head_offset + columns.y] = rotated.y;
}
