// Prepended to every translation unit, which NVRTC compiles with no include path. The host defines THREADS_PER_BLOCK,
// MIN_BLOCKS_PER_SM, and the macros that each kernel file lists under "Host macros".

typedef unsigned char u8;
typedef unsigned short u16;
// Every kernel argument, and every field of a struct argument, is 8 bytes wide: a pointer, a usize or a double.
typedef unsigned long long usize;

constexpr unsigned WARP_SIZE = 32;
constexpr unsigned WARPS_PER_BLOCK = THREADS_PER_BLOCK / WARP_SIZE;

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS_PER_BLOCK) void
// Limits register use so that MIN_BLOCKS_PER_SM blocks, of this kernel or of the next, can be resident on one SM.
#define REGISTER_LIMITED_KERNEL extern "C" __global__ __launch_bounds__(THREADS_PER_BLOCK, MIN_BLOCKS_PER_SM) void
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// The inputs that differ between forward calls with the same token count. They are in device memory, so that one
// captured CUDA graph can be launched for all such calls.
struct ForwardCall {
    // The position of the first token.
    unsigned position;
    // The KV cache row of the sequence's position 0.
    unsigned first_cache_row;
    // Variable length: one id per token.
    unsigned token_ids[1];
};

constexpr unsigned div_ceil(unsigned dividend, unsigned divisor) { return (dividend + divisor - 1) / divisor; }

INLINE usize get_global_thread_index() { return usize(blockIdx.x) * THREADS_PER_BLOCK + threadIdx.x; }

// Programmatic dependent launch: on Hopper and later, a kernel may start while earlier kernels are still running. Before
// wait_for_dependencies() it must not write global memory, and may read only data written before the forward call.
INLINE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_dependencies() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The prologue of a kernel that has no work to overlap with earlier kernels.
INLINE void launch_dependents_and_wait() {
    launch_dependents();
    wait_for_dependencies();
}

INLINE float from_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u16 to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

INLINE unsigned pack_f16x2(float low, float high) {
#if __CUDA_ARCH__ >= 800
    unsigned bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
#else
    return to_f16(low) | unsigned(to_f16(high)) << 16;
#endif
}

INLINE float get_negative_infinity() { return __uint_as_float(0xff800000); }

// The initial running maximum of an online softmax. It is finite, so that subtracting it from itself gives 0, not NaN.
constexpr float INITIAL_MAX_SCORE = -3.4e38f;

struct Sum { INLINE float operator()(float a, float b) const { return a + b; } };
struct Max { INLINE float operator()(float a, float b) const { return fmaxf(a, b); } };

// Butterfly all-reduce over the lanes whose indices differ only in the bits with values in [BEGIN_MASK, END_MASK).
template <unsigned BEGIN_MASK = 1, unsigned END_MASK = WARP_SIZE, class Operator>
INLINE float reduce_warp(float value, Operator combine) {
    UNROLL for (unsigned lane_mask = BEGIN_MASK; lane_mask < END_MASK; lane_mask *= 2) {
        value = combine(value, __shfl_xor_sync(0xffffffff, value, lane_mask));
    }
    return value;
}

// All-reduce over the thread block. It is also a block-wide barrier.
template <class Operator> INLINE float reduce_block(float value, Operator combine) {
    __shared__ float warp_results[WARPS_PER_BLOCK];
    value = reduce_warp(value, combine);
    if (threadIdx.x % WARP_SIZE == 0) warp_results[threadIdx.x / WARP_SIZE] = value;
    __syncthreads();
    value = warp_results[0];
    UNROLL for (unsigned warp = 1; warp < WARPS_PER_BLOCK; warp++) value = combine(value, warp_results[warp]);
    __syncthreads();
    return value;
}

// Math functions used by both fused and unfused kernels.

INLINE float compute_inverse_rms(float square_sum, unsigned element_count, float epsilon) {
    return rsqrtf(square_sum / element_count + epsilon);
}

INLINE float silu(float x) { return x / (1 + expf(-x)); }

// The tanh approximation, written as a sigmoid. 1.5957691 is 2 * sqrt(2 / pi).
INLINE float gelu(float x) { return x / (1 + expf(-1.5957691f * (x + 0.044715f * x * x * x))); }

// Returns the position of the first key that the query at `position` attends to. A `window_size` of 0 disables the
// sliding window.
INLINE unsigned get_window_start(unsigned position, unsigned window_size) {
    return window_size > 0 && position >= window_size ? position + 1 - window_size : 0;
}

// The cosine and sine table of a RoPE op, and the layout of its pairs within a head.
struct RopeTable {
    // Indexed by position, then by pair.
    const float2 *cos_sin;
    // The distance in columns between the first elements of consecutive pairs.
    usize pair_stride;
    // The distance in columns between the two elements of a pair.
    usize second_element_offset;
    // n_rot / 2. Each later pair is two adjacent columns, and its table entry is the identity rotation.
    usize rotated_pair_count;

    INLINE uint2 get_pair_columns(unsigned pair_index) const {
        const unsigned first_column = pair_index * unsigned(pair_index < rotated_pair_count ? pair_stride : 2);
        return {first_column, first_column + unsigned(pair_index < rotated_pair_count ? second_element_offset : 1)};
    }
};

INLINE float2 rotate_pair(float2 pair, float2 cos_sin) {
    return {pair.x * cos_sin.x - pair.y * cos_sin.y, pair.x * cos_sin.y + pair.y * cos_sin.x};
}
