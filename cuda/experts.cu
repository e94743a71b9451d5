// Mixture-of-experts projection, in f32, by the experts with a nonzero routing weight. One warp per token and output row.
//
// Host macros:
//   WEIGHT_TYPE          the weight type of the expert matrices
//   ROWS_PER_EXPERT      rows of each expert's matrix
//   EXPERT_COUNT         experts in the layer
//   ACTIVE_EXPERT_COUNT  experts selected per token; each has one slot, in order of expert index
//   REDUCE_EXPERTS       true: the input has a vector per slot, and the products are summed with their routing weights;
//                        false: the input has one vector per token, and the output has a vector per slot

KERNEL multiply_experts(float *output, const float *input, const float *routing_weights, const u8 *matrices,
                        usize token_count) {
    typedef RowLayout<WEIGHT_TYPE> Layout;
    launch_dependents_and_wait();
    const usize token = get_global_thread_index() / WARP_SIZE / ROWS_PER_EXPERT;
    const usize row = get_global_thread_index() / WARP_SIZE % ROWS_PER_EXPERT;
    const unsigned lane = threadIdx.x % WARP_SIZE;
    if (token >= token_count) return;
    float weighted_sum = 0;
    for (unsigned slot = 0, expert = 0; slot < ACTIVE_EXPERT_COUNT; slot++, expert++) {
        while (expert < EXPERT_COUNT && routing_weights[token * EXPERT_COUNT + expert] == 0) expert++;
        const float *input_row = input + (REDUCE_EXPERTS ? token * ACTIVE_EXPERT_COUNT + slot : token) * COLUMN_COUNT;
        float dot_product = 0;
        for (unsigned chunk_index = lane; chunk_index < Layout::CHUNK_COUNT && expert < EXPERT_COUNT;
             chunk_index += WARP_SIZE) {
            WEIGHT_TYPE chunk;
            Layout::load_chunk(chunk, matrices, usize(expert) * ROWS_PER_EXPERT + row, chunk_index);
            UNROLL for (unsigned octet_index = 0; octet_index < WEIGHT_TYPE::OCTETS_PER_CHUNK; octet_index++) {
                const Octet octet = chunk.unpack_octet(chunk_index % WEIGHT_TYPE::CHUNKS_PER_BLOCK, octet_index);
                const unsigned column = Layout::get_octet_column(chunk_index, octet_index);
                UNROLL for (unsigned i = 0; i < 8; i++) {
                    dot_product += column + i < COLUMN_COUNT ? octet[i] * input_row[column + i] : 0;
                }
            }
        }
        dot_product = reduce_warp(dot_product, Sum());
        if (REDUCE_EXPERTS && expert < EXPERT_COUNT) {
            weighted_sum += routing_weights[token * EXPERT_COUNT + expert] * dot_product;
        }
        if (!REDUCE_EXPERTS && lane == 0) output[(token * ACTIVE_EXPERT_COUNT + slot) * ROWS_PER_EXPERT + row] = dot_product;
    }
    if (REDUCE_EXPERTS && lane == 0) output[token * ROWS_PER_EXPERT + row] = weighted_sum;
}
