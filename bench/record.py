"""Prints the mean time of one Python recorder call, in nanoseconds. Usage: record.py ROWS WIDTH CALLS."""

import sys
import time

import numpy as np

import llama_parity as parity

row_count, column_count, call_count = map(int, sys.argv[1:])
values = np.full((row_count, column_count), 0.5, np.float32)
start_time = time.perf_counter()
parity.begin(0, [1] * row_count)
for layer in range(call_count):
    parity.record(f"blk.{layer}.out", values)
parity.end()
print((time.perf_counter() - start_time) * 1e9 / call_count)
