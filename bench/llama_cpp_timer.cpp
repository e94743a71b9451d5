// Times llama.cpp through its public API, without recording or with a blocking checkpoint dump from cb_eval.
// The arguments and output are those of timer.rs, except that the engine is a ggml backend: cpu or cuda.
//
// Environment: RAYON_NUM_THREADS (required) is the thread count, and LLAMA_BACKEND_DIRECTORY is the directory of
// dynamically loaded backends.
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <llama.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>
#include <string>
#include <vector>

// `call_count` forward calls of `token_count` tokens each. On the command line, 1x128 is 128 calls of one token.
struct Phase {
    int token_count = 0;
    int call_count = 0;
};

struct CheckpointDump {
    // Whether to record only the checkpoints of the "seven" mode, instead of every op.
    bool is_subset = false;
    bool has_qkv_bias = false;
    FILE *index_file = nullptr;
    FILE *data_file = nullptr;
    std::vector<char> host_buffer;
    size_t data_offset = 0;

    bool should_record(const ggml_tensor *node) const {
        // The seventh checkpoint is the logits, which main() writes.
        static const std::set<std::string> subset = {"embd", "l_out-0", "l_out-5", "l_out-10", "l_out-23", "result_norm"};
        if (is_subset || node->op == GGML_OP_GET_ROWS) return subset.count(node->name);
        if (node->op == GGML_OP_MUL_MAT) {
            const char *weight_name = node->src[0]->name;
            // A projection with a bias is recorded at its GGML_OP_ADD node.
            const bool has_bias =
                has_qkv_bias && std::strstr(weight_name, "attn_") && !std::strstr(weight_name, "attn_output");
            return std::strstr(weight_name, "blk.") && !has_bias;
        }
        const ggml_op recorded_ops[] = {GGML_OP_MUL, GGML_OP_ADD, GGML_OP_ROPE, GGML_OP_GLU, GGML_OP_FLASH_ATTN_EXT};
        return std::count(std::begin(recorded_ops), std::end(recorded_ops), node->op);
    }

    void write_checkpoint(const char *name, const void *data, size_t byte_count) {
        std::fwrite(data, 1, byte_count, data_file);
        std::fprintf(index_file, "{\"checkpoint\":\"%s\",\"offset\":%zu}\n", name, data_offset);
        data_offset += byte_count;
    }
};

// The cb_eval callback. If `is_query` is true, ggml is asking whether to call it again once `node` is computed.
static bool dump_node(ggml_tensor *node, bool is_query, void *user_data) {
    auto *dump = static_cast<CheckpointDump *>(user_data);
    if (is_query) return dump->should_record(node);
    if (dump->host_buffer.size() < ggml_nbytes(node)) dump->host_buffer.resize(ggml_nbytes(node));
    ggml_backend_tensor_get(node, dump->host_buffer.data(), 0, ggml_nbytes(node));
    dump->write_checkpoint(node->name, dump->host_buffer.data(), ggml_nbytes(node));
    return true;
}

static void log_errors(ggml_log_level level, const char *message, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) std::fputs(message, stderr);
}

// Attaches a persistent CPU thread pool, as llama-bench does.
static void attach_thread_pool(llama_context *context, int thread_count) {
    ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
    ggml_threadpool_params pool_params = ggml_threadpool_params_default(thread_count);
    auto create_pool = (decltype(&ggml_threadpool_new))ggml_backend_reg_get_proc_address(registry, "ggml_threadpool_new");
    llama_attach_threadpool(context, create_pool(&pool_params), nullptr);
}

int main(int argc, char **argv) {
    if (argc < 8) {
        std::fputs("usage: llama_cpp_timer MODEL BACKEND RECORD TRACE LOGITS ROUNDS PHASE...\n", stderr);
        return 2;
    }
    const char *model_path = argv[1];
    const std::string backend = argv[2];
    const std::string record_mode = argv[3];
    const std::string trace_path = argv[4];
    const std::string logits_mode = argv[5];
    const int round_count = std::atoi(argv[6]);
    std::vector<Phase> phases(argc - 7);
    int context_size = 0;
    int max_batch_size = 0;
    for (size_t i = 0; i < phases.size(); i++) {
        std::sscanf(argv[7 + i], "%dx%d", &phases[i].token_count, &phases[i].call_count);
        context_size += phases[i].token_count * phases[i].call_count;
        max_batch_size = std::max(max_batch_size, phases[i].token_count);
    }

    llama_log_set(log_errors, nullptr);
    if (const char *directory = std::getenv("LLAMA_BACKEND_DIRECTORY")) ggml_backend_load_all_from_path(directory);
    if (backend == "cuda" && !ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU)) {
        std::fputs("BACKEND is cuda, but ggml found no GPU device\n", stderr);
        return 2;
    }
    llama_model_params model_params = llama_model_default_params();
    model_params.n_gpu_layers = backend == "cuda" ? 999 : 0;
    llama_model *model = llama_model_load_from_file(model_path, model_params);
    if (!model) return 2;
    const int vocabulary_size = llama_vocab_n_tokens(llama_model_get_vocab(model));
    const int thread_count = std::atoi(std::getenv("RAYON_NUM_THREADS"));

    CheckpointDump dump;
    llama_context_params context_params = llama_context_default_params();
    context_params.n_ctx = context_size;
    context_params.n_batch = max_batch_size;
    context_params.n_ubatch = max_batch_size;
    context_params.n_threads = thread_count;
    context_params.n_threads_batch = thread_count;
    context_params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    if (record_mode != "nothing") {
        char architecture[32];
        llama_model_meta_val_str(model, "general.architecture", architecture, sizeof architecture);
        dump.is_subset = record_mode == "seven";
        dump.has_qkv_bias = !std::strcmp(architecture, "qwen2");
        dump.index_file = std::fopen(trace_path.c_str(), "w");
        dump.data_file = std::fopen((trace_path + ".bin").c_str(), "w");
        context_params.cb_eval = dump_node;
        context_params.cb_eval_user_data = &dump;
    }
    llama_context *context = llama_init_from_model(model, context_params);
    if (!context) return 2;
    if (backend == "cpu" && !dump.index_file) attach_thread_pool(context, thread_count);

    llama_batch batch = llama_batch_init(max_batch_size, 0, 1);
    for (int round = 0; round < round_count; round++) {
        llama_memory_clear(llama_get_memory(context), false);
        int position = 0;
        for (auto [token_count, call_count] : phases) {
            const auto start_time = std::chrono::steady_clock::now();
            for (int call = 0; call < call_count; call++) {
                batch.n_tokens = token_count;
                for (int i = 0; i < token_count; i++, position++) {
                    batch.token[i] = position * 7919LL % vocabulary_size;
                    batch.pos[i] = position;
                    batch.n_seq_id[i] = 1;
                    batch.seq_id[i][0] = 0;
                    batch.logits[i] = logits_mode == "every" || i == token_count - 1;
                }
                if (llama_decode(context, batch) != 0) return 2;
                const float *logits = llama_get_logits(context);
                if (dump.index_file) {
                    const int row_count = logits_mode == "every" ? token_count : 1;
                    dump.write_checkpoint("logits", logits, sizeof(float) * vocabulary_size * row_count);
                }
            }
            if (dump.index_file) {
                std::fflush(dump.index_file);
                std::fflush(dump.data_file);
            }
            const std::chrono::duration<double, std::milli> elapsed = std::chrono::steady_clock::now() - start_time;
            std::printf("%f ", elapsed.count() / call_count);
        }
        std::puts("");
    }
}
