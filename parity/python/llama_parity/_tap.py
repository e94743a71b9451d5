"""The recording API, and the tracking of each thread's forward call."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsInt

import numpy as np
from numpy.typing import NDArray

from ._writer import TraceWriter, convert_to_storage


@dataclass
class _ForwardCall:
    """A forward call. A prompt is represented as a call whose `token_count` is 0."""

    seq: int
    pos: int
    token_count: int
    is_recorded: bool
    """False for a call beyond the PARITY_CALLS limit."""
    is_active: bool = True
    """True from `begin` until `end`."""

    @property
    def end_pos(self) -> int:
        return self.pos + self.token_count


class _ThreadState(threading.local):
    call: _ForwardCall | None = None
    selected_seq: int | None = None


class Recorder:
    """Records one trace. Its files are created on first use, so a process that records nothing does not modify them."""

    def __init__(self, path: Path) -> None:
        self.header: dict[str, object] = {}
        self.thread_state = _ThreadState()
        self.call_count = 0
        # The most recent forward call of any thread. A thread without its own call records into this one.
        self.latest_call: _ForwardCall | None = None
        # The most recent call of each sequence selected with `sequence`.
        self.sequence_calls: dict[int, _ForwardCall] = {}
        self._path = path
        self._next_seq = 0
        self._lock = threading.RLock()
        self._has_failed = False

    @cached_property
    def writer(self) -> TraceWriter:
        return TraceWriter(self._path, self.header)

    @contextmanager
    def lock_and_catch_errors(self) -> Iterator[None]:
        """Runs the block under the lock. An exception disables this recorder, and the first one is printed."""
        global active_recorder
        with self._lock:
            try:
                yield
            except Exception as error:  # noqa: BLE001
                if not self._has_failed:
                    with suppress(OSError):
                        print(f"parity: {_find_caller_location()}: {error}; recording has stopped", file=sys.stderr)
                self._has_failed = True
                if active_recorder is self:
                    active_recorder = None

    def write_line(self, call: _ForwardCall, pos: int, **fields: object) -> None:
        """Writes `fields` at position `pos` of the sequence of `call`, if `call` is recorded."""
        if call.is_recorded and not self._has_failed:
            self.writer.write_line(pos=pos, seq=call.seq or None, **fields)

    def find_continued_call(self, pos: int) -> _ForwardCall | None:
        """Returns the call that a call at `pos` continues, or None if it begins a new sequence.

        A call that ends exactly at `pos` takes precedence, and this thread's call takes precedence over `latest_call`.
        """
        previous_calls = [call for call in (self.thread_state.call, self.latest_call) if call]
        for call in previous_calls:
            if call.end_pos == pos:
                return call
        return previous_calls[0] if previous_calls and pos != 0 else None

    def start_call(self, continued_call: _ForwardCall | None, pos: int, token_count: int) -> _ForwardCall:
        """Sets this thread's call. Its sequence is the selected one, else that of `continued_call`, else a new one."""
        seq = self.thread_state.selected_seq
        if seq is None:
            seq = continued_call.seq if continued_call else self._next_seq
        self._next_seq = max(self._next_seq, seq + 1)
        max_call_count = self.writer.max_call_count
        is_recorded = max_call_count is None or self.call_count < max_call_count
        call = _ForwardCall(seq, pos, token_count, is_recorded)
        self.thread_state.call = call
        if self.thread_state.selected_seq is not None:
            self.sequence_calls[seq] = call
        return call

    def get_current_call(self, *, require_active: bool) -> _ForwardCall:
        """Returns this thread's call if it has tokens and satisfies `require_active`, and otherwise `latest_call`."""
        thread_call = self.thread_state.call
        if thread_call and thread_call.token_count and (thread_call.is_active or not require_active):
            return thread_call
        if not self.latest_call:
            raise ValueError("no forward call has begun")
        return self.latest_call

    def record_checkpoint(
        self, checkpoint: str, values: Any, source_file: str | None = None, source_line: int | None = None
    ) -> None:
        with self.lock_and_catch_errors():
            call = self.get_current_call(require_active=True)
            if not call.is_recorded or self._has_failed or not self.writer.is_checkpoint_selected(checkpoint):
                return
            array, dtype = convert_to_storage(values)
            rows = _reshape_to_rows(array, call.token_count)
            if not 1 <= len(rows) <= call.token_count or not rows.size:
                raise ValueError(
                    f"{checkpoint} has shape {array.shape}, expected 1 to {call.token_count} non-empty rows"
                )
            self.writer.write_record(
                rows,
                checkpoint=checkpoint,
                pos=call.end_pos - len(rows),
                seq=call.seq or None,
                dtype=dtype,
                file=source_file,
                line=source_line,
            )


def _find_caller_location() -> str:
    """Returns FILE:LINE of the innermost stack frame outside this package and contextlib."""
    package_directory = Path(__file__).parent
    for frame in reversed(traceback.extract_stack()):
        if Path(frame.filename).parent != package_directory and "contextlib" not in frame.filename:
            return f"{frame.filename}:{frame.lineno}"
    return "?"


def _reshape_to_rows(array: NDArray[Any], token_count: int) -> NDArray[Any]:
    """Reshapes `array` to [row_count, width]: drops a batch dimension of size 1 and flattens the head dimensions."""
    if array.ndim <= 1 or token_count == 1:
        return array.reshape(1, -1)
    if array.ndim > 2 and len(array) == 1:
        array = array[0]
    return array.reshape(len(array), -1)


def _flatten_token_ids(tokens: Any) -> list[int]:
    return [int(token) for token in np.ravel(tokens.tolist() if hasattr(tokens, "tolist") else tokens)]


# None while recording is disabled.
active_recorder = Recorder(Path(os.environ["PARITY_TRACE"]).absolute()) if os.environ.get("PARITY_TRACE") else None


def start(path: str | os.PathLike[str]) -> None:
    """Starts recording to `path`, as setting PARITY_TRACE does."""
    global active_recorder
    active_recorder = Recorder(Path(path).absolute())


def begin(pos: SupportsInt, tokens: Any) -> None:
    """Begins a forward call that evaluates `tokens`, starting at position `pos`. Position 0 begins a new sequence."""
    if recorder := active_recorder:
        with recorder.lock_and_catch_errors():
            start_pos = int(pos)
            token_ids = _flatten_token_ids(tokens)
            call = recorder.start_call(recorder.find_continued_call(start_pos), start_pos, len(token_ids))
            recorder.latest_call = call
            recorder.call_count += 1
            recorder.write_line(call, start_pos, tokens=token_ids)


def record(checkpoint: str, values: Any) -> None:
    """Records `values`, an array or tensor with one row per token of the forward call, under the name `checkpoint`.

    If `values` has fewer rows than the call has tokens, the rows belong to the last tokens.
    """
    if recorder := active_recorder:
        caller_frame = sys._getframe(1)
        recorder.record_checkpoint(checkpoint, values, caller_frame.f_code.co_filename, caller_frame.f_lineno)


def end() -> None:
    """Ends the forward call by writing its end mark. A trace whose last call has no end mark is truncated."""
    if recorder := active_recorder:
        with recorder.lock_and_catch_errors():
            call = recorder.get_current_call(require_active=True)
            call.is_active = False
            recorder.write_line(call, call.end_pos, end=True)


def prompt(text: str, tokens: Any) -> None:
    """Begins a new sequence, and records its prompt `text` and the `tokens` that the engine's tokenizer produced."""
    if recorder := active_recorder:
        with recorder.lock_and_catch_errors():
            call = recorder.start_call(continued_call=None, pos=0, token_count=0)
            recorder.write_line(call, 0, prompt=text, tokens=_flatten_token_ids(tokens))


def sampled(token: SupportsInt, text: str | None = None) -> None:
    """Records the `token` sampled after the most recent forward call, and optionally its detokenized `text`."""
    if recorder := active_recorder:
        with recorder.lock_and_catch_errors():
            call = recorder.get_current_call(require_active=False)
            recorder.write_line(call, call.end_pos - 1, sampled=int(token), text=text)


def sequence(seq: int) -> None:
    """Selects sequence `seq` for this thread's subsequent calls. Required only for batched or interleaved sequences."""
    if recorder := active_recorder:
        with recorder.lock_and_catch_errors():
            recorder.thread_state.selected_seq = int(seq)
            recorder.thread_state.call = recorder.sequence_calls.get(seq)
