// RMS norm and LayerNorm. `bias` may be null.
//
// Host macros:
//   GROUP_SIZE         consecutive elements that are normalized together
//   THREADS_PER_GROUP  WARP_SIZE or THREADS_PER_BLOCK
//   IS_CENTERED        whether to subtract the mean (LayerNorm)

KERNEL normalize_rows(float *output, const float *input, const float *weights, const float *bias, double epsilon,
                      usize group_count) {
    constexpr unsigned ELEMENTS_PER_THREAD = div_ceil(GROUP_SIZE, THREADS_PER_GROUP);
    launch_dependents_and_wait();
    const usize group = get_global_thread_index() / THREADS_PER_GROUP;
    if (group >= group_count) return;
    float values[ELEMENTS_PER_THREAD];
    auto get_column = [](unsigned i) { return i * THREADS_PER_GROUP + threadIdx.x % THREADS_PER_GROUP; };
    auto sum_group = [&](auto compute_term) {
        float thread_sum = 0;
        UNROLL for (unsigned i = 0; i < ELEMENTS_PER_THREAD; i++) {
            thread_sum += get_column(i) < GROUP_SIZE ? compute_term(values[i]) : 0;
        }
        return THREADS_PER_GROUP == WARP_SIZE ? reduce_warp(thread_sum, Sum()) : reduce_block(thread_sum, Sum());
    };
    UNROLL for (unsigned i = 0; i < ELEMENTS_PER_THREAD; i++) {
        values[i] = get_column(i) < GROUP_SIZE ? input[group * GROUP_SIZE + get_column(i)] : 0;
    }
    const float mean = IS_CENTERED ? sum_group([](float value) { return value; }) / GROUP_SIZE : 0;
    const float inverse_rms =
        compute_inverse_rms(sum_group([&](float value) { return (value - mean) * (value - mean); }), GROUP_SIZE, epsilon);
    UNROLL for (unsigned i = 0; i < ELEMENTS_PER_THREAD; i++) {
        if (get_column(i) < GROUP_SIZE) {
            values[i] = (values[i] - mean) * inverse_rms * weights[get_column(i)] + (bias ? bias[get_column(i)] : 0);
        }
    }
    UNROLL for (unsigned i = 0; i < ELEMENTS_PER_THREAD; i++) {
        if (get_column(i) < GROUP_SIZE) output[group * GROUP_SIZE + get_column(i)] = values[i];
    }
}
