// Top-k expert routing: the softmax of a token's router logits, with zeros for unselected experts. Ties go to the lower
// expert index. One thread block per token.
//
// Host macros:
//   EXPERT_COUNT         experts in the layer
//   ACTIVE_EXPERT_COUNT  experts selected per token
//   RENORMALIZE          whether the routing weights of the selected experts are scaled to sum to 1

KERNEL route_tokens(float *routing_weights, const float *logits) {
    launch_dependents_and_wait();
    routing_weights += blockIdx.x * EXPERT_COUNT;
    logits += blockIdx.x * EXPERT_COUNT;
    float max_logit = get_negative_infinity();
    float exp_sum = 0;
    for (unsigned expert = threadIdx.x; expert < EXPERT_COUNT; expert += THREADS_PER_BLOCK) {
        max_logit = fmaxf(max_logit, logits[expert]);
    }
    max_logit = reduce_block(max_logit, Max());
    for (unsigned expert = threadIdx.x; expert < EXPERT_COUNT; expert += THREADS_PER_BLOCK) {
        unsigned rank = 0;
        for (unsigned other = 0; other < EXPERT_COUNT; other++) {
            rank += logits[other] > logits[expert] || (logits[other] == logits[expert] && other < expert);
        }
        const float exp_logit = expf(logits[expert] - max_logit);
        routing_weights[expert] = exp_logit * (rank < ACTIVE_EXPERT_COUNT);
        exp_sum += RENORMALIZE ? routing_weights[expert] : exp_logit;
    }
    exp_sum = reduce_block(exp_sum, Sum());
    for (unsigned expert = threadIdx.x; expert < EXPERT_COUNT; expert += THREADS_PER_BLOCK) {
        routing_weights[expert] /= exp_sum;
    }
}
