// Elementwise kernels.
//
// Host macros:
//   ELEMENTS_PER_THREAD  output elements that each thread computes

// Sets output[i] = compute_element(i) for i < element_count. A thread issues all of its loads before its first store.
template <class Element, class ComputeElement>
INLINE void map_elements(Element *output, usize element_count, ComputeElement compute_element) {
    launch_dependents_and_wait();
    const usize first_index = usize(blockIdx.x) * THREADS_PER_BLOCK * ELEMENTS_PER_THREAD + threadIdx.x;
    Element values[ELEMENTS_PER_THREAD];
    UNROLL for (unsigned i = 0; i < ELEMENTS_PER_THREAD; i++) {
        values[i] = compute_element(min(first_index + i * THREADS_PER_BLOCK, element_count - 1));
    }
    UNROLL for (unsigned i = 0; i < ELEMENTS_PER_THREAD; i++) {
        if (first_index + i * THREADS_PER_BLOCK < element_count) output[first_index + i * THREADS_PER_BLOCK] = values[i];
    }
}

KERNEL add_tensors(float *output, usize element_count, const float *left, const float *right) {
    map_elements(output, element_count, [&](usize i) { return left[i] + right[i]; });
}

// In both activation kernels, `up` is null for an ungated FFN.
KERNEL activate_silu(float *output, usize element_count, const float *gate, const float *up) {
    map_elements(output, element_count, [&](usize i) { return silu(gate[i]) * (up ? up[i] : 1); });
}

KERNEL activate_gelu(float *output, usize element_count, const float *gate, const float *up) {
    map_elements(output, element_count, [&](usize i) { return gelu(gate[i]) * (up ? up[i] : 1); });
}

// Operates in place. An out-of-bounds thread reads the last element, which another thread may have overwritten, and
// discards the result.
KERNEL apply_soft_cap(float *values, usize element_count, double cap) {
    map_elements(values, element_count, [&](usize i) { return float(cap) * tanhf(values[i] / float(cap)); });
}

// Copies `bias` to each row of `output`, into which cuBLAS then accumulates a matrix product.
KERNEL broadcast_bias(float *output, usize element_count, const float *bias, usize column_count) {
    map_elements(output, element_count, [&](usize i) { return bias[i % column_count]; });
}

KERNEL append_to_cache(float *cache, usize element_count, const float *input, const ForwardCall *call, usize column_count) {
    map_elements(cache + (call->first_cache_row + call->position) * column_count, element_count,
                 [&](usize i) { return input[i]; });
}

// cuBLAS requires both operands to have the same dtype.
KERNEL convert_to_f16(u16 *output, usize element_count, const float *input) {
    map_elements(output, element_count, [&](usize i) { return to_f16(input[i]); });
}

// Rounds to nearest, ties to even, with integer arithmetic, because GPUs before Ampere have no bf16 conversion instruction.
KERNEL convert_to_bf16(u16 *output, usize element_count, const float *input) {
    map_elements(output, element_count, [&](usize i) {
        const unsigned bits = __float_as_uint(input[i]);
        return input[i] != input[i] ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    });
}
