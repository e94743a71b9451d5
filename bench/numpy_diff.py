"""NumPy baseline for trace comparison. Usage: numpy_diff.py CANDIDATE REFERENCE.

Prints the maximum absolute error, relative L2 error per row and cosine distance per row. Both traces must contain the
same forward calls.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def read_checkpoints(trace_path: str) -> Iterator[tuple[tuple[str, int], NDArray[np.float32]]]:
    """Yields ((checkpoint name, position), rows) for each checkpoint record in the trace."""
    side_file = np.memmap(f"{trace_path}.bin", np.uint8, "r") if Path(f"{trace_path}.bin").exists() else b""
    with Path(trace_path).open() as lines:
        for record in map(json.loads, lines):
            if "checkpoint" in record:
                row_count, column_count = record["shape"]
                if "values" in record:
                    values = np.array(record["values"], np.float32)
                else:
                    values = np.frombuffer(side_file, np.float32, row_count * column_count, record["offset"])
                yield (record["checkpoint"], record["pos"]), values.reshape(row_count, column_count)


def compute_row_norms(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    norms: NDArray[np.float32] = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return norms


reference_checkpoints = dict(read_checkpoints(sys.argv[2]))
max_errors = np.zeros(3)
for key, candidate in read_checkpoints(sys.argv[1]):
    reference = reference_checkpoints[key]
    difference = candidate - reference
    difference_norms = compute_row_norms(difference)
    candidate_norms = compute_row_norms(candidate)
    reference_norms = compute_row_norms(reference)
    cosine_similarities = np.einsum("ij,ij->i", candidate, reference) / (candidate_norms * reference_norms)
    max_errors = np.maximum(
        max_errors,
        [np.abs(difference).max(), (difference_norms / reference_norms).max(), 1 - cosine_similarities.min()],
    )
print(max_errors)
