/* A complete inference engine that evaluates one token per forward call. Recording requires only the PARITY_ macros. */
#include <math.h>

#include "model.h"
#include "parity.h"

/* Activation buffers and the KV cache. `x` is the residual stream. */
static float *x, *normalized, *q, *key_cache, *value_cache, *attention, *gate, *up, *logits;

static void apply_rms_norm(float *output, const float *input, const struct tensor *weight) {
    float sum_of_squares = 0;
    for (int i = 0; i < model.width; i++) sum_of_squares += input[i] * input[i];
    float rms = sqrtf(sum_of_squares / model.width + model.norm_epsilon);
    for (int i = 0; i < model.width; i++) output[i] = input[i] / rms * get_data(weight)[i];
}

/* Computes weight * input. The result is added to `output` if `accumulate` is set, and stored there otherwise. */
static void apply_linear(float *output, const float *input, const struct tensor *weight, int accumulate) {
    for (int row = 0; row < weight->row_count; row++) {
        float sum = 0;
        for (int i = 0; i < weight->width; i++) sum += get_data(weight)[(size_t)row * weight->width + i] * input[i];
        output[row] = accumulate ? output[row] + sum : sum;
    }
}

static void apply_rope(float *row, int width, int head_size, int pos) {
    for (int i = 0; i < width; i += 2) {
        float angle = pos * powf(model.rope_base, -(float)(i % head_size) / head_size);
        float even = row[i];
        float odd = row[i + 1];
        row[i] = even * cosf(angle) - odd * sinf(angle);
        row[i + 1] = even * sinf(angle) + odd * cosf(angle);
    }
}

/* Computes `attention` from `q` and positions 0 to `pos` of one layer's cached keys `k` and values `v`. */
static void compute_attention(const float *k, const float *v, int head_size, int pos) {
    int kv_width = model.kv_head_count * head_size;
    memset(attention, 0, model.width * sizeof *attention);
    for (int head = 0; head < model.head_count; head++) {
        int q_offset = head * head_size;
        int kv_offset = head / (model.head_count / model.kv_head_count) * head_size;
        float scores[CONTEXT_LENGTH];
        float max_score = -INFINITY;
        for (int key_pos = 0; key_pos <= pos; key_pos++) {
            scores[key_pos] = 0;
            for (int i = 0; i < head_size; i++)
                scores[key_pos] += q[q_offset + i] * k[key_pos * kv_width + kv_offset + i] / sqrtf(head_size);
            max_score = fmaxf(max_score, scores[key_pos]);
        }
        float exp_sum = 0;
        for (int key_pos = 0; key_pos <= pos; key_pos++) {
            scores[key_pos] = expf(scores[key_pos] - max_score);
            exp_sum += scores[key_pos];
        }
        for (int key_pos = 0; key_pos <= pos; key_pos++)
            for (int i = 0; i < head_size; i++)
                attention[q_offset + i] += scores[key_pos] / exp_sum * v[key_pos * kv_width + kv_offset + i];
    }
}

static void run_forward(int token, int pos) {
    int width = model.width;
    int head_size = width / model.head_count;
    int kv_width = model.kv_head_count * head_size;
    PARITY_BEGIN(pos, &token, 1);
    memcpy(x, get_data(find_weight(NO_LAYER, "token_embd")) + (size_t)token * width, width * sizeof *x);
    PARITY_F32(x, 1, width, "embedding");
    for (int layer = 0; layer < model.layer_count; layer++) {
        float *k = key_cache + (size_t)layer * CONTEXT_LENGTH * kv_width;
        float *v = value_cache + (size_t)layer * CONTEXT_LENGTH * kv_width;
        apply_rms_norm(normalized, x, find_weight(layer, "attn_norm"));
        apply_linear(q, normalized, find_weight(layer, "attn_q"), 0);
        apply_linear(k + pos * kv_width, normalized, find_weight(layer, "attn_k"), 0);
        apply_linear(v + pos * kv_width, normalized, find_weight(layer, "attn_v"), 0);
        apply_rope(q, width, head_size, pos);
        apply_rope(k + pos * kv_width, kv_width, head_size, pos);
        compute_attention(k, v, head_size, pos);
        apply_linear(x, attention, find_weight(layer, "attn_output"), 1);
        apply_rms_norm(normalized, x, find_weight(layer, "ffn_norm"));
        apply_linear(gate, normalized, find_weight(layer, "ffn_gate"), 0);
        apply_linear(up, normalized, find_weight(layer, "ffn_up"), 0);
        for (int i = 0; i < model.ffn_width; i++) up[i] *= gate[i] / (1 + expf(-gate[i]));
        apply_linear(x, up, find_weight(layer, "ffn_down"), 1);
        PARITY_F32(x, 1, width, "blk.%d.out", layer);
    }
    apply_rms_norm(normalized, x, find_weight(NO_LAYER, "output_norm"));
    PARITY_F32(normalized, 1, width, "output_norm");
    const struct tensor *output_weight = find_weight(NO_LAYER, "output");
    apply_linear(logits, normalized, output_weight, 0);
    PARITY_F32(logits, 1, output_weight->row_count, "logits");
    PARITY_END();
}

static float *allocate_floats(size_t count) {
    float *buffer = (float *)calloc(count, sizeof *buffer);
    exit_unless(buffer != NULL, "out of memory");
    return buffer;
}

static void allocate_activations(int vocab_size) {
    x = allocate_floats(model.width);
    normalized = allocate_floats(model.width);
    q = allocate_floats(model.width);
    attention = allocate_floats(model.width);
    gate = allocate_floats(model.ffn_width);
    up = allocate_floats(model.ffn_width);
    logits = allocate_floats(vocab_size);
}

static float *allocate_cache(void) { return allocate_floats((size_t)model.layer_count * CONTEXT_LENGTH * model.width); }

int main(void) {
    load_model(getenv("PARITY_MODEL"));
    int vocab_size = find_weight(NO_LAYER, "output")->row_count;
    allocate_activations(vocab_size);
    key_cache = allocate_cache();
    value_cache = allocate_cache();
    FILE *probe_file = open_probe();
    for (int pos = 0, token; pos < CONTEXT_LENGTH && fscanf(probe_file, "%d", &token) == 1; pos++) {
        exit_unless(token >= 0 && token < vocab_size, "a token id in PARITY_PROBE is outside the vocabulary");
        run_forward(token, pos);
    }
    return 0;
}
