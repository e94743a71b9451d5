/* Runs the C example engine on a probe of up to two sequences, with one KV cache per sequence.
 *
 * FAULT_CONDITION is an expression, defined on the compiler's command line, over `seq`, `pos` and `chunk_size`
 * (the token count of the sequence on the current probe line). Where it is true, the token is evaluated with an
 * incorrect RoPE base.
 */
#define main example_main
#include "engine.c"
#undef main

/* Parses token ids at `*cursor` into `tokens` and advances `*cursor` past the last one. Returns the token count. */
static int parse_tokens(char **cursor, int *tokens) {
    for (int token_count = 0;; token_count++) {
        char *end;
        tokens[token_count] = (int)strtol(*cursor, &end, 10);
        if (end == *cursor) return token_count;
        *cursor = end;
    }
}

int main(void) {
    load_model(getenv("PARITY_MODEL"));
    allocate_activations(find_weight(NO_LAYER, "output")->row_count);
    float *key_caches[2] = {allocate_cache(), allocate_cache()};
    float *value_caches[2] = {allocate_cache(), allocate_cache()};
    float correct_rope_base = model.rope_base;
    int next_positions[2] = {0, 0};
    int tokens[CONTEXT_LENGTH];
    static char line[1 << 16];
    FILE *probe_file = open_probe();
    while (fgets(line, sizeof line, probe_file)) {
        char *cursor = line;
        for (int seq = 0; cursor; seq++) {
            int chunk_size = parse_tokens(&cursor, tokens);
            PARITY_SEQUENCE(seq);
            key_cache = key_caches[seq];
            value_cache = value_caches[seq];
            for (int index = 0; index < chunk_size; index++) {
                int pos = next_positions[seq]++;
                model.rope_base = FAULT_CONDITION ? 100 * correct_rope_base : correct_rope_base;
                run_forward(tokens[index], pos);
            }
            /* " |" precedes the token ids of the next sequence. */
            cursor = *cursor == ' ' ? cursor + 2 : NULL;
        }
    }
    return 0;
}
