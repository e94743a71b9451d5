"""A complete numpy inference engine for GGUF models of the llama architecture.

Recording requires only the calls to `parity`.
"""

import os
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

import llama_parity as parity

Array = NDArray[Any]

reader = gguf.GGUFReader(os.environ["PARITY_MODEL"])
weights = {
    tensor.name.removesuffix(".weight"): gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors
}
metadata = {
    key.removeprefix("llama."): field.contents() for key, field in reader.fields.items() if key.startswith("llama.")
}
layer_count = metadata["block_count"]
head_count = metadata["attention.head_count"]
kv_head_count = metadata["attention.head_count_kv"]
head_size = metadata["embedding_length"] // head_count
# One array per layer, with shape [2 (keys and values), position, KV head, head_size].
kv_cache = [np.zeros((2, 0, kv_head_count, head_size), np.float32) for _ in range(layer_count)]


def apply_rms_norm(x: Array, weight_name: str) -> Array:
    rms = np.sqrt((x * x).mean(-1, keepdims=True) + metadata["attention.layer_norm_rms_epsilon"])
    return np.asarray(x / rms * weights[weight_name])


def apply_rope(x: Array, positions: Array) -> Array:
    angles = positions[:, None, None] * metadata["rope.freq_base"] ** (-np.arange(0, head_size, 2) / head_size)
    rotated: Array = (x.view(np.complex64) * np.exp(1j * angles)).astype(np.complex64)
    return rotated.view(np.float32)


def compute_attention(x: Array, layer: int, positions: Array) -> Array:
    q, k, v = ((x @ weights[f"blk.{layer}.attn_{suffix}"].T).reshape(len(x), -1, head_size) for suffix in "qkv")
    kv_cache[layer] = np.concatenate([kv_cache[layer], [apply_rope(k, positions), v]], axis=1)
    k, v = kv_cache[layer].repeat(head_count // kv_head_count, axis=2)
    scores = np.einsum("qhd,khd->hqk", apply_rope(q, positions), k) / head_size**0.5
    scores[:, np.arange(len(k)) > positions[:, None]] = -np.inf
    scores = np.exp(scores - scores.max(-1, keepdims=True))
    attention: Array = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v)
    return attention.reshape(len(x), -1)


def run_forward(tokens: list[int], pos: int) -> Array:
    parity.begin(pos, tokens)
    positions = np.arange(pos, pos + len(tokens))
    x = weights["token_embd"][tokens]
    parity.record("embedding", x)
    for layer in range(layer_count):
        prefix = f"blk.{layer}"
        attention = compute_attention(apply_rms_norm(x, f"{prefix}.attn_norm"), layer, positions)
        x = x + attention @ weights[f"{prefix}.attn_output"].T
        normalized = apply_rms_norm(x, f"{prefix}.ffn_norm")
        gate = normalized @ weights[f"{prefix}.ffn_gate"].T
        up = normalized @ weights[f"{prefix}.ffn_up"].T
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{prefix}.ffn_down"].T
        parity.record(f"{prefix}.out", x)
    x = apply_rms_norm(x, "output_norm")
    parity.record("output_norm", x)
    logits: Array = x @ weights.get("output", weights["token_embd"]).T
    parity.record("logits", logits)
    parity.end()
    return logits


next_pos = 0
for line in Path(os.environ["PARITY_PROBE"]).read_text().splitlines():
    # Each line is one forward call. The ids after a "|" belong to other sequences, which this engine ignores.
    token_ids = [int(token_id) for token_id in line.split("|")[0].split()]
    run_forward(token_ids, next_pos)
    next_pos += len(token_ids)
