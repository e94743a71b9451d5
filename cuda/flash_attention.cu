// Causal flash attention for prefill, on tensor cores, with f16 operands and f32 accumulators.
//
// A thread block processes one head, with 16 tokens per warp, and iterates over tiles of keys. In a 16x8 MMA accumulator,
// a lane holds two adjacent columns of row lane / 4 (`row_half` 0) and of row lane / 4 + 8 (`row_half` 1).
//
// Host macros:
//   HEAD_COUNT, KV_HEAD_COUNT, HEAD_SIZE  the attention shape
//   WINDOW_SIZE                           keys in the sliding window, or 0 for no window

constexpr unsigned TOKENS_PER_BLOCK = 16 * WARPS_PER_BLOCK;
constexpr unsigned KEYS_PER_TILE = HEAD_SIZE <= 128 ? 64 : 32;
constexpr unsigned CACHE_ROW_STRIDE = KV_HEAD_COUNT * HEAD_SIZE;
// A vector is a float4.
constexpr unsigned VECTORS_PER_HEAD = HEAD_SIZE / 4;
constexpr unsigned VECTORS_PER_TILE = KEYS_PER_TILE * HEAD_SIZE / 4;
constexpr unsigned VECTORS_PER_THREAD = div_ceil(VECTORS_PER_TILE, THREADS_PER_BLOCK);

// Eight elements of padding per row avoid bank conflicts between adjacent rows.
typedef u16 SharedTile[KEYS_PER_TILE][HEAD_SIZE + 8];

// accumulator += a * b, where a is 16x16 and b, in registers b0 and b1, is 16x8.
INLINE void accumulate_product(float (&accumulator)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(accumulator[0]), "+f"(accumulator[1]), "+f"(accumulator[2]), "+f"(accumulator[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    UNROLL for (unsigned k = 0; k < 2; k++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(accumulator[0]), "+f"(accumulator[1]), "+f"(accumulator[2]), "+f"(accumulator[3])
            : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
    }
#endif
}

// Loads two adjacent 16x8 operands from shared memory, as four 8x8 matrices, and accumulates the product of `a` with each.
// Each lane supplies the address of one matrix row in `b_row`.
template <bool IS_TRANSPOSED>
INLINE void accumulate_product_pair(float (&left_accumulator)[4], float (&right_accumulator)[4], const unsigned (&a)[4],
                                    const u16 *b_row) {
    const unsigned shared_address = __cvta_generic_to_shared(b_row);
    unsigned b[4];
    if (IS_TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(shared_address) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(shared_address) : "memory");
    }
    accumulate_product(left_accumulator, a, b[0], b[1]);
    accumulate_product(right_accumulator, a, b[2], b[3]);
}

// Prefetches a KV cache tile into registers while the previous tile is processed.
struct TilePrefetcher {
    float4 vectors[VECTORS_PER_THREAD];

    // Rows at `key_end` and later are loaded as zeros.
    INLINE void load_from_cache(const float *cache, unsigned tile_start, unsigned key_end) {
        UNROLL for (unsigned i = 0; i < VECTORS_PER_THREAD; i++) {
            const unsigned vector_index = i * THREADS_PER_BLOCK + threadIdx.x;
            const unsigned key = tile_start + vector_index / VECTORS_PER_HEAD;
            const float4 *row = reinterpret_cast<const float4 *>(cache + usize(key) * CACHE_ROW_STRIDE);
            vectors[i] = vector_index < VECTORS_PER_TILE && key < key_end ? row[vector_index % VECTORS_PER_HEAD] : float4{};
        }
    }
    INLINE void store_to_shared(SharedTile &tile) const {
        UNROLL for (unsigned i = 0; i < VECTORS_PER_THREAD; i++) {
            const unsigned vector_index = i * THREADS_PER_BLOCK + threadIdx.x;
            const uint2 packed = {pack_f16x2(vectors[i].x, vectors[i].y), pack_f16x2(vectors[i].z, vectors[i].w)};
            if (vector_index < VECTORS_PER_TILE) {
                reinterpret_cast<uint2 *>(tile[vector_index / VECTORS_PER_HEAD])[vector_index % VECTORS_PER_HEAD] = packed;
            }
        }
    }
};

KERNEL compute_flash_attention(float *output, const float *queries, const float *key_cache, const float *value_cache,
                               const ForwardCall *call, double score_scale, usize token_count) {
    __shared__ __align__(16) SharedTile key_tile;
    __shared__ __align__(16) SharedTile value_tile;
    launch_dependents_and_wait();
    const unsigned head = blockIdx.x % HEAD_COUNT;
    // The last tokens attend to the most keys, so they are assigned to the blocks that are scheduled first.
    const unsigned block_first_token = (gridDim.x - 1 - blockIdx.x) / HEAD_COUNT * TOKENS_PER_BLOCK;
    const unsigned lane = threadIdx.x % WARP_SIZE;
    const unsigned warp_first_token = block_first_token + threadIdx.x / WARP_SIZE * 16;
    const unsigned start_position = call->position;
    const unsigned key_end = start_position + min(block_first_token + TOKENS_PER_BLOCK, unsigned(token_count));
    const usize cache_offset =
        usize(call->first_cache_row) * CACHE_ROW_STRIDE + head / (HEAD_COUNT / KV_HEAD_COUNT) * HEAD_SIZE;
    const float scale = score_scale;
    auto get_token = [&](unsigned row_half) { return warp_first_token + lane / 4 + 8 * row_half; };
    // Returns the offset in `queries` or `output` of this lane's two elements in a tile of 8 columns.
    auto get_element_offset = [&](unsigned row_half, unsigned column_tile) {
        return (usize(get_token(row_half)) * HEAD_COUNT + head) * HEAD_SIZE + 8 * column_tile + lane % 4 * 2;
    };

    TilePrefetcher next_keys;
    TilePrefetcher next_values;
    const unsigned key_begin = get_window_start(start_position + block_first_token, WINDOW_SIZE);
    next_keys.load_from_cache(key_cache + cache_offset, key_begin, key_end);
    next_values.load_from_cache(value_cache + cache_offset, key_begin, key_end);
    unsigned query_fragments[HEAD_SIZE / 16][4];
    UNROLL for (unsigned i = 0; i < HEAD_SIZE / 4; i++) {
        const float2 pair = get_token(i % 2) < token_count
                                ? *reinterpret_cast<const float2 *>(queries + get_element_offset(i % 2, i / 2))
                                : float2{};
        query_fragments[i / 4][i % 4] = pack_f16x2(pair.x, pair.y);
    }

    float accumulators[HEAD_SIZE / 8][4] = {};
    float max_scores[2] = {INITIAL_MAX_SCORE, INITIAL_MAX_SCORE};
    float exp_sums[2] = {};
    for (unsigned tile_start = key_begin; tile_start < key_end; tile_start += KEYS_PER_TILE) {
        __syncthreads();
        next_keys.store_to_shared(key_tile);
        next_values.store_to_shared(value_tile);
        __syncthreads();
        next_keys.load_from_cache(key_cache + cache_offset, tile_start + KEYS_PER_TILE, key_end);
        next_values.load_from_cache(value_cache + cache_offset, tile_start + KEYS_PER_TILE, key_end);
        // The causal mask excludes the entire tile for this warp's tokens.
        if (tile_start >= start_position + warp_first_token + 16) continue;

        // In both products, `d` indexes groups of 16 head columns, and `k` indexes groups of 16 keys.
        float scores[KEYS_PER_TILE / 8][4] = {};
        UNROLL for (unsigned d = 0; d < HEAD_SIZE / 16; d++) {
            UNROLL for (unsigned k = 0; k < KEYS_PER_TILE / 16; k++) {
                const u16 *key_row = &key_tile[16 * k + lane / 16 * 8 + lane % 8][16 * d + (lane & 8)];
                accumulate_product_pair<false>(scores[2 * k], scores[2 * k + 1], query_fragments[d], key_row);
            }
        }
        UNROLL for (unsigned row_half = 0; row_half < 2; row_half++) {
            auto get_score = [&](unsigned i) -> float & { return scores[i / 2][2 * row_half + i % 2]; };
            // A distance is the query position minus the key position. This one is for the lane's first key in the tile.
            const int first_distance = start_position + get_token(row_half) - tile_start - lane % 4 * 2;
            float new_max_score = max_scores[row_half];
            UNROLL for (int i = 0; i < KEYS_PER_TILE / 4; i++) {
                const int distance = first_distance - (i / 2 * 8 + i % 2);
                get_score(i) = distance >= 0 && (WINDOW_SIZE == 0 || distance < WINDOW_SIZE) ? get_score(i) * scale
                                                                                             : get_negative_infinity();
                new_max_score = fmaxf(new_max_score, get_score(i));
            }
            new_max_score = reduce_warp<1, 4>(new_max_score, Max());
            const float rescale_factor = __expf(max_scores[row_half] - new_max_score);
            max_scores[row_half] = new_max_score;
            exp_sums[row_half] *= rescale_factor;
            UNROLL for (unsigned i = 0; i < KEYS_PER_TILE / 4; i++) {
                exp_sums[row_half] += get_score(i) = __expf(get_score(i) - new_max_score);
            }
            UNROLL for (unsigned i = 0; i < HEAD_SIZE / 4; i++) accumulators[i / 2][2 * row_half + i % 2] *= rescale_factor;
        }
        UNROLL for (unsigned k = 0; k < KEYS_PER_TILE / 16; k++) {
            unsigned weight_fragment[4];
            UNROLL for (unsigned i = 0; i < 4; i++) {
                weight_fragment[i] = pack_f16x2(scores[2 * k + i / 2][i % 2 * 2], scores[2 * k + i / 2][i % 2 * 2 + 1]);
            }
            UNROLL for (unsigned d = 0; d < HEAD_SIZE / 16; d++) {
                accumulate_product_pair<true>(accumulators[2 * d], accumulators[2 * d + 1], weight_fragment,
                                              &value_tile[16 * k + lane % 16][16 * d + lane / 16 * 8]);
            }
        }
    }
    UNROLL for (unsigned row_half = 0; row_half < 2; row_half++) {
        const float inverse_exp_sum = 1 / reduce_warp<1, 4>(exp_sums[row_half], Sum());
        UNROLL for (unsigned column_tile = 0; column_tile < HEAD_SIZE / 8; column_tile++) {
            const float2 pair = {accumulators[column_tile][2 * row_half] * inverse_exp_sum,
                                 accumulators[column_tile][2 * row_half + 1] * inverse_exp_sum};
            if (get_token(row_half) < token_count) {
                *reinterpret_cast<float2 *>(output + get_element_offset(row_half, column_tile)) = pair;
            }
        }
    }
}
