/* The C and C++ conformance program of tests/integration/recorders.rs.
   With ON_DEVICE defined, it records from device memory. */
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "parity.h"

enum { WIDTH = 5, MAX_ELEMENT_COUNT = 3 * WIDTH, THREAD_COUNT = 4 };

#ifdef ON_DEVICE
/* Small enough that the staging buffers are both reused and reallocated. */
#define PARITY_CUDA_HALF 48
#include "parity_cuda.h"

static __thread void *device_buffer;

static const void *copy_to_device(const void *values, size_t size) {
    if (!device_buffer) cudaMalloc(&device_buffer, MAX_ELEMENT_COUNT * sizeof(float));
    cudaMemcpyAsync(device_buffer, values, size, cudaMemcpyHostToDevice, cudaStreamPerThread);
    return device_buffer;
}

static void clear_device_buffer(void) {
    if (!device_buffer) return;
    if (cudaMemsetAsync(device_buffer, 0, MAX_ELEMENT_COUNT * sizeof(float), cudaStreamPerThread)) abort();
}

/* Clears the source after each record, to check that the recorder's copy is ordered before later work on the stream. */
#define RECORD(DTYPE, values, row_count, ...) \
    (PARITY_CUDA_##DTYPE(cudaStreamPerThread, copy_to_device(values, row_count * WIDTH * sizeof *values), row_count, \
                         WIDTH, __VA_ARGS__), \
     clear_device_buffer())
#else
#define RECORD(DTYPE, values, row_count, ...) PARITY_##DTYPE(values, row_count, WIDTH, __VA_ARGS__)
#endif

/* The same values in each dtype. */
struct test_rows {
    float f32[MAX_ELEMENT_COUNT];
    uint16_t f16[MAX_ELEMENT_COUNT];
    uint16_t bf16[MAX_ELEMENT_COUNT];
};

/* Returns consecutive integers from `base_value + pos * WIDTH`. They are below 256, so they are exact in every dtype. */
static struct test_rows make_rows(int base_value, int pos) {
    struct test_rows rows;
    for (int index = 0; index < MAX_ELEMENT_COUNT; index++) {
        uint32_t bits;
        rows.f32[index] = (float)(base_value + pos * WIDTH + index);
        memcpy(&bits, &rows.f32[index], sizeof bits);
        /* f16 has 13 fewer mantissa bits than f32, and an exponent bias that is smaller by 112. */
        rows.f16[index] = (uint16_t)(bits ? (bits >> 13) - (112 << 10) : 0);
        rows.bf16[index] = (uint16_t)(bits >> 16);
    }
    return rows;
}

static void record_forward_call(int pos, const int64_t *tokens, int token_count) {
    const float logits[] = {NAN, INFINITY, -INFINITY, -0.0f, 0.1f};
    struct test_rows rows = make_rows((int)tokens[0], pos);
    PARITY_BEGIN(pos, tokens, token_count);
    RECORD(F16, rows.f16, token_count, "embedding");
    for (int layer = 0; layer < 3; layer++) {
        rows = make_rows((int)tokens[0] + layer, pos);
        RECORD(BF16, rows.bf16, token_count, "blk.%d.attn_q", layer);
        RECORD(F32, rows.f32, token_count, "blk.%d.out", layer);
    }
    RECORD(F32, logits, 1, "logits");
    PARITY_END();
}

static void *run_decode_loop(void *token) {
    for (int pos = 0; pos < 20; pos++) record_forward_call(pos, (const int64_t *)token, 1);
    return NULL;
}

/* Records into the main thread's forward call from a thread that has none. */
static void *record_from_worker(void *unused) {
    struct test_rows rows = make_rows(7, 0);
    RECORD(F32, rows.f32, 2, "blk.0.out");
    return unused;
}

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    const int int_tokens[] = {7, 8, 9};
    int64_t tokens[] = {7, 8, 9, 10, 20, 21};
    int64_t thread_tokens[THREAD_COUNT] = {0, 1, 2, 3};
    const int sequence_ids[] = {5, 2};
    pthread_t threads[THREAD_COUNT];
    if (!strcmp(mode, "plain")) {
        PARITY_PROMPT("a \"b\"\n\\ é", int_tokens, 3);
        record_forward_call(0, tokens, 3);
        PARITY_SAMPLED(10, "\t\"c");
        record_forward_call(3, tokens + 3, 1);
        PARITY_SAMPLED(11, NULL);
        record_forward_call(0, tokens + 4, 2);
    } else if (!strcmp(mode, "threads")) {
        for (int index = 0; index < THREAD_COUNT; index++)
            pthread_create(&threads[index], NULL, run_decode_loop, &thread_tokens[index]);
        for (int index = 0; index < THREAD_COUNT; index++) pthread_join(threads[index], NULL);
    } else if (!strcmp(mode, "worker-thread")) {
        PARITY_BEGIN(0, int_tokens, 2);
        pthread_create(&threads[0], NULL, record_from_worker, NULL);
        pthread_join(threads[0], NULL);
        PARITY_END();
    } else if (!strcmp(mode, "interleaved")) {
        for (int pos = 0; pos < 2; pos++) {
            for (int index = 0; index < 2; index++) {
                int64_t seq = sequence_ids[index];
                PARITY_SEQUENCE(seq);
                record_forward_call(pos, &seq, 1);
            }
        }
    } else if (!strcmp(mode, "batched")) {
        for (int phase = 0; phase < 3; phase++) {
            for (int index = 0; index < 2; index++) {
                int seq = sequence_ids[index];
                struct test_rows rows = make_rows(seq, seq - 2);
                PARITY_SEQUENCE(seq);
                if (phase == 0) PARITY_BEGIN(0, tokens, seq);
                if (phase == 1) RECORD(F32, rows.f32, 2, "blk.0.out");
                if (phase == 2) PARITY_END();
            }
        }
    } else if (!strcmp(mode, "killed")) {
        struct test_rows rows = make_rows(10, 3);
        record_forward_call(0, tokens, 3);
        PARITY_BEGIN(3, tokens + 3, 1);
        RECORD(F32, rows.f32, 1, "embedding");
        raise(SIGKILL);
    } else {
        /* The mode "too-many-rows": 2 rows in a forward call of 1 token. */
        struct test_rows rows = make_rows(7, 0);
        PARITY_BEGIN(0, tokens, 1);
        RECORD(F32, rows.f32, 2, "embedding");
        PARITY_END();
    }
    puts("done");
    return 0;
}
