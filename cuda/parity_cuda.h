/* Extends parity.h with macros that record checkpoints from device memory. License: MIT or Apache-2.0.
 *
 *     PARITY_CUDA_F32(stream, d_x, rows, width, "blk.%d.out", layer);   also PARITY_CUDA_F16 and PARITY_CUDA_BF16
 *
 * Each macro enqueues a copy to a pinned staging buffer on `stream`, so the next kernel on that stream may overwrite
 * the source. Host functions on a second stream write the trace. There are two staging buffers, and the caller blocks
 * only when both are full. Pending records are written at process exit.
 */
#ifndef PARITY_CUDA_H
#define PARITY_CUDA_H

#include "parity.h"

#define PARITY_CUDA_F32(stream, values, rows, width, ...) \
    PARITY_CUDA_RECORD_("f32", stream, values, rows, width, __VA_ARGS__)
#define PARITY_CUDA_F16(stream, values, rows, width, ...) \
    PARITY_CUDA_RECORD_("f16", stream, values, rows, width, __VA_ARGS__)
#define PARITY_CUDA_BF16(stream, values, rows, width, ...) \
    PARITY_CUDA_RECORD_("bf16", stream, values, rows, width, __VA_ARGS__)

/* The size in bytes of each of the two staging buffers. A buffer is reallocated if a checkpoint exceeds its size. */
#ifndef PARITY_CUDA_HALF
#define PARITY_CUDA_HALF (32 << 20)
#endif

/* Everything below is private. */

#define PARITY_CUDA_RECORD_(dtype, stream, values, rows, width, ...) \
    PARITY_INVOKE_(parity_cuda_record_checkpoint_, \
                   (stream, values, dtype, (long)(rows), (long)(width), __FILE__, __LINE__, __VA_ARGS__))

#ifndef PARITY_DISABLE

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

struct parity_cuda_staging_buffer {
    char *data;
    size_t capacity;
    size_t used_bytes;
    /* Completes when every record in the buffer has been written to the trace. */
    cudaEvent_t write_done_event;
};

struct parity_cuda_state {
    cudaStream_t write_stream;
    int device;
    int active_buffer_index;
    /* Makes write_stream wait for the most recent device-to-host copy. */
    cudaEvent_t copy_done_event;
    struct parity_cuda_staging_buffer staging_buffers[2];
};

/* A pending write: a record, or an end mark if `values` is NULL. */
struct parity_cuda_write_job {
    struct parity_record_info info;
    const void *values;
};

__attribute__((weak)) struct parity_cuda_state parity_cuda_state_;
/* Separate from parity_mutex_ to avoid a deadlock: the holder of this mutex waits for write jobs, which lock that one. */
__attribute__((weak)) pthread_mutex_t parity_cuda_mutex_ = PTHREAD_MUTEX_INITIALIZER;

/* Returns 1 if `status` is cudaSuccess. Otherwise reports the error and returns 0. */
static inline int parity_cuda_check_status_(cudaError_t status) {
    return status == cudaSuccess || parity_report_error_("CUDA: %s", cudaGetErrorString(status));
}

/* The host function of write_stream. Frees `user_data`, a parity_cuda_write_job. */
static inline void parity_cuda_run_write_job_(void *user_data) {
    struct parity_cuda_write_job *job = (struct parity_cuda_write_job *)user_data;
    if (job->values) parity_write_record_(&job->info, job->values, job->info.stored_width);
    else parity_write_end_mark_(job->info.seq, job->info.pos);
    free(job);
}

static inline void parity_cuda_enqueue_write_(const struct parity_record_info *info, const void *values) {
    struct parity_cuda_write_job *job = (struct parity_cuda_write_job *)malloc(sizeof *job);
    if (!job) {
        parity_report_error_("out of memory");
        return;
    }
    job->info = *info;
    job->values = values;
    cudaError_t status = cudaLaunchHostFunc(parity_cuda_state_.write_stream, parity_cuda_run_write_job_, job);
    if (!parity_cuda_check_status_(status)) free(job);
}

static inline void parity_cuda_enqueue_end_mark_(long seq, long pos) {
    struct parity_record_info end_mark = {"", NULL, NULL, seq, pos, 0, 0, 0, 0, 0};
    parity_cuda_enqueue_write_(&end_mark, NULL);
}

static inline void parity_cuda_flush_writes_(void) {
    parity_cuda_check_status_(cudaStreamSynchronize(parity_cuda_state_.write_stream));
}

static inline int parity_cuda_create_event_(cudaEvent_t *event) {
    return parity_cuda_check_status_(cudaEventCreateWithFlags(event, cudaEventDisableTiming));
}

/* Creates the events and write_stream on the current device. Returns 0 on error. */
static inline int parity_cuda_initialize_state_(void) {
    struct parity_cuda_state *state = &parity_cuda_state_;
    int is_initialized = parity_cuda_check_status_(cudaGetDevice(&state->device))
        && parity_cuda_create_event_(&state->copy_done_event)
        && parity_cuda_create_event_(&state->staging_buffers[0].write_done_event)
        && parity_cuda_create_event_(&state->staging_buffers[1].write_done_event)
        && parity_cuda_check_status_(cudaStreamCreateWithFlags(&state->write_stream, cudaStreamNonBlocking));
    if (!is_initialized || !parity_acquire_lock_()) return 0;
    parity_state_.enqueue_end_mark = parity_cuda_enqueue_end_mark_;
    parity_release_lock_();
    /* Exit handlers run in reverse order of registration, so this one runs before the CUDA runtime shuts down. */
    atexit(parity_cuda_flush_writes_);
    return 1;
}

/* Reserves `size` bytes of pinned memory. If the active buffer is full, switches to the other buffer and waits for its
 * pending writes. Returns NULL on error. */
static inline char *parity_cuda_reserve_staging_(size_t size) {
    struct parity_cuda_state *state = &parity_cuda_state_;
    struct parity_cuda_staging_buffer *buffer = &state->staging_buffers[state->active_buffer_index];
    if (buffer->used_bytes + size > buffer->capacity) {
        if (!parity_cuda_check_status_(cudaEventRecord(buffer->write_done_event, state->write_stream))) return NULL;
        state->active_buffer_index ^= 1;
        buffer = &state->staging_buffers[state->active_buffer_index];
        if (!parity_cuda_check_status_(cudaEventSynchronize(buffer->write_done_event))) return NULL;
        buffer->used_bytes = 0;
    }
    if (size > buffer->capacity) {
        void *data = NULL;
        buffer->capacity = size > (size_t)PARITY_CUDA_HALF ? size : (size_t)PARITY_CUDA_HALF;
        if (!parity_cuda_check_status_(cudaFreeHost(buffer->data))) return NULL;
        if (!parity_cuda_check_status_(cudaMallocHost(&data, buffer->capacity))) return NULL;
        buffer->data = (char *)data;
    }
    char *reserved = buffer->data + buffer->used_bytes;
    buffer->used_bytes += size;
    return reserved;
}

/* Initializes the state on first use. Returns 0 on error, if `stream` is capturing a graph, or if the current device is
 * not the device of the first record. */
static inline int parity_cuda_prepare_copy_(cudaStream_t stream) {
    struct parity_cuda_state *state = &parity_cuda_state_;
    enum cudaStreamCaptureStatus capture_status;
    int device;
    if (!parity_cuda_check_status_(cudaStreamIsCapturing(stream, &capture_status))) return 0;
    if (capture_status != cudaStreamCaptureStatusNone)
        return parity_report_error_("checkpoints cannot be recorded during CUDA graph capture");
    if (!state->write_stream && !parity_cuda_initialize_state_()) return 0;
    if (!parity_cuda_check_status_(cudaGetDevice(&device))) return 0;
    if (device == state->device) return 1;
    return parity_report_error_(
        "checkpoints can be recorded from one GPU only: expected device %d, found device %d", state->device, device);
}

__attribute__((format(printf, 8, 9))) static inline void parity_cuda_record_checkpoint_(
    cudaStream_t stream, const void *values, const char *dtype, long row_count, long width, const char *source_file,
    int source_line, const char *name_format, ...) {
    struct parity_cuda_state *state = &parity_cuda_state_;
    struct parity_record_info info;
    va_list name_arguments;
    va_start(name_arguments, name_format);
    int should_record =
        parity_prepare_record_(&info, dtype, row_count, width, source_file, source_line, name_format, name_arguments);
    va_end(name_arguments);
    if (!should_record) return;
    size_t row_bytes = (size_t)info.stored_width * info.element_size;
    size_t source_pitch = (size_t)width * info.element_size;
    pthread_mutex_lock(&parity_cuda_mutex_);
    int can_copy = !__atomic_load_n(&parity_state_.is_disabled, __ATOMIC_RELAXED) && parity_cuda_prepare_copy_(stream);
    char *staging = can_copy ? parity_cuda_reserve_staging_(row_bytes * (size_t)row_count) : NULL;
    int is_copy_enqueued = staging
        && parity_cuda_check_status_(cudaMemcpy2DAsync(
            staging, row_bytes, values, source_pitch, row_bytes, (size_t)row_count, cudaMemcpyDeviceToHost, stream))
        && parity_cuda_check_status_(cudaEventRecord(state->copy_done_event, stream))
        && parity_cuda_check_status_(cudaStreamWaitEvent(state->write_stream, state->copy_done_event, 0));
    if (is_copy_enqueued) parity_cuda_enqueue_write_(&info, staging);
    pthread_mutex_unlock(&parity_cuda_mutex_);
}

#ifdef __cplusplus
}
#endif

#endif /* PARITY_DISABLE */
#endif /* PARITY_CUDA_H */
