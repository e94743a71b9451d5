// Prints the mean time of one C recorder call, in nanoseconds. Usage: record ROWS WIDTH CALLS [RAW_OUTPUT].
// With RAW_OUTPUT, and PARITY_TRACE unset, it times writing only the tensor bytes to that file: a lower bound for a recorder.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "parity.h"

static double get_time_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(int argc, char **argv) {
    if (argc < 4) return 2;
    const int row_count = atoi(argv[1]);
    const int column_count = atoi(argv[2]);
    const int call_count = atoi(argv[3]);
    float *values = malloc(sizeof(float) * row_count * column_count);
    int *token_ids = calloc(row_count, sizeof(int));
    for (int i = 0; i < row_count * column_count; i++) values[i] = 0.5f;
    FILE *raw_output = argc > 4 ? fopen(argv[4], "w") : NULL;
    const double start_ns = get_time_ns();
    for (int call = 0; raw_output && call < call_count; call++) {
        fwrite(values, sizeof(float) * column_count, row_count, raw_output);
        fflush(raw_output);
    }
    PARITY_BEGIN(0, token_ids, row_count);
    for (int layer = 0; layer < call_count; layer++) PARITY_F32(values, row_count, column_count, "blk.%d.out", layer);
    PARITY_END();
    printf("%f\n", (get_time_ns() - start_ns) / call_count);
}
