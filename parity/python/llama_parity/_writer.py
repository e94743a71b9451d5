"""Writes a trace and its side file, and reads the environment variables that filter what is recorded."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def _read_env(name: str, pattern: str, expected: str) -> str | None:
    """Returns the environment variable `name`, or None if it is unset or empty.

    Raises ValueError, with the description `expected`, if the value does not match `pattern`.
    """
    value = os.environ.get(name)
    if value and not re.fullmatch(pattern, value):
        raise ValueError(f"{name} must be {expected}")
    return value or None


def _read_env_count(name: str) -> int | None:
    value = _read_env(name, r"0*[1-9][0-9]*", "a positive integer")
    return int(value) if value else None


def _can_overwrite_trace(path: Path) -> bool:
    """Returns whether `path` does not exist, or is a regular file that is empty or starts with a trace header."""
    if not path.is_file():
        return not path.exists() and str(path) != "-"
    expected_prefix = b'{"parity"'
    with path.open("rb") as file:
        return expected_prefix.startswith(file.read(len(expected_prefix)))


def convert_to_storage(values: Any) -> tuple[NDArray[Any], str]:
    """Converts an array or tensor to a host array and its trace dtype. Any dtype other than f16 and bf16 becomes f32."""
    if hasattr(values, "detach"):
        import torch

        values = values.detach().cpu()
        if values.dtype == torch.bfloat16:
            return values.view(torch.int16).numpy(), "bf16"
    array = np.asarray(values)
    dtype = {"float16": "f16", "bfloat16": "bf16"}.get(array.dtype.name)
    return (array, dtype) if dtype else (array.astype("<f4", copy=False), "f32")


class TraceWriter:
    """Flushes every write before returning. A record's values are flushed before the line that refers to them."""

    def __init__(self, path: Path, header: dict[str, object]) -> None:
        if not _can_overwrite_trace(path):
            raise ValueError(f"cannot overwrite {path} (PARITY_TRACE): not a trace written by a recorder")
        side_path = Path(f"{path}.bin")
        # A .bin file without a trace may hold model weights, unless its name ends in .jsonl.bin.
        if not path.exists() and path.suffix != ".jsonl" and side_path.exists():
            raise ValueError(
                f"{side_path} belongs to no trace and would be overwritten; remove it or change PARITY_TRACE"
            )
        # Truncate before validating the options, so that an invalid option cannot leave a stale trace to be compared.
        self._trace_file = path.open("wb")
        layer_list = _read_env(
            "PARITY_LAYERS", r" *[0-9]+ *(, *[0-9]+ *)*", "a comma-separated list of layer indices, such as 0,5,10"
        )
        self._selected_layers = {int(layer) for layer in layer_list.split(",")} if layer_list else None
        self._is_layer_outputs_only = _read_env("PARITY_DETAIL", "ops|layers", "ops or layers") == "layers"
        self._max_stored_width = _read_env_count("PARITY_FIRST")
        self.max_call_count = _read_env_count("PARITY_CALLS")
        self._side_file = side_path.open("wb")
        self._side_file_offset = 0
        engine_name = os.environ.get("PARITY_ENGINE") or header.get("engine")
        self.write_line(**{"parity": 1, **header, "engine": engine_name, "end_marks": True})

    def is_checkpoint_selected(self, checkpoint: str) -> bool:
        """Returns whether PARITY_DETAIL and PARITY_LAYERS select `checkpoint`. They filter only blk.N.* names."""
        match = re.fullmatch(r"blk\.([0-9]+)\.(.*)", checkpoint)
        if not match:
            return True
        layer, kind = match.groups()
        if self._is_layer_outputs_only and kind != "out":
            return False
        return self._selected_layers is None or int(layer) in self._selected_layers

    def write_line(self, **fields: object) -> None:
        """Writes `fields` as one JSON line, omitting those that are None."""
        present_fields = {key: value for key, value in fields.items() if value is not None}
        self._trace_file.write(json.dumps(present_fields, separators=(",", ":")).encode() + b"\n")
        self._trace_file.flush()

    def write_record(self, rows: NDArray[Any], **fields: object) -> None:
        """Appends `rows` to the side file, then writes a line with `fields` and the layout of `rows`."""
        stored_rows = np.ascontiguousarray(rows[:, : self._max_stored_width])
        self._side_file.write(stored_rows.view(np.uint8).data)
        self._side_file.flush()
        truncated_width = self._max_stored_width if stored_rows.size < rows.size else None
        self.write_line(**fields, shape=rows.shape, first=truncated_width, offset=self._side_file_offset)
        self._side_file_offset += stored_rows.nbytes
