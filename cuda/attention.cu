// Causal attention in f32, split along the keys. Thread block (x, y) processes one head of one token, and key tiles y,
// y + MAX_SPLIT_COUNT, y + 2 * MAX_SPLIT_COUNT and so on.
//
// With IS_FUSED the forward call has one token, and the kernel also applies the per-head norm and RoPE and appends to the
// KV cache. Cached keys and values do not depend on the previous kernel, so the first tile is loaded before waiting for it.
//
// Host macros:
//   HEAD_COUNT, KV_HEAD_COUNT, HEAD_SIZE  the attention shape
//   WINDOW_SIZE                           keys in the sliding window, or 0 for no window
//   LANES_PER_KEY                         lanes in the group that processes one key
//   KEYS_IN_FLIGHT                        keys per lane group in each tile
//   MAX_SPLIT_COUNT                       the maximum number of thread blocks per head
//   IS_FUSED                              see above

// The optional per-head RMS norm and the RoPE of the query or the key. `norm_weights` is null if there is no norm.
struct NormRopeArguments {
    const float *input;
    const float *norm_weights;
    float *norm_output;
    double epsilon;
    RopeTable rope_table;
    float *rope_output;
};

// The online softmax state of a subset of the keys. Each key has the weight exp(score - max_score).
struct PartialAttention {
    float max_score;
    float exp_sum;
    float weighted_values[HEAD_SIZE];
};

constexpr unsigned VECTOR_SIZE = HEAD_SIZE % 4 == 0 ? 4 : 2;
struct alignas(4 * VECTOR_SIZE) FloatVector { float elements[VECTOR_SIZE]; };

constexpr unsigned VECTORS_PER_LANE = div_ceil(HEAD_SIZE / VECTOR_SIZE, LANES_PER_KEY);
constexpr unsigned ELEMENTS_PER_LANE = VECTORS_PER_LANE * VECTOR_SIZE;
constexpr unsigned LANE_GROUP_COUNT = THREADS_PER_BLOCK / LANES_PER_KEY;
constexpr unsigned KEYS_PER_TILE = LANE_GROUP_COUNT * KEYS_IN_FLIGHT;
constexpr unsigned CACHE_ROW_STRIDE = KV_HEAD_COUNT * HEAD_SIZE;
constexpr unsigned PAIRS_PER_LANE = div_ceil(HEAD_SIZE / 2, WARP_SIZE);

// Returns the first column, within a head, of this lane's vector `vector_index`.
INLINE unsigned get_lane_column(unsigned vector_index) {
    return (vector_index * LANES_PER_KEY + threadIdx.x % LANES_PER_KEY) * VECTOR_SIZE;
}

// The elements of a head that one lane holds in registers.
struct HeadFragment {
    FloatVector vectors[VECTORS_PER_LANE];

    // Loads zeros if `is_in_bounds` is false.
    INLINE void load(const float *head, bool is_in_bounds = true) {
        UNROLL for (unsigned i = 0; i < VECTORS_PER_LANE; i++) {
            vectors[i] = is_in_bounds && get_lane_column(i) < HEAD_SIZE
                             ? *reinterpret_cast<const FloatVector *>(head + get_lane_column(i))
                             : FloatVector{};
        }
    }
    INLINE float &operator[](unsigned i) { return vectors[i / VECTOR_SIZE].elements[i % VECTOR_SIZE]; }
    // Returns the dot product of the two heads, reduced over the lane group.
    INLINE float compute_dot_product(HeadFragment &other) {
        float sum = 0;
        UNROLL for (unsigned i = 0; i < ELEMENTS_PER_LANE; i++) sum += (*this)[i] * other[i];
        return reduce_warp<1, LANES_PER_KEY>(sum, Sum());
    }
};

// Applies the norm and RoPE to one head of the new token, using one warp.
struct HeadNormRope {
    NormRopeArguments arguments;
    float2 cos_sin[PAIRS_PER_LANE];
    float2 norm_weights[PAIRS_PER_LANE];

    // Calls visit_pair(i, x_column, y_column) for each of this lane's pairs.
    template <class VisitPair> INLINE void for_each_pair(VisitPair visit_pair) const {
        UNROLL for (unsigned i = 0; i < PAIRS_PER_LANE; i++) {
            const unsigned pair_index = i * WARP_SIZE + threadIdx.x % WARP_SIZE;
            if (pair_index < HEAD_SIZE / 2) {
                visit_pair(i, arguments.rope_table.get_pair_columns(pair_index).x,
                           arguments.rope_table.get_pair_columns(pair_index).y);
            }
        }
    }

    // Loads the operands that do not depend on the previous kernel.
    INLINE void load_constants(unsigned position) {
        for_each_pair([&](unsigned i, unsigned x_column, unsigned y_column) {
            cos_sin[i] =
                arguments.rope_table.cos_sin[usize(position) * (HEAD_SIZE / 2) + i * WARP_SIZE + threadIdx.x % WARP_SIZE];
            if (arguments.norm_weights) {
                norm_weights[i] = {arguments.norm_weights[x_column], arguments.norm_weights[y_column]};
            }
        });
    }

    // Writes the result to `shared_output`. `is_writer` is true in one thread block per head, which also writes the norm
    // and RoPE checkpoints, and `cache_row` unless it is null.
    INLINE void transform_head(unsigned head, float *shared_output, bool is_writer, float *cache_row) {
        float2 pairs[PAIRS_PER_LANE];
        float square_sum = 0;
        for_each_pair([&](unsigned i, unsigned x_column, unsigned y_column) {
            pairs[i] = {arguments.input[head * HEAD_SIZE + x_column], arguments.input[head * HEAD_SIZE + y_column]};
            square_sum += pairs[i].x * pairs[i].x + pairs[i].y * pairs[i].y;
        });
        const float inverse_rms =
            arguments.norm_weights ? compute_inverse_rms(reduce_warp(square_sum, Sum()), HEAD_SIZE, arguments.epsilon) : 1;
        for_each_pair([&](unsigned i, unsigned x_column, unsigned y_column) {
            auto store_pair = [&](float *destination) {
                destination[x_column] = pairs[i].x;
                destination[y_column] = pairs[i].y;
            };
            if (arguments.norm_weights) {
                pairs[i] = {pairs[i].x * inverse_rms * norm_weights[i].x, pairs[i].y * inverse_rms * norm_weights[i].y};
            }
            if (arguments.norm_weights && is_writer) store_pair(arguments.norm_output + head * HEAD_SIZE);
            pairs[i] = rotate_pair(pairs[i], cos_sin[i]);
            store_pair(shared_output);
            if (is_writer) store_pair(arguments.rope_output + head * HEAD_SIZE);
            if (is_writer && cache_row) store_pair(cache_row);
        });
    }
};

// Merges `partial_count` (at most MAX_PARTIAL_COUNT) partial results, and calls
// store_column(column, max_score, exp_sum, weighted_value) for each column of the head.
template <unsigned MAX_PARTIAL_COUNT, class StoreColumn>
INLINE void merge_partials(const PartialAttention *partials, unsigned partial_count, StoreColumn store_column) {
    for (unsigned column = threadIdx.x; column < HEAD_SIZE; column += THREADS_PER_BLOCK) {
        float max_scores[MAX_PARTIAL_COUNT];
        float exp_sums[MAX_PARTIAL_COUNT];
        float weighted_values[MAX_PARTIAL_COUNT];
        float max_score = INITIAL_MAX_SCORE;
        float exp_sum = 0;
        float weighted_value = 0;
        UNROLL for (unsigned i = 0; i < MAX_PARTIAL_COUNT; i++) {
            if (i < partial_count) {
                max_scores[i] = partials[i].max_score;
                exp_sums[i] = partials[i].exp_sum;
                weighted_values[i] = partials[i].weighted_values[column];
            }
        }
        UNROLL for (unsigned i = 0; i < MAX_PARTIAL_COUNT; i++) {
            max_score = i < partial_count ? fmaxf(max_score, max_scores[i]) : max_score;
        }
        UNROLL for (unsigned i = 0; i < MAX_PARTIAL_COUNT; i++) {
            const float rescale_factor = __expf(max_scores[i] - max_score);
            if (i < partial_count) {
                exp_sum += exp_sums[i] * rescale_factor;
                weighted_value += weighted_values[i] * rescale_factor;
            }
        }
        store_column(column, max_score, exp_sum, weighted_value);
    }
}

// Increments `arrival_counter`, and returns whether this thread block is the last of `block_count` to do so. If it is, the
// other blocks' earlier writes are visible to it, and the counter has wrapped to 0.
INLINE bool is_last_block_to_arrive(unsigned *arrival_counter, unsigned block_count) {
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) {
        unsigned previous_count;
#if __CUDA_ARCH__ >= 700
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(previous_count) : "l"(arrival_counter), "r"(block_count - 1) : "memory");
#else
        __threadfence();
        previous_count = atomicInc(arrival_counter, block_count - 1);
        __threadfence();
#endif
        is_last = previous_count == block_count - 1;
    }
    return __syncthreads_or(is_last);
}

// Without IS_FUSED, `query_arguments.input` is the rotated query, and the arguments after it are unused.
REGISTER_LIMITED_KERNEL compute_attention(float *output, float *key_cache, float *value_cache, const ForwardCall *call,
                                          double score_scale, PartialAttention *split_partials, unsigned *arrival_counters,
                                          const NormRopeArguments query_arguments, const NormRopeArguments key_arguments,
                                          const float *new_values) {
    // The new token's query and key, after the norm and RoPE.
    __shared__ __align__(16) float rotated_heads[2][div_ceil(HEAD_SIZE, 4) * 4];
    // One per warp, and a last one for the new token.
    __shared__ PartialAttention warp_partials[WARPS_PER_BLOCK + 1];
    launch_dependents();
    if (!IS_FUSED) wait_for_dependencies();
    const unsigned head = blockIdx.x % HEAD_COUNT;
    const unsigned kv_head = head / (HEAD_COUNT / KV_HEAD_COUNT);
    const unsigned split_index = blockIdx.y;
    const unsigned warp = threadIdx.x / WARP_SIZE;
    const unsigned position = call->position + blockIdx.x / HEAD_COUNT;
    // Key indices are relative to `window_start`.
    const unsigned window_start = get_window_start(position, WINDOW_SIZE);
    const unsigned cached_key_count = position + !IS_FUSED - window_start;
    const unsigned split_count = max(1, min(MAX_SPLIT_COUNT, div_ceil(cached_key_count, KEYS_PER_TILE)));
    if (split_index >= split_count) return;
    const usize cache_offset = usize(call->first_cache_row + window_start) * CACHE_ROW_STRIDE + kv_head * HEAD_SIZE;
    const float scale = score_scale;
    key_cache += cache_offset;
    value_cache += cache_offset;
    output += usize(blockIdx.x) * HEAD_SIZE;

    HeadFragment query;
    HeadFragment keys[KEYS_IN_FLIGHT];
    HeadFragment values[KEYS_IN_FLIGHT];
    HeadFragment accumulator = {};
    auto get_key_index = [&](unsigned tile_start, unsigned i) {
        return tile_start + i * LANE_GROUP_COUNT + threadIdx.x / LANES_PER_KEY;
    };
    auto load_tile = [&](HeadFragment (&fragments)[KEYS_IN_FLIGHT], const float *cache, unsigned tile_start) {
        UNROLL for (unsigned i = 0; i < KEYS_IN_FLIGHT; i++) {
            fragments[i].load(cache + usize(get_key_index(tile_start, i)) * CACHE_ROW_STRIDE,
                              get_key_index(tile_start, i) < cached_key_count);
        }
    };
    load_tile(keys, key_cache, split_index * KEYS_PER_TILE);
    load_tile(values, value_cache, split_index * KEYS_PER_TILE);

    if (IS_FUSED) {
        // Warp 0 transforms the new query, warp 1 transforms the new key, and the other warps copy the new value.
        const bool is_cache_writer = split_index == 0 && head % (HEAD_COUNT / KV_HEAD_COUNT) == 0;
        HeadNormRope norm_rope{warp == 0 ? query_arguments : key_arguments};
        if (warp < 2) norm_rope.load_constants(position);
        wait_for_dependencies();
        if (warp == 0) norm_rope.transform_head(head, rotated_heads[0], split_index == 0, nullptr);
        if (warp == 1) {
            norm_rope.transform_head(kv_head, rotated_heads[1], is_cache_writer,
                                     key_cache + usize(cached_key_count) * CACHE_ROW_STRIDE);
        }
        for (unsigned i = threadIdx.x - 2 * WARP_SIZE; i < HEAD_SIZE && warp >= 2; i += THREADS_PER_BLOCK - 2 * WARP_SIZE) {
            const float new_value = warp_partials[WARPS_PER_BLOCK].weighted_values[i] = new_values[kv_head * HEAD_SIZE + i];
            if (is_cache_writer) value_cache[usize(cached_key_count) * CACHE_ROW_STRIDE + i] = new_value;
        }
        __syncthreads();
        HeadFragment new_key;
        query.load(rotated_heads[0]);
        new_key.load(rotated_heads[1]);
        const float score = query.compute_dot_product(new_key) * scale;
        if (threadIdx.x == 0) {
            warp_partials[WARPS_PER_BLOCK].max_score = score;
            warp_partials[WARPS_PER_BLOCK].exp_sum = 1;
        }
    } else {
        query.load(query_arguments.input + usize(blockIdx.x) * HEAD_SIZE);
    }

    // Online softmax: each warp rescales its accumulators when its running maximum increases.
    float max_score = INITIAL_MAX_SCORE;
    float exp_sum = 0;
    for (unsigned tile_start = split_index * KEYS_PER_TILE; tile_start < cached_key_count;
         tile_start += MAX_SPLIT_COUNT * KEYS_PER_TILE) {
        float scores[KEYS_IN_FLIGHT];
        float new_max_score = max_score;
        UNROLL for (unsigned i = 0; i < KEYS_IN_FLIGHT; i++) {
            const float score = query.compute_dot_product(keys[i]) * scale;
            scores[i] = get_key_index(tile_start, i) < cached_key_count ? score : get_negative_infinity();
            new_max_score = fmaxf(new_max_score, scores[i]);
        }
        const unsigned next_tile_start = tile_start + MAX_SPLIT_COUNT * KEYS_PER_TILE;
        if (next_tile_start < cached_key_count) load_tile(keys, key_cache, next_tile_start);
        new_max_score = reduce_warp<LANES_PER_KEY>(new_max_score, Max());
        const float rescale_factor = __expf(max_score - new_max_score);
        max_score = new_max_score;
        exp_sum *= rescale_factor;
        UNROLL for (unsigned j = 0; j < ELEMENTS_PER_LANE; j++) accumulator[j] *= rescale_factor;
        UNROLL for (unsigned i = 0; i < KEYS_IN_FLIGHT; i++) {
            const float weight = __expf(scores[i] - max_score);
            exp_sum += weight;
            UNROLL for (unsigned j = 0; j < ELEMENTS_PER_LANE; j++) accumulator[j] += weight * values[i][j];
        }
        if (next_tile_start < cached_key_count) load_tile(values, value_cache, next_tile_start);
    }
    exp_sum = reduce_warp<LANES_PER_KEY>(exp_sum, Sum());
    if (threadIdx.x % WARP_SIZE == 0) {
        warp_partials[warp].max_score = max_score;
        warp_partials[warp].exp_sum = exp_sum;
    }
    UNROLL for (unsigned j = 0; j < ELEMENTS_PER_LANE; j++) {
        const float warp_sum = reduce_warp<LANES_PER_KEY>(accumulator[j], Sum());
        if (threadIdx.x % WARP_SIZE < LANES_PER_KEY && get_lane_column(j / VECTOR_SIZE) < HEAD_SIZE) {
            warp_partials[warp].weighted_values[get_lane_column(j / VECTOR_SIZE) + j % VECTOR_SIZE] = warp_sum;
        }
    }
    __syncthreads();

    // Each thread block merges its warps. If the head has several splits, the last block to finish merges the splits.
    auto store_output = [&](unsigned column, float, float exp_sum, float weighted_value) {
        output[column] = weighted_value / exp_sum;
    };
    split_partials += head * MAX_SPLIT_COUNT;
    merge_partials<WARPS_PER_BLOCK + 1>(
        warp_partials, WARPS_PER_BLOCK + (IS_FUSED && split_index == 0),
        [&](unsigned column, float max_score, float exp_sum, float weighted_value) {
            if (split_count == 1) return store_output(column, max_score, exp_sum, weighted_value);
            split_partials[split_index].weighted_values[column] = weighted_value;
            if (column == 0) {
                split_partials[split_index].max_score = max_score;
                split_partials[split_index].exp_sum = exp_sum;
            }
        });
    if (split_count > 1 && is_last_block_to_arrive(arrival_counters + head, split_count)) {
        merge_partials<MAX_SPLIT_COUNT>(split_partials, split_count, store_output);
    }
}
