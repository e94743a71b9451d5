// Kernels that dequantize matrix rows. One thread per chunk.
//
// Host macros:
//   WEIGHT_TYPE  the weight type of the matrix

// Loads this thread's chunk of `row`, and calls store_octet(first_column, octet) for each of its octets.
template <class StoreOctet> INLINE void for_each_octet(const u8 *matrix, usize row, StoreOctet store_octet) {
    const unsigned chunk_index = get_global_thread_index() % RowLayout<WEIGHT_TYPE>::CHUNK_COUNT;
    WEIGHT_TYPE chunk;
    RowLayout<WEIGHT_TYPE>::load_chunk(chunk, matrix, row, chunk_index);
    wait_for_dependencies();
    UNROLL for (unsigned octet_index = 0; octet_index < WEIGHT_TYPE::OCTETS_PER_CHUNK; octet_index++) {
        store_octet(RowLayout<WEIGHT_TYPE>::get_octet_column(chunk_index, octet_index),
                    chunk.unpack_octet(chunk_index % WEIGHT_TYPE::CHUNKS_PER_BLOCK, octet_index));
    }
}

// output[token] = token_embeddings[token id] * scale + position_embeddings[position]. `position_embeddings` may be null.
KERNEL embed_tokens(float *output, const u8 *token_embeddings, const ForwardCall *call, usize token_count, double scale,
                    const float *position_embeddings) {
    launch_dependents();
    const usize token = get_global_thread_index() / RowLayout<WEIGHT_TYPE>::CHUNK_COUNT;
    if (token >= token_count) return;
    for_each_octet(token_embeddings, call->token_ids[token], [&](unsigned column, Octet octet) {
        UNROLL for (unsigned i = 0; i < 8; i++) {
            if (column + i >= COLUMN_COUNT) break;
            const float position_embedding =
                position_embeddings ? position_embeddings[(call->position + token) * COLUMN_COUNT + column + i] : 0;
            output[token * COLUMN_COUNT + column + i] = octet[i] * float(scale) + position_embedding;
        }
    });
}

// Dequantizes `row_count` rows into an f16 operand for cuBLAS.
KERNEL dequantize_to_f16(uint4 *output, const u8 *matrix, usize row_count) {
    launch_dependents();
    const usize row = get_global_thread_index() / RowLayout<WEIGHT_TYPE>::CHUNK_COUNT;
    if (row >= row_count) return;
    for_each_octet(matrix, row, [&](unsigned column, Octet octet) {
        auto pack_pair = [&](unsigned i) { return pack_f16x2(octet[i], octet[i + 1]); };
        output[(row * COLUMN_COUNT + column) / 8] = {pack_pair(0), pack_pair(2), pack_pair(4), pack_pair(6)};
    });
}
