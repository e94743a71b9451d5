"""Loads a trace in format 1 as numpy arrays."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Unquoted spellings of NaN and infinity, most of which `json` rejects. Group 1 matches NaN, and group 2 is the sign of
# an infinity.
_NON_FINITE_PATTERN = re.compile(
    r"(?<=[\[,:\s])(?:[+-]?(nan)(?:\(\w*\))?|\+?(-?)inf(?:inity)?)(?=[\],}\s])", re.IGNORECASE
)
# Trace dtype to the numpy dtype that reads it from the side file. numpy has no bf16, so those are read as raw bits.
_STORAGE_DTYPES = {"f32": "<f4", "f16": "<f2", "bf16": "<u2"}

_RowsByPosition = dict[int, NDArray[np.float32]]


class Trace(Mapping[str, NDArray[np.float32]]):
    """One sequence of a trace: maps each checkpoint name to its rows, sorted by position and decoded on access."""

    def __init__(self, path: Path, seq: int) -> None:
        self.header: dict[str, Any] = {}
        """The fields of the header line."""
        self.tokens: dict[int, int] = {}
        """Token ids by position."""
        self._path = path
        self._records: dict[str, list[dict[str, Any]]] = {}
        for fields in _read_json_objects(path):
            if "parity" in fields:
                self.header = fields
            if fields.get("seq", 0) != seq:
                continue
            if isinstance(fields.get("tokens"), list):
                self.tokens.update(enumerate(fields["tokens"], fields.get("pos", 0)))
            if "checkpoint" in fields and "shape" in fields:
                self._records.setdefault(fields["checkpoint"], []).append(fields)
        if self.header.get("parity") != 1:
            raise ValueError(f'{path} is not a trace in format 1: expected a header with "parity":1')

    def positions(self, checkpoint: str) -> list[int]:
        """Returns the position of each row of `checkpoint`, in ascending order."""
        return sorted(self._read_rows(checkpoint))

    def __getitem__(self, checkpoint: str) -> NDArray[np.float32]:
        rows = self._read_rows(checkpoint)
        if checkpoint.endswith(".attn_probs") and "first" not in self._records[checkpoint][0]:
            rows = self._pad_attention_probs(checkpoint, rows)
        return np.stack([rows[pos] for pos in sorted(rows)])

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def _read_rows(self, checkpoint: str) -> _RowsByPosition:
        rows: _RowsByPosition = {}
        for record in self._records[checkpoint]:
            rows.update(enumerate(self._read_values(record), record.get("pos", 0)))
        return rows

    def _pad_attention_probs(self, checkpoint: str, rows: _RowsByPosition) -> _RowsByPosition:
        """Reshapes each row to [head_count, key_count], padding with zeros up to the last recorded position."""
        key_count = max(rows) + 1
        first_record = self._records[checkpoint][0]
        head_count = first_record["shape"][1] // (first_record.get("pos", 0) + first_record["shape"][0])
        return {
            pos: np.pad(row.reshape(head_count, -1), [(0, 0), (0, key_count - row.size // head_count)])
            for pos, row in rows.items()
        }

    def _read_values(self, record: dict[str, Any]) -> NDArray[np.float32]:
        """Decodes the inline or side-file values of `record` to f32, with shape [row_count, stored_width]."""
        shape = [int(size) for size in re.findall(r"\d+", str(record["shape"]))]
        if len(shape) == 1:
            shape = [1, *shape]
        row_count = shape[0]
        width = int(np.prod(shape[1:]))
        stored_width = min(record.get("first") or width, width)
        expected_count = row_count * stored_width
        if "values" in record:
            values = np.array(record["values"], dtype=np.float32)
        else:
            storage_dtype = _STORAGE_DTYPES[record["dtype"]]
            stored = np.fromfile(f"{self._path}.bin", storage_dtype, expected_count, offset=record["offset"])
            is_bf16 = record["dtype"] == "bf16"
            values = (stored.astype(np.uint32) << 16).view(np.float32) if is_bf16 else stored.astype(np.float32)
        if values.size != expected_count:
            raise ValueError(
                f"{self._path}: {record['checkpoint']} has {values.size} values, "
                f"expected {expected_count} ({row_count} rows of {stored_width})"
            )
        return values.reshape(row_count, stored_width)


def _read_json_objects(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the first JSON object of each line. Skips log lines, and raises ValueError for a malformed record."""
    with path.open(encoding="utf-8-sig", errors="replace") as trace_file:
        for line_number, line in enumerate(trace_file, 1):
            json_text = line[max(line.find("{"), 0) :]
            if '"values"' in json_text:
                json_text = _NON_FINITE_PATTERN.sub(
                    lambda match: "NaN" if match[1] else f"{match[2]}Infinity", json_text
                )
            try:
                parsed, _ = json.JSONDecoder().raw_decode(json_text)
            except json.JSONDecodeError as error:
                if re.search(r'"(checkpoint|values|offset|parity|tokens)":', line):
                    raise ValueError(f"{path}:{line_number}: malformed record: {error.msg}") from None
                continue
            if isinstance(parsed, dict):
                yield parsed


def load(path: str | os.PathLike[str], seq: int = 0) -> Trace:
    """Opens sequence `seq` of the trace at `path`."""
    return Trace(Path(path), seq)
