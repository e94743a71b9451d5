"""Records an LLM engine's checkpoints (named activation tensors) for llama-parity, and loads traces as arrays.

Recording is enabled by setting PARITY_TRACE to the output path, or by calling `start`. The recording functions do not
raise: the first error is printed to stderr and disables recording.
"""

from ._hook import hook
from ._load import Trace, load
from ._tap import begin, end, prompt, record, sampled, sequence, start

__all__ = ["Trace", "begin", "end", "hook", "load", "prompt", "record", "sampled", "sequence", "start"]
