/* A minimal GGUF loader for small models of the llama architecture with F32 weights. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The context length, in tokens. */
enum { CONTEXT_LENGTH = 4096 };
enum { MAX_TENSOR_COUNT = 1024, MAX_NAME_SIZE = 128 };
enum { GGUF_TYPE_STRING = 8, GGUF_TYPE_COUNT = 13, GGUF_ALIGNMENT = 32, GGML_TYPE_F32 = 0 };
/* The layer index of a tensor that is not part of a layer, such as token_embd. */
enum { NO_LAYER = -1 };

/* The magic bytes "GGUF" and the version 3, read as one little-endian integer. */
#define GGUF_MAGIC_AND_VERSION 0x346554747

struct tensor {
    char name[MAX_NAME_SIZE];
    int row_count;
    int width;
    /* In bytes, from the start of model.data. */
    uint64_t offset;
};

static struct {
    int layer_count;
    int width;
    int ffn_width;
    /* The numbers of query heads and of key/value heads. */
    int head_count;
    int kv_head_count;
    float norm_epsilon;
    float rope_base;
    float *data;
    size_t data_bytes;
    int tensor_count;
    struct tensor tensors[MAX_TENSOR_COUNT];
} model;

static void exit_unless(int condition, const char *message) {
    if (condition) return;
    fprintf(stderr, "engine: %s\n", message);
    exit(1);
}

/* Reads a little-endian unsigned integer of `size` bytes. */
static uint64_t read_uint(FILE *file, size_t size) {
    uint64_t value = 0;
    exit_unless(fread(&value, size, 1, file) == 1, "the model file is truncated");
    return value;
}

static void read_name(FILE *file, char *name) {
    size_t length = read_uint(file, 8);
    exit_unless(length < MAX_NAME_SIZE && fread(name, 1, length, file) == length, "a GGUF name is too long or truncated");
    name[length] = 0;
}

/* Reads a metadata value of GGUF type `type`. Returns the bits of a scalar, and skips a string or an array. */
static uint64_t read_metadata_value(FILE *file, uint64_t type) {
    static const size_t scalar_sizes[GGUF_TYPE_COUNT] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    exit_unless(type < GGUF_TYPE_COUNT, "a GGUF metadata value has an unknown type");
    if (scalar_sizes[type]) return read_uint(file, scalar_sizes[type]);
    if (type == GGUF_TYPE_STRING) return fseek(file, (long)read_uint(file, 8), SEEK_CUR);
    uint64_t element_type = read_uint(file, 4);
    uint64_t element_count = read_uint(file, 8);
    for (uint64_t index = 0; index < element_count; index++) read_metadata_value(file, element_type);
    return 0;
}

static void load_model(const char *path) {
    FILE *file = path ? fopen(path, "rb") : NULL;
    exit_unless(file && read_uint(file, 8) == GGUF_MAGIC_AND_VERSION, "PARITY_MODEL must be the path of a GGUF v3 file");
    model.tensor_count = (int)read_uint(file, 8);
    uint64_t key_count = read_uint(file, 8);
    for (uint64_t index = 0; index < key_count; index++) {
        char key[MAX_NAME_SIZE];
        read_name(file, key);
        uint32_t bits = (uint32_t)read_metadata_value(file, read_uint(file, 4));
        if (!strcmp(key, "llama.block_count")) model.layer_count = (int)bits;
        if (!strcmp(key, "llama.embedding_length")) model.width = (int)bits;
        if (!strcmp(key, "llama.feed_forward_length")) model.ffn_width = (int)bits;
        if (!strcmp(key, "llama.attention.head_count")) model.head_count = (int)bits;
        if (!strcmp(key, "llama.attention.head_count_kv")) model.kv_head_count = (int)bits;
        if (!strcmp(key, "llama.attention.layer_norm_rms_epsilon")) memcpy(&model.norm_epsilon, &bits, 4);
        if (!strcmp(key, "llama.rope.freq_base")) memcpy(&model.rope_base, &bits, 4);
    }
    exit_unless(model.layer_count, "llama.block_count is missing or 0; the model must have the llama architecture");
    exit_unless(model.tensor_count <= MAX_TENSOR_COUNT, "the model's tensor count exceeds MAX_TENSOR_COUNT");
    for (struct tensor *tensor = model.tensors; tensor < model.tensors + model.tensor_count; tensor++) {
        read_name(file, tensor->name);
        uint64_t dimension_count = read_uint(file, 4);
        tensor->width = (int)read_uint(file, 8);
        tensor->row_count = dimension_count > 1 ? (int)read_uint(file, 8) : 1;
        exit_unless(read_uint(file, 4) == GGML_TYPE_F32, "the weights must be F32");
        tensor->offset = read_uint(file, 8);
        model.data_bytes = tensor->offset + sizeof(float) * tensor->row_count * tensor->width;
    }
    model.data = (float *)malloc(model.data_bytes);
    fseek(file, (ftell(file) + GGUF_ALIGNMENT - 1) / GGUF_ALIGNMENT * GGUF_ALIGNMENT, SEEK_SET);
    exit_unless(model.data && fread(model.data, model.data_bytes, 1, file) == 1, "cannot read the weights");
    fclose(file);
}

/* Returns blk.LAYER.BASE_NAME.weight, or BASE_NAME.weight if `layer` is NO_LAYER. A model with tied embeddings has no
 * output.weight, so token_embd.weight is returned for it. */
static const struct tensor *find_weight(int layer, const char *base_name) {
    char name[MAX_NAME_SIZE];
    if (layer < 0) snprintf(name, sizeof name, "%s.weight", base_name);
    else snprintf(name, sizeof name, "blk.%d.%s.weight", layer, base_name);
    for (int index = 0; index < model.tensor_count; index++)
        if (!strcmp(model.tensors[index].name, name)) return &model.tensors[index];
    exit_unless(!strcmp(base_name, "output"), "a required weight tensor is missing from the model");
    return find_weight(NO_LAYER, "token_embd");
}

static const float *get_data(const struct tensor *tensor) { return model.data + tensor->offset / sizeof(float); }

static FILE *open_probe(void) {
    const char *path = getenv("PARITY_PROBE");
    FILE *probe_file = path ? fopen(path, "r") : NULL;
    exit_unless(probe_file != NULL, "PARITY_PROBE must be the path of a file of token ids");
    return probe_file;
}
