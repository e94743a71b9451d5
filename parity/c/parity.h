/* Records an LLM engine's checkpoints (named activation tensors) for llama-parity.
 * Requires C99 or C++, with GCC or Clang. License: MIT or Apache-2.0.
 *
 *     PARITY_BEGIN(pos, tokens, count);                  begins a forward call of `count` tokens at position `pos`
 *     PARITY_F32(x, rows, width, "blk.%d.out", layer);   records a checkpoint; also PARITY_F16 and PARITY_BF16
 *     PARITY_END();                                      ends the forward call
 *
 *     PARITY_PROMPT(text, tokens, count);                optional: begins a sequence and records its prompt
 *     PARITY_SAMPLED(token, text);                       optional: records the sampled token; `text` may be NULL
 *     PARITY_SEQUENCE(seq);                              selects a sequence, for batched or interleaved sequences
 *
 * Recording is enabled when PARITY_TRACE is set to the output path. If it is not, each macro after the first costs one
 * branch and does not evaluate its arguments. With PARITY_DISABLE defined, the macros generate no code. The first error
 * is printed to stderr and disables recording.
 */
#ifndef PARITY_H
#define PARITY_H

#define PARITY_BEGIN(pos, tokens, count) \
    PARITY_INVOKE_(parity_begin_call_, ((long)(pos), tokens, sizeof *(tokens), (long)(count)))
#define PARITY_END() PARITY_INVOKE_(parity_end_call_, (0))
#define PARITY_PROMPT(text, tokens, count) \
    PARITY_INVOKE_(parity_record_prompt_, (text, tokens, sizeof *(tokens), (long)(count)))
#define PARITY_SAMPLED(token, text) PARITY_INVOKE_(parity_record_sampled_token_, ((long)(token), text))
#define PARITY_SEQUENCE(seq) PARITY_INVOKE_(parity_select_sequence_, ((long)(seq)))
#define PARITY_F32(values, rows, width, ...) PARITY_RECORD_("f32", values, rows, width, __VA_ARGS__)
#define PARITY_F16(values, rows, width, ...) PARITY_RECORD_("f16", values, rows, width, __VA_ARGS__)
#define PARITY_BF16(values, rows, width, ...) PARITY_RECORD_("bf16", values, rows, width, __VA_ARGS__)

/* Everything below is private. */

#define PARITY_RECORD_(dtype, values, rows, width, ...) \
    PARITY_INVOKE_(parity_record_checkpoint_, \
                   (values, dtype, (long)(rows), (long)(width), __FILE__, __LINE__, __VA_ARGS__))

#ifdef PARITY_DISABLE

/* The arguments appear in an unevaluated operand, which prevents unused-variable warnings in the caller. */
#ifdef __cplusplus
template <typename... Arguments> int parity_mark_used_(const Arguments &...);
#define PARITY_INVOKE_(function, arguments) ((void)sizeof(parity_mark_used_ arguments))
#else
int parity_mark_used_(int, ...);
#define PARITY_MARK_USED_(...) parity_mark_used_(0, __VA_ARGS__)
#define PARITY_INVOKE_(function, arguments) ((void)sizeof(PARITY_MARK_USED_ arguments))
#endif

#else

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define PARITY_INVOKE_(function, arguments) \
    (__atomic_load_n(&parity_state_.is_disabled, __ATOMIC_RELAXED) ? (void)0 : function arguments)
/* The default of PARITY_FIRST and PARITY_CALLS. */
#define PARITY_MAX_COUNT_ 0x7fffffffL

#ifdef __cplusplus
extern "C" {
#endif

/* A forward call. A prompt is represented as a call whose token_count is 0. */
struct parity_forward_call {
    long seq;
    long pos;
    long token_count;
    /* 0 if the struct does not hold a call yet. */
    int is_valid;
    /* 0 for a call beyond the PARITY_CALLS limit. */
    int is_recorded;
    /* 1 from PARITY_BEGIN until PARITY_END. */
    int is_active;
};

/* The metadata of one checkpoint record. */
struct parity_record_info {
    char name[128];
    const char *dtype;
    const char *source_file;
    long seq;
    long pos;
    long row_count;
    long width;
    /* The number of values written per row: the smaller of `width` and PARITY_FIRST. */
    long stored_width;
    size_t element_size;
    int source_line;
};

/* Process-wide state. parity_mutex_ guards every field except is_disabled, which is accessed atomically. */
struct parity_state {
    int is_disabled;
    int is_layer_outputs_only;
    FILE *trace_file;
    FILE *side_file;
    unsigned long long side_file_offset;
    /* A copy of PARITY_LAYERS, or NULL to record all layers. */
    char *layer_list;
    long max_stored_width;
    long remaining_call_count;
    long next_seq;
    /* The most recent forward call of any thread. A thread without its own call records into this one. */
    struct parity_forward_call latest_call;
    /* The most recent call of each sequence selected with PARITY_SEQUENCE. */
    struct parity_forward_call *sequence_calls;
    long sequence_call_count;
    /* Set by parity_cuda.h, to write each end mark after the device copies that precede it. */
    void (*enqueue_end_mark)(long seq, long pos);
};

struct parity_thread_state {
    /* This thread's most recent call. */
    struct parity_forward_call call;
    /* The 1-based index in sequence_calls of the selected sequence, or 0 if none is selected. */
    long sequence_slot;
};

/* Weak symbols, so that all translation units of a program share one instance of each. */
__attribute__((weak)) struct parity_state parity_state_;
__attribute__((weak)) pthread_mutex_t parity_mutex_ = PTHREAD_MUTEX_INITIALIZER;
__attribute__((weak)) __thread struct parity_thread_state parity_thread_state_;

/* Disables recording, and prints the message if recording was enabled. Always returns 0, the failure value of the
 * functions below. */
__attribute__((format(printf, 1, 2))) static inline int parity_report_error_(const char *format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    int was_disabled = __atomic_exchange_n(&parity_state_.is_disabled, 1, __ATOMIC_RELAXED);
    if (!was_disabled) fprintf(stderr, "parity: %s; recording has stopped\n", message);
    return 0;
}

/* Returns the environment variable `name`, or NULL if it is unset or empty. */
static inline const char *parity_get_env_(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* Returns whether `list`, a comma-separated list of non-negative integers, contains `layer`. If `layer` is negative,
 * returns whether `list` is well formed. */
static inline int parity_match_layer_list_(const char *list, long layer) {
    for (char *end;; list = end + 1) {
        long listed_layer = strtol(list, &end, 10);
        if (end == list || listed_layer < 0) return 0;
        if (listed_layer == layer) return 1;
        end += strspn(end, " ");
        if (*end != ',') return layer < 0 && !*end;
    }
}

/* Parses the environment variable `name` into `*count`, with the default PARITY_MAX_COUNT_. Returns 0 on error. */
static inline int parity_read_env_count_(const char *name, long *count) {
    const char *value = parity_get_env_(name);
    char *end = NULL;
    *count = value ? strtol(value, &end, 10) : PARITY_MAX_COUNT_;
    if (!value || (*count > 0 && !*end)) return 1;
    return parity_report_error_("%s must be a positive integer", name);
}

/* Reads PARITY_LAYERS, PARITY_DETAIL, PARITY_FIRST and PARITY_CALLS. Returns 0 on error. */
static inline int parity_read_options_(void) {
    struct parity_state *state = &parity_state_;
    const char *layer_list = parity_get_env_("PARITY_LAYERS");
    if (layer_list) {
        if (!parity_match_layer_list_(layer_list, -1))
            return parity_report_error_("PARITY_LAYERS must be a comma-separated list of layer indices, such as 0,5,10");
        state->layer_list = (char *)malloc(strlen(layer_list) + 1);
        if (state->layer_list) strcpy(state->layer_list, layer_list);
    }
    const char *detail = parity_get_env_("PARITY_DETAIL");
    state->is_layer_outputs_only = detail && !strcmp(detail, "layers");
    if (detail && !state->is_layer_outputs_only && strcmp(detail, "ops"))
        return parity_report_error_("PARITY_DETAIL must be ops or layers");
    return parity_read_env_count_("PARITY_FIRST", &state->max_stored_width)
        && parity_read_env_count_("PARITY_CALLS", &state->remaining_call_count);
}

/* Returns whether `trace_path` does not exist, or is a regular file that is empty or starts with a trace header. */
static inline int parity_can_overwrite_trace_(const char *trace_path) {
    struct stat file_status;
    if (!strcmp(trace_path, "-")) return 0;
    if (stat(trace_path, &file_status)) return 1;
    FILE *file = S_ISREG(file_status.st_mode) ? fopen(trace_path, "rb") : NULL;
    if (!file) return 0;
    static const char expected_prefix[] = "{\"parity\"";
    char prefix[sizeof expected_prefix - 1];
    size_t prefix_length = fread(prefix, 1, sizeof prefix, file);
    fclose(file);
    return !memcmp(prefix, expected_prefix, prefix_length);
}

/* Returns whether `side_path` may be written. An existing .bin file without a trace at `trace_path` may hold model
 * weights, so it is overwritten only if its name ends in .jsonl.bin. */
static inline int parity_can_overwrite_side_file_(const char *trace_path, const char *side_path) {
    struct stat file_status;
    const char *extension = strrchr(trace_path, '.');
    if (!stat(trace_path, &file_status)) return 1;
    if (extension && !strcmp(extension, ".jsonl")) return 1;
    return stat(side_path, &file_status) != 0;
}

/* Appends the JSON member `key` with the escaped string `value` to the current line, unless `value` is NULL. */
static inline void parity_write_string_field_(const char *key, const char *value) {
    if (!value) return;
    FILE *trace_file = parity_state_.trace_file;
    fprintf(trace_file, ",\"%s\":\"", key);
    for (; *value; value++) {
        int needs_escape = (unsigned char)*value < ' ' || *value == '"' || *value == '\\';
        if (needs_escape) fprintf(trace_file, "\\u%04x", (unsigned)*value);
        else fputc(*value, trace_file);
    }
    fputc('"', trace_file);
}

/* Returns 0 if the flush or any earlier write to `file` failed. */
static inline int parity_flush_file_(FILE *file) {
    if (!fflush(file) && !ferror(file)) return 1;
    return parity_report_error_("cannot write the trace: %s", strerror(errno));
}

static inline void parity_start_line_(long seq, long pos) {
    fprintf(parity_state_.trace_file, "{\"pos\":%ld", pos);
    if (seq) fprintf(parity_state_.trace_file, ",\"seq\":%ld", seq);
}

static inline int parity_finish_line_(void) {
    fputs("}\n", parity_state_.trace_file);
    return parity_flush_file_(parity_state_.trace_file);
}

/* Creates the trace and its side file, and writes the header. Returns 0 on error or if PARITY_TRACE is not set. */
static inline int parity_open_trace_(void) {
    struct parity_state *state = &parity_state_;
    const char *trace_path = parity_get_env_("PARITY_TRACE");
    char side_path[4096];
    if (!trace_path) {
        __atomic_store_n(&state->is_disabled, 1, __ATOMIC_RELAXED);
        return 0;
    }
    if (!parity_can_overwrite_trace_(trace_path))
        return parity_report_error_("cannot overwrite %s (PARITY_TRACE): not a trace written by a recorder", trace_path);
    if (snprintf(side_path, sizeof side_path, "%s.bin", trace_path) >= (int)sizeof side_path)
        return parity_report_error_("PARITY_TRACE is longer than %d bytes", (int)(sizeof side_path - sizeof ".bin"));
    if (!parity_can_overwrite_side_file_(trace_path, side_path))
        return parity_report_error_(
            "%s belongs to no trace and would be overwritten; remove it or change PARITY_TRACE", side_path);
    /* Truncate before validating the options, so that an invalid option cannot leave a stale trace to be compared. */
    state->trace_file = fopen(trace_path, "wb");
    if (!state->trace_file) return parity_report_error_("cannot create %s: %s", trace_path, strerror(errno));
    if (!parity_read_options_()) return 0;
    state->side_file = fopen(side_path, "wb");
    if (!state->side_file) return parity_report_error_("cannot create %s: %s", side_path, strerror(errno));
    fputs("{\"parity\":1,\"end_marks\":true", state->trace_file);
    parity_write_string_field_("engine", parity_get_env_("PARITY_ENGINE"));
    return parity_finish_line_();
}

/* Returns 1 with parity_mutex_ locked if recording is enabled, and otherwise 0 with it unlocked. Opens the trace on
 * first use. */
static inline int parity_acquire_lock_(void) {
    pthread_mutex_lock(&parity_mutex_);
    int is_disabled = __atomic_load_n(&parity_state_.is_disabled, __ATOMIC_RELAXED);
    if (!is_disabled && (parity_state_.trace_file || parity_open_trace_())) return 1;
    pthread_mutex_unlock(&parity_mutex_);
    return 0;
}

static inline void parity_release_lock_(void) { pthread_mutex_unlock(&parity_mutex_); }

/* Sets this thread's call. Its sequence is the one selected with PARITY_SEQUENCE, if any; otherwise `seq`, or a new
 * sequence if `seq` is negative. */
static inline void parity_set_thread_call_(long seq, long pos, long token_count) {
    struct parity_state *state = &parity_state_;
    long slot = parity_thread_state_.sequence_slot;
    struct parity_forward_call *sequence_call = slot ? &state->sequence_calls[slot - 1] : NULL;
    if (sequence_call) seq = sequence_call->seq;
    struct parity_forward_call call;
    call.seq = seq < 0 ? state->next_seq : seq;
    call.pos = pos;
    call.token_count = token_count;
    call.is_valid = 1;
    call.is_recorded = state->remaining_call_count > 0;
    call.is_active = 1;
    if (state->next_seq <= call.seq) state->next_seq = call.seq + 1;
    parity_thread_state_.call = call;
    if (sequence_call) *sequence_call = call;
}

/* Writes the token line of this thread's call. Each id is a little-endian integer of `token_size` bytes. `prompt` may
 * be NULL. */
static inline void parity_write_tokens_(const char *prompt, const void *tokens, size_t token_size, long token_count) {
    const struct parity_forward_call *call = &parity_thread_state_.call;
    if (!call->is_recorded) return;
    parity_start_line_(call->seq, call->pos);
    parity_write_string_field_("prompt", prompt);
    fputs(",\"tokens\":[", parity_state_.trace_file);
    for (long index = 0; index < token_count; index++) {
        unsigned long long token_id = 0;
        size_t copy_size = token_size < sizeof token_id ? token_size : sizeof token_id;
        memcpy(&token_id, (const char *)tokens + (size_t)index * token_size, copy_size);
        fprintf(parity_state_.trace_file, "%s%llu", index ? "," : "", token_id);
    }
    fputc(']', parity_state_.trace_file);
    parity_finish_line_();
}

/* Returns this thread's call if `prefer_thread_call` is set and that call has tokens, and otherwise latest_call.
 * Returns NULL if the resulting call is not recorded. */
static inline const struct parity_forward_call *parity_get_current_call_(int prefer_thread_call) {
    const struct parity_forward_call *call = &parity_state_.latest_call;
    if (prefer_thread_call && parity_thread_state_.call.token_count > 0) call = &parity_thread_state_.call;
    if (!call->is_valid) parity_report_error_("no forward call has begun");
    return call->is_recorded ? call : NULL;
}

/* Returns the 1-based index of `seq` in sequence_calls, appending an entry if needed. Returns 0 on error. */
static inline long parity_find_or_add_sequence_(long seq) {
    struct parity_state *state = &parity_state_;
    for (long slot = state->sequence_call_count; slot > 0; slot--)
        if (state->sequence_calls[slot - 1].seq == seq) return slot;
    size_t new_size = (size_t)(state->sequence_call_count + 1) * sizeof *state->sequence_calls;
    void *resized_calls = realloc(state->sequence_calls, new_size);
    if (!resized_calls) return parity_report_error_("out of memory");
    struct parity_forward_call empty_call = {seq, 0, 0, 0, 0, 0};
    state->sequence_calls = (struct parity_forward_call *)resized_calls;
    state->sequence_calls[state->sequence_call_count] = empty_call;
    return ++state->sequence_call_count;
}

static inline void parity_select_sequence_(long seq) {
    if (!parity_acquire_lock_()) return;
    long slot = parity_find_or_add_sequence_(seq);
    if (slot) {
        parity_thread_state_.sequence_slot = slot;
        parity_thread_state_.call = parity_state_.sequence_calls[slot - 1];
    }
    parity_release_lock_();
}

static inline void parity_record_prompt_(const char *text, const void *tokens, size_t token_size, long token_count) {
    if (!parity_acquire_lock_()) return;
    parity_set_thread_call_(-1, 0, 0);
    parity_write_tokens_(text, tokens, token_size, token_count);
    parity_release_lock_();
}

/* Returns the sequence that a call at `pos` continues, or -1 if it begins a new one. A call that ends exactly at `pos`
 * takes precedence, and this thread's call takes precedence over latest_call. */
static inline long parity_find_continued_sequence_(long pos) {
    const struct parity_forward_call *thread_call = &parity_thread_state_.call;
    const struct parity_forward_call *latest_call = &parity_state_.latest_call;
    if (thread_call->is_valid && thread_call->pos + thread_call->token_count == pos) return thread_call->seq;
    if (latest_call->is_valid && latest_call->pos + latest_call->token_count == pos) return latest_call->seq;
    if (pos > 0 && thread_call->is_valid) return thread_call->seq;
    if (pos > 0 && latest_call->is_valid) return latest_call->seq;
    return -1;
}

static inline void parity_begin_call_(long pos, const void *tokens, size_t token_size, long token_count) {
    if (!parity_acquire_lock_()) return;
    parity_set_thread_call_(parity_find_continued_sequence_(pos), pos, token_count);
    parity_state_.latest_call = parity_thread_state_.call;
    if (parity_state_.remaining_call_count > 0) parity_state_.remaining_call_count--;
    parity_write_tokens_(NULL, tokens, token_size, token_count);
    parity_release_lock_();
}

static inline void parity_write_end_mark_(long seq, long pos) {
    if (!parity_acquire_lock_()) return;
    parity_start_line_(seq, pos);
    fputs(",\"end\":true", parity_state_.trace_file);
    parity_finish_line_();
    parity_release_lock_();
}

/* The parameter exists because PARITY_MARK_USED_ requires at least one argument in C99. */
static inline void parity_end_call_(int unused) {
    (void)unused;
    if (!parity_acquire_lock_()) return;
    const struct parity_forward_call *call = parity_get_current_call_(parity_thread_state_.call.is_active);
    long seq = call ? call->seq : 0;
    long end_pos = call ? call->pos + call->token_count : 0;
    void (*emit_end_mark)(long, long) = parity_state_.enqueue_end_mark;
    if (!emit_end_mark) emit_end_mark = parity_write_end_mark_;
    parity_thread_state_.call.is_active = 0;
    parity_release_lock_();
    if (call) emit_end_mark(seq, end_pos);
}

static inline void parity_record_sampled_token_(long token, const char *text) {
    if (!parity_acquire_lock_()) return;
    const struct parity_forward_call *call = parity_get_current_call_(1);
    if (call) {
        parity_start_line_(call->seq, call->pos + call->token_count - 1);
        fprintf(parity_state_.trace_file, ",\"sampled\":%ld", token);
        parity_write_string_field_("text", text);
        parity_finish_line_();
    }
    parity_release_lock_();
}

/* Returns whether PARITY_DETAIL and PARITY_LAYERS select the checkpoint `name`. They filter only blk.N.* names. */
static inline int parity_is_checkpoint_selected_(const char *name) {
    if (strncmp(name, "blk.", 4)) return 1;
    char *suffix;
    long layer = strtol(name + 4, &suffix, 10);
    if (suffix == name + 4) return 1;
    if (parity_state_.is_layer_outputs_only && strcmp(suffix, ".out")) return 0;
    return !parity_state_.layer_list || parity_match_layer_list_(parity_state_.layer_list, layer);
}

/* Returns whether the checkpoint is to be recorded, and if so fills in `*info`. If `row_count` is less than the call's
 * token count, the rows belong to the last `row_count` tokens. */
__attribute__((format(printf, 7, 0))) static inline int parity_prepare_record_(
    struct parity_record_info *info, const char *dtype, long row_count, long width, const char *source_file,
    int source_line, const char *name_format, va_list name_arguments) {
    if (!parity_acquire_lock_()) return 0;
    const struct parity_forward_call *call = parity_get_current_call_(parity_thread_state_.call.is_active);
    vsnprintf(info->name, sizeof info->name, name_format, name_arguments);
    int should_record = call && parity_is_checkpoint_selected_(info->name);
    if (should_record && (row_count < 1 || row_count > call->token_count || width < 1))
        should_record = parity_report_error_("%s:%d: %s has shape [%ld, %ld], expected 1 to %ld non-empty rows",
                                             source_file, source_line, info->name, row_count, width, call->token_count);
    if (should_record) {
        info->dtype = dtype;
        info->source_file = source_file;
        info->seq = call->seq;
        info->pos = call->pos + call->token_count - row_count;
        info->row_count = row_count;
        info->width = width;
        info->stored_width = width < parity_state_.max_stored_width ? width : parity_state_.max_stored_width;
        info->element_size = strcmp(dtype, "f32") ? 2 : 4;
        info->source_line = source_line;
    }
    parity_release_lock_();
    return should_record;
}

/* Writes one record. `row_stride` is the number of elements between the starts of consecutive rows of `values`. The
 * side file is flushed first, so that a trace line never refers to unwritten values. */
static inline void parity_write_record_(const struct parity_record_info *info, const void *values, long row_stride) {
    if (!parity_acquire_lock_()) return;
    struct parity_state *state = &parity_state_;
    size_t row_bytes = (size_t)info->stored_width * info->element_size;
    size_t row_count = (size_t)info->row_count;
    if (row_stride == info->stored_width) {
        fwrite(values, row_bytes, row_count, state->side_file);
    } else {
        size_t stride_bytes = (size_t)row_stride * info->element_size;
        for (size_t row = 0; row < row_count; row++)
            fwrite((const char *)values + row * stride_bytes, row_bytes, 1, state->side_file);
    }
    if (parity_flush_file_(state->side_file)) {
        parity_start_line_(info->seq, info->pos);
        parity_write_string_field_("checkpoint", info->name);
        fprintf(state->trace_file, ",\"shape\":[%ld,%ld]", info->row_count, info->width);
        if (info->stored_width < info->width) fprintf(state->trace_file, ",\"first\":%ld", info->stored_width);
        parity_write_string_field_("dtype", info->dtype);
        parity_write_string_field_("file", info->source_file);
        fprintf(state->trace_file, ",\"line\":%d,\"offset\":%llu", info->source_line, state->side_file_offset);
        state->side_file_offset += row_bytes * row_count;
        parity_finish_line_();
    }
    parity_release_lock_();
}

__attribute__((format(printf, 7, 8))) static inline void parity_record_checkpoint_(
    const void *values, const char *dtype, long row_count, long width, const char *source_file, int source_line,
    const char *name_format, ...) {
    struct parity_record_info info;
    va_list name_arguments;
    va_start(name_arguments, name_format);
    if (parity_prepare_record_(&info, dtype, row_count, width, source_file, source_line, name_format, name_arguments))
        parity_write_record_(&info, values, width);
    va_end(name_arguments);
}

#ifdef __cplusplus
}
#endif

#endif /* PARITY_DISABLE */
#endif /* PARITY_H */
