"""The Python conformance program of tests/integration/recorders.rs.

Usage: conformance.py MODE [DEVICE]. It records torch tensors on DEVICE if that is given, and numpy arrays otherwise.
"""

import os
import signal
import sys
from threading import Thread

import numpy as np

import llama_parity as parity

WIDTH = 5
mode = sys.argv[1]
device = sys.argv[2] if len(sys.argv) > 2 else None


def make_rows(base_value, pos, row_count, dtype):
    """Returns consecutive integers from `base_value + pos * WIDTH`, in a layout that the recorder must convert."""
    values = (base_value + np.arange(pos * WIDTH, (pos + row_count) * WIDTH)).reshape(row_count, WIDTH)
    if device is not None:
        import torch

        return torch.tensor(values, dtype=getattr(torch, dtype), device=device, requires_grad=True)[None]
    import ml_dtypes

    return np.asfortranarray(values, ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def record_forward_call(pos, tokens):
    base_value = tokens[0]
    row_count = len(tokens)
    parity.begin(pos, tokens)
    parity.record("embedding", make_rows(base_value, pos, row_count, "float16"))
    for layer in range(3):
        parity.record(f"blk.{layer}.attn_q", make_rows(base_value + layer, pos, row_count, "bfloat16"))
        parity.record(f"blk.{layer}.out", make_rows(base_value + layer, pos, row_count, "float64"))
    parity.record("logits", [np.nan, np.inf, -np.inf, -0.0, 0.1])
    parity.end()


def run_decode_loop(token):
    for pos in range(20):
        record_forward_call(pos, [token])


def run_in_threads(target, thread_count):
    """Calls `target(thread_index)` on each of `thread_count` threads, and joins them."""
    threads = [Thread(target=target, args=[thread_index]) for thread_index in range(thread_count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


if mode == "plain":
    parity.prompt('a "b"\n\\ é', np.array([[7, 8, 9]]))
    record_forward_call(0, [7, 8, 9])
    parity.sampled(10, '\t"c')
    record_forward_call(3, [10])
    parity.sampled(np.int64(11))
    record_forward_call(0, [20, 21])
elif mode == "threads":
    # Runs the lazy imports before the threads start.
    make_rows(0, 0, 1, "float32")
    sys.setswitchinterval(1e-6)
    run_in_threads(run_decode_loop, 4)
elif mode == "worker-thread":
    parity.begin(0, [7, 8])
    run_in_threads(lambda _: parity.record("blk.0.out", make_rows(7, 0, 2, "float32")), 1)
    parity.end()
elif mode == "interleaved":
    for pos, seq in [(0, 5), (0, 2), (1, 5), (1, 2)]:
        parity.sequence(seq)
        record_forward_call(pos, [seq])
elif mode == "batched":
    for seq in [5, 2]:
        parity.sequence(seq)
        parity.begin(0, [seq] * seq)
    for seq in [5, 2]:
        parity.sequence(seq)
        parity.record("blk.0.out", make_rows(seq, seq - 2, 2, "float32"))
    for seq in [5, 2]:
        parity.sequence(seq)
        parity.end()
elif mode == "killed":
    record_forward_call(0, [7, 8, 9])
    parity.begin(3, [10])
    parity.record("embedding", make_rows(10, 3, 1, "float32"))
    os.kill(os.getpid(), signal.SIGKILL)
else:
    # The mode "too-many-rows": 3 rows in a forward call of 2 tokens.
    parity.begin(0, [7, 8])
    parity.record("embedding", make_rows(7, 0, 3, "float32"))
    parity.end()
print("done")
