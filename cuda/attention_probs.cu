// Attention probabilities, with zeros for masked keys. They are materialized only to be recorded. One thread block per
// token and head.
//
// Host macros:
//   HEAD_COUNT, KV_HEAD_COUNT, HEAD_SIZE  the attention shape
//   WINDOW_SIZE                           keys in the sliding window, or 0 for no window

KERNEL compute_attention_probs(float *output, const float *queries, const float *key_cache, const ForwardCall *call,
                               double score_scale, usize token_count) {
    launch_dependents_and_wait();
    const usize key_count = call->position + token_count;
    const usize position = call->position + blockIdx.x / HEAD_COUNT;
    output += blockIdx.x * key_count;
    queries += usize(blockIdx.x) * HEAD_SIZE;
    key_cache +=
        (usize(call->first_cache_row) * KV_HEAD_COUNT + blockIdx.x % HEAD_COUNT / (HEAD_COUNT / KV_HEAD_COUNT)) * HEAD_SIZE;
    float max_score = get_negative_infinity();
    float exp_sum = 0;
    for (usize key = threadIdx.x; key < key_count; key += THREADS_PER_BLOCK) {
        const bool is_unmasked = key >= get_window_start(position, WINDOW_SIZE) && key <= position;
        float dot_product = 0;
        for (unsigned i = 0; i < HEAD_SIZE && is_unmasked; i++) {
            dot_product += queries[i] * key_cache[key * KV_HEAD_COUNT * HEAD_SIZE + i];
        }
        output[key] = is_unmasked ? dot_product * float(score_scale) : get_negative_infinity();
        max_score = fmaxf(max_score, output[key]);
    }
    max_score = reduce_block(max_score, Max());
    for (usize key = threadIdx.x; key < key_count; key += THREADS_PER_BLOCK) {
        exp_sum += output[key] = expf(output[key] - max_score);
    }
    exp_sum = reduce_block(exp_sum, Sum());
    for (usize key = threadIdx.x; key < key_count; key += THREADS_PER_BLOCK) output[key] /= exp_sum;
}
