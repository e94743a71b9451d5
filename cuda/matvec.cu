// Matrix-vector products for one token, in f32, fused with an optional RMS norm before them and an epilogue after them.
//
// The weights do not depend on the previous kernel, so their loads are issued before waiting for it.
//
// Host macros:
//   WEIGHT_TYPES     the weight type of each matrix, comma-separated
//   MATRIX_COUNT     matrices that are multiplied by the same input
//   HAS_NORM         whether to apply RMS norm to the input
//   EPILOGUE         a value of Epilogue
//   ACTIVATION       the activation function of the GATE epilogue
//   ROWS_PER_BLOCK   rows per thread block: of one matrix, or of both the gate and up matrices for GATE
//   ROWS_IN_FLIGHT   rows that a warp processes concurrently
//   PIPELINE_DEPTH   chunks of each of those rows that a lane has in flight
//   USE_L2_PREFETCH  whether to prefetch the block's rows into L2

enum Epilogue { NONE, RESIDUAL, GATE };

struct Projection {
    const u8 *weights;
    const float *bias;
    float *output;
    usize row_count;
};

struct MatvecArguments {
    const float *input;
    const float *norm_weights;
    float *norm_output;
    double epsilon;
    // The addend of the RESIDUAL epilogue.
    const float *residual;
    float *epilogue_output;
    Projection projections[MATRIX_COUNT];
};

constexpr unsigned MATRICES_PER_BLOCK = EPILOGUE == GATE ? 2 : 1;
constexpr unsigned PADDED_COLUMN_COUNT = div_ceil(COLUMN_COUNT, 8) * 8;
constexpr unsigned COLUMNS_PER_THREAD = div_ceil(PADDED_COLUMN_COUNT, THREADS_PER_BLOCK);

// The input multiplied by the norm weights. Four floats of padding after every 32 avoid bank conflicts between lanes.
extern __shared__ float4 staged_input[];
INLINE float &get_staged_input(unsigned column) {
    return reinterpret_cast<float *>(staged_input)[column + column / 32 * 4];
}

__shared__ float warp_square_sums[WARPS_PER_BLOCK];
__shared__ float row_sums[MATRICES_PER_BLOCK][ROWS_PER_BLOCK];

INLINE void prefetch_to_l2(const u8 *source, unsigned byte_count) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(byte_count));
#endif
}

// Returns this thread's i-th input column.
INLINE unsigned get_thread_column(unsigned i) { return i * THREADS_PER_BLOCK + threadIdx.x; }

// Returns whether this thread's i-th column is less than `end`. It is a compile-time constant for all but the last i.
INLINE bool is_column_in_bounds(unsigned i, unsigned end) {
    return (i + 1) * THREADS_PER_BLOCK <= end || get_thread_column(i) < end;
}

// Fills `staged_input`, and `warp_square_sums` if HAS_NORM.
INLINE void stage_input(const float *input, const float (&norm_weights)[COLUMNS_PER_THREAD]) {
    float values[COLUMNS_PER_THREAD];
    float square_sum = 0;
    UNROLL for (unsigned i = 0; i < COLUMNS_PER_THREAD; i++) {
        values[i] = is_column_in_bounds(i, COLUMN_COUNT) ? input[get_thread_column(i)] : 0;
    }
    float *destination = &get_staged_input(threadIdx.x);
    UNROLL for (unsigned i = 0; i < COLUMNS_PER_THREAD; i++) {
        if (is_column_in_bounds(i, PADDED_COLUMN_COUNT)) {
            destination[i * THREADS_PER_BLOCK / 32 * 36] = values[i] * norm_weights[i];
        }
        square_sum += values[i] * values[i];
    }
    if (HAS_NORM) square_sum = reduce_warp(square_sum, Sum());
    if (HAS_NORM && threadIdx.x % WARP_SIZE == 0) warp_square_sums[threadIdx.x / WARP_SIZE] = square_sum;
}

// A software pipeline over a warp's rows. In each iteration a lane processes PIPELINE_DEPTH chunks of each row in flight.
// Out-of-bounds row and chunk indices are clamped and their results discarded, because branches would prevent the work on
// different chunks from overlapping.
template <class WeightType> struct RowPipeline {
    typedef RowLayout<WeightType> Layout;
    static constexpr unsigned CHUNK_COUNT = Layout::CHUNK_COUNT;
    static constexpr unsigned ITERATIONS_PER_ROW = div_ceil(CHUNK_COUNT, PIPELINE_DEPTH * WARP_SIZE);
    static constexpr unsigned ITERATION_COUNT = ITERATIONS_PER_ROW * ROWS_PER_BLOCK / (WARPS_PER_BLOCK * ROWS_IN_FLIGHT);
    // Accumulator i belongs to row i / MATRICES_PER_BLOCK of matrix i % MATRICES_PER_BLOCK.
    static constexpr unsigned ACCUMULATOR_COUNT = ROWS_IN_FLIGHT * MATRICES_PER_BLOCK;

    const Projection (&projections)[MATRICES_PER_BLOCK];
    // The thread block's row range.
    unsigned first_row;
    unsigned row_count;
    WeightType chunks[PIPELINE_DEPTH][ROWS_IN_FLIGHT][MATRICES_PER_BLOCK];
    float accumulators[ROWS_IN_FLIGHT][MATRICES_PER_BLOCK];

    // Returns the warp's first row in `iteration`, relative to `first_row`.
    static INLINE unsigned get_warp_row(unsigned iteration) {
        return (iteration / ITERATIONS_PER_ROW * WARPS_PER_BLOCK + threadIdx.x / WARP_SIZE) * ROWS_IN_FLIGHT;
    }
    static INLINE unsigned get_chunk_index(unsigned iteration, unsigned stage) {
        return (iteration % ITERATIONS_PER_ROW * PIPELINE_DEPTH + stage) * WARP_SIZE + threadIdx.x % WARP_SIZE;
    }
    static INLINE bool is_chunk_in_bounds(unsigned iteration, unsigned stage) {
        return ((ITERATIONS_PER_ROW - 1) * PIPELINE_DEPTH + stage + 1) * WARP_SIZE <= CHUNK_COUNT ||
               get_chunk_index(iteration, stage) < CHUNK_COUNT;
    }
    static INLINE unsigned get_clamped_chunk_index(unsigned iteration, unsigned stage) {
        return is_chunk_in_bounds(iteration, stage) ? get_chunk_index(iteration, stage) : CHUNK_COUNT - 1;
    }

    INLINE void load_chunks(unsigned iteration, unsigned stage) {
        UNROLL for (unsigned i = 0; i < ACCUMULATOR_COUNT; i++) {
            const unsigned row = first_row + min(get_warp_row(iteration) + i / MATRICES_PER_BLOCK, row_count - 1);
            Layout::load_chunk(chunks[stage][i / MATRICES_PER_BLOCK][i % MATRICES_PER_BLOCK],
                               projections[i % MATRICES_PER_BLOCK].weights, row, get_clamped_chunk_index(iteration, stage));
        }
    }

    INLINE void accumulate_chunks(unsigned iteration, unsigned stage) {
        float products[ACCUMULATOR_COUNT] = {};
        UNROLL for (unsigned octet_index = 0; octet_index < WeightType::OCTETS_PER_CHUNK; octet_index++) {
            const float4 *source = reinterpret_cast<float4 *>(
                &get_staged_input(Layout::get_octet_column(get_clamped_chunk_index(iteration, stage), octet_index)));
            const float4 low = source[0];
            const float4 high = source[1];
            const float x[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            const float input_sum = x[0] + x[1] + x[2] + x[3] + x[4] + x[5] + x[6] + x[7];
            UNROLL for (unsigned i = 0; i < ACCUMULATOR_COUNT; i++) {
                const Octet octet = chunks[stage][i / MATRICES_PER_BLOCK][i % MATRICES_PER_BLOCK].unpack_octet(
                    threadIdx.x % WeightType::CHUNKS_PER_BLOCK, octet_index);
                float dot_product = octet.quants[0] * x[0];
                UNROLL for (unsigned j = 1; j < 8; j++) dot_product += octet.quants[j] * x[j];
                products[i] += octet.scale * dot_product;
                if (WeightType::HAS_OFFSET) products[i] -= octet.offset * input_sum;
            }
        }
        UNROLL for (unsigned i = 0; i < ACCUMULATOR_COUNT; i++) {
            accumulators[i / MATRICES_PER_BLOCK][i % MATRICES_PER_BLOCK] +=
                is_chunk_in_bounds(iteration, stage) ? products[i] : 0;
        }
    }

    // After the last iteration of a row, also reduces the accumulators into `row_sums` and resets them.
    INLINE void run_iteration(unsigned iteration, bool has_next_iteration) {
        UNROLL for (unsigned stage = 0; stage < PIPELINE_DEPTH; stage++) {
            accumulate_chunks(iteration, stage);
            if (has_next_iteration) load_chunks(iteration + 1, stage);
        }
        if ((iteration + 1) % ITERATIONS_PER_ROW != 0) return;
        UNROLL for (unsigned i = 0; i < ACCUMULATOR_COUNT; i++) {
            accumulators[i / MATRICES_PER_BLOCK][i % MATRICES_PER_BLOCK] =
                reduce_warp(accumulators[i / MATRICES_PER_BLOCK][i % MATRICES_PER_BLOCK], Sum());
        }
        UNROLL for (unsigned i = 0; i < ACCUMULATOR_COUNT; i++) {
            if (threadIdx.x % WARP_SIZE == 0) {
                row_sums[i % MATRICES_PER_BLOCK][get_warp_row(iteration) + i / MATRICES_PER_BLOCK] =
                    accumulators[i / MATRICES_PER_BLOCK][i % MATRICES_PER_BLOCK];
            }
            accumulators[i / MATRICES_PER_BLOCK][i % MATRICES_PER_BLOCK] = 0;
        }
    }

    INLINE void issue_initial_loads() {
        UNROLL for (unsigned stage = 0; stage < PIPELINE_DEPTH; stage++) load_chunks(0, stage);
        if (!USE_L2_PREFETCH || ITERATION_COUNT == 1 || threadIdx.x >= row_count) return;
        UNROLL for (unsigned i = 0; i < MATRICES_PER_BLOCK; i++) {
            prefetch_to_l2(projections[i].weights + usize(first_row + threadIdx.x) * Layout::STRIDE_BYTES,
                           Layout::STRIDE_BYTES);
        }
    }

    INLINE void compute_row_sums() {
        NO_UNROLL for (unsigned iteration = 0; iteration + 1 < ITERATION_COUNT; iteration++) run_iteration(iteration, true);
        run_iteration(ITERATION_COUNT - 1, false);
    }
};

// Computes one thread block's rows. `block_index` is relative to the first block of matrix `matrix_index`.
template <class WeightType>
INLINE void project_rows(const MatvecArguments &arguments, unsigned matrix_index, unsigned block_index) {
    Projection projections[MATRICES_PER_BLOCK];
    UNROLL for (unsigned i = 0; i < MATRICES_PER_BLOCK; i++) projections[i] = arguments.projections[matrix_index + i];
    const unsigned first_row = block_index * ROWS_PER_BLOCK;
    const unsigned row_count = min(ROWS_PER_BLOCK, unsigned(projections[0].row_count) - first_row);
    const unsigned row = first_row + threadIdx.x;
    const bool has_row = threadIdx.x < row_count;

    float norm_weights[COLUMNS_PER_THREAD];
    float outputs[MATRICES_PER_BLOCK];
    UNROLL for (unsigned i = 0; i < COLUMNS_PER_THREAD; i++) {
        norm_weights[i] = HAS_NORM && is_column_in_bounds(i, COLUMN_COUNT) ? arguments.norm_weights[get_thread_column(i)] : 1;
    }
    UNROLL for (unsigned i = 0; i < MATRICES_PER_BLOCK; i++) {
        outputs[i] = has_row && projections[i].bias ? projections[i].bias[row] : 0;
    }
    RowPipeline<WeightType> pipeline{projections, first_row, row_count};
    pipeline.issue_initial_loads();
    // Without this barrier, the compiler moves the loads above to after wait_for_dependencies().
    __syncthreads();

    wait_for_dependencies();
    const float residual = EPILOGUE == RESIDUAL && has_row ? arguments.residual[row] : 0;
    stage_input(arguments.input, norm_weights);
    __syncthreads();
    float inverse_rms = 1;
    if (HAS_NORM) {
        float square_sum = 0;
        UNROLL for (unsigned warp = 0; warp < WARPS_PER_BLOCK; warp++) square_sum += warp_square_sums[warp];
        inverse_rms = compute_inverse_rms(square_sum, COLUMN_COUNT, arguments.epsilon);
        NO_UNROLL for (unsigned i = get_global_thread_index(); i < COLUMN_COUNT; i += gridDim.x * THREADS_PER_BLOCK) {
            arguments.norm_output[i] = get_staged_input(i) * inverse_rms;
        }
    }
    pipeline.compute_row_sums();
    __syncthreads();

    if (!has_row) return;
    UNROLL for (unsigned i = 0; i < MATRICES_PER_BLOCK; i++) {
        projections[i].output[row] = outputs[i] += row_sums[i][threadIdx.x] * inverse_rms;
    }
    if (EPILOGUE == RESIDUAL) arguments.epilogue_output[row] = residual + outputs[0];
    if (EPILOGUE == GATE) arguments.epilogue_output[row] = ACTIVATION(outputs[0]) * outputs[MATRICES_PER_BLOCK - 1];
}

// Maps `block_index` to a matrix, and calls project_rows with that matrix's weight type.
template <unsigned MATRIX_INDEX, class WeightType, class... RemainingTypes>
INLINE void dispatch_block(const MatvecArguments &arguments, unsigned block_index) {
    if constexpr (sizeof...(RemainingTypes) > 0 && EPILOGUE != GATE) {
        const unsigned block_count = div_ceil(arguments.projections[MATRIX_INDEX].row_count, ROWS_PER_BLOCK);
        if (block_index >= block_count) {
            return dispatch_block<MATRIX_INDEX + 1, RemainingTypes...>(arguments, block_index - block_count);
        }
    }
    project_rows<WeightType>(arguments, MATRIX_INDEX, block_index);
}

REGISTER_LIMITED_KERNEL compute_matvec(const MatvecArguments arguments) {
    launch_dependents();
    dispatch_block<0, WEIGHT_TYPES>(arguments, blockIdx.x);
}
