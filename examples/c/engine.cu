// A complete CUDA inference engine that evaluates one token per forward call. It reuses its device buffers and never
// synchronizes its stream. Recording requires only the PARITY_ macros.
#include "model.h"
#include "parity_cuda.h"

static cudaStream_t stream;
// Activation buffers and the KV cache, in device memory. `x` is the residual stream.
static float *x, *normalized, *q, *key_cache, *value_cache, *attention, *gate, *up, *logits;

// Each kernel runs one thread per output element, and its first parameter is `output_count`.
#define DEFINE_KERNEL(name, ...) __global__ void name(int output_count, __VA_ARGS__)
#define DECLARE_OUTPUT_INDEX(i) int i = blockIdx.x * blockDim.x + threadIdx.x; if (i >= output_count) return
#define LAUNCH_KERNEL(name, output_count, ...) \
    name<<<((output_count) + 63) / 64, 64, 0, stream>>>(output_count, __VA_ARGS__)

__device__ float compute_dot_product(const float *a, const float *b, int length) {
    float sum = 0;
    for (int i = 0; i < length; i++) sum += a[i] * b[i];
    return sum;
}

DEFINE_KERNEL(apply_rms_norm, float *output, const float *input, const float *weight, float epsilon) {
    DECLARE_OUTPUT_INDEX(i);
    output[i] = input[i] / sqrtf(compute_dot_product(input, input, output_count) / output_count + epsilon) * weight[i];
}

DEFINE_KERNEL(compute_matvec, float *output, const float *input, const float *weight, int width, bool accumulate) {
    DECLARE_OUTPUT_INDEX(row);
    output[row] = (accumulate ? output[row] : 0) + compute_dot_product(weight + (size_t)row * width, input, width);
}

DEFINE_KERNEL(apply_rope, float2 *pairs, int head_size, int pos, float rope_base) {
    DECLARE_OUTPUT_INDEX(i);
    float angle = pos * powf(rope_base, -(float)(2 * i % head_size) / head_size);
    float even = pairs[i].x;
    float odd = pairs[i].y;
    pairs[i] = make_float2(even * cosf(angle) - odd * sinf(angle), even * sinf(angle) + odd * cosf(angle));
}

// Attention over positions 0 to `pos`, with an online softmax.
DEFINE_KERNEL(compute_attention, float *output, const float *q, const float *k, const float *v, int head_size,
              int kv_width, int pos) {
    DECLARE_OUTPUT_INDEX(i);
    int head = i / head_size;
    int kv_offset = head / (output_count / kv_width) * head_size;
    float max_score = -INFINITY;
    float exp_sum = 0;
    float weighted_sum = 0;
    for (int key_pos = 0; key_pos <= pos; key_pos++) {
        int cache_offset = key_pos * kv_width + kv_offset;
        float score = compute_dot_product(q + head * head_size, k + cache_offset, head_size) / sqrtf(head_size);
        float rescale_factor = expf(max_score - fmaxf(max_score, score));
        max_score = fmaxf(max_score, score);
        exp_sum = exp_sum * rescale_factor + expf(score - max_score);
        weighted_sum = weighted_sum * rescale_factor + expf(score - max_score) * v[cache_offset + i % head_size];
    }
    output[i] = weighted_sum / exp_sum;
}

DEFINE_KERNEL(apply_swiglu, float *up, const float *gate) {
    DECLARE_OUTPUT_INDEX(i);
    up[i] *= gate[i] / (1 + expf(-gate[i]));
}

// Computes weight * input. The result is added to `output` if `accumulate` is set, and stored there otherwise.
static void apply_linear(float *output, const float *input, const tensor *weight, bool accumulate = false) {
    LAUNCH_KERNEL(compute_matvec, weight->row_count, output, input, get_data(weight), weight->width, accumulate);
}

static void normalize_residual(const tensor *weight) {
    LAUNCH_KERNEL(apply_rms_norm, model.width, normalized, x, get_data(weight), model.norm_epsilon);
}

static void run_forward(int token, int pos) {
    int width = model.width;
    int head_size = width / model.head_count;
    int kv_width = model.kv_head_count * head_size;
    PARITY_BEGIN(pos, &token, 1);
    const float *embedding = get_data(find_weight(NO_LAYER, "token_embd")) + (size_t)token * width;
    cudaMemcpyAsync(x, embedding, width * sizeof *x, cudaMemcpyDeviceToDevice, stream);
    PARITY_CUDA_F32(stream, x, 1, width, "embedding");
    for (int layer = 0; layer < model.layer_count; layer++) {
        float *k = key_cache + (size_t)layer * CONTEXT_LENGTH * kv_width;
        float *v = value_cache + (size_t)layer * CONTEXT_LENGTH * kv_width;
        normalize_residual(find_weight(layer, "attn_norm"));
        apply_linear(q, normalized, find_weight(layer, "attn_q"));
        apply_linear(k + pos * kv_width, normalized, find_weight(layer, "attn_k"));
        apply_linear(v + pos * kv_width, normalized, find_weight(layer, "attn_v"));
        LAUNCH_KERNEL(apply_rope, width / 2, (float2 *)q, head_size, pos, model.rope_base);
        LAUNCH_KERNEL(apply_rope, kv_width / 2, (float2 *)(k + pos * kv_width), head_size, pos, model.rope_base);
        LAUNCH_KERNEL(compute_attention, width, attention, q, k, v, head_size, kv_width, pos);
        apply_linear(x, attention, find_weight(layer, "attn_output"), true);
        normalize_residual(find_weight(layer, "ffn_norm"));
        apply_linear(gate, normalized, find_weight(layer, "ffn_gate"));
        apply_linear(up, normalized, find_weight(layer, "ffn_up"));
        LAUNCH_KERNEL(apply_swiglu, model.ffn_width, up, gate);
        apply_linear(x, up, find_weight(layer, "ffn_down"), true);
        PARITY_CUDA_F32(stream, x, 1, width, "blk.%d.out", layer);
    }
    normalize_residual(find_weight(NO_LAYER, "output_norm"));
    PARITY_CUDA_F32(stream, normalized, 1, width, "output_norm");
    const tensor *output_weight = find_weight(NO_LAYER, "output");
    apply_linear(logits, normalized, output_weight);
    PARITY_CUDA_F32(stream, logits, 1, output_weight->row_count, "logits");
    PARITY_END();
}

static void check_status(cudaError_t status) { exit_unless(status == cudaSuccess, cudaGetErrorString(status)); }

static float *allocate_floats(size_t count) {
    float *buffer;
    check_status(cudaMalloc(&buffer, count * sizeof *buffer));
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

static float *allocate_cache() { return allocate_floats((size_t)model.layer_count * CONTEXT_LENGTH * model.width); }

int main() {
    load_model(getenv("PARITY_MODEL"));
    check_status(cudaStreamCreate(&stream));
    float *device_weights = allocate_floats(model.data_bytes / sizeof(float));
    check_status(cudaMemcpy(device_weights, model.data, model.data_bytes, cudaMemcpyHostToDevice));
    model.data = device_weights;
    int vocab_size = find_weight(NO_LAYER, "output")->row_count;
    allocate_activations(vocab_size);
    key_cache = allocate_cache();
    value_cache = allocate_cache();
    FILE *probe_file = open_probe();
    for (int pos = 0, token; pos < CONTEXT_LENGTH && fscanf(probe_file, "%d", &token) == 1; pos++) {
        exit_unless(token >= 0 && token < vocab_size, "a token id in PARITY_PROBE is outside the vocabulary");
        run_forward(token, pos);
    }
    check_status(cudaGetLastError());
}
