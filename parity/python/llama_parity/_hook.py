"""Records a Hugging Face transformers model through forward hooks."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from . import _tap

# The model types to which the two tables below apply. For other types, nothing inside a layer is recorded.
_SUPPORTED_MODEL_TYPES = {"llama", "mistral", "qwen2", "qwen3"}
# Module name to the checkpoint kind of its output.
_OUTPUT_CHECKPOINT_KINDS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
# Module name to the checkpoint kind of its input.
_INPUT_CHECKPOINT_KINDS = {
    "self_attn.o_proj": "attn",
    "post_attention_layernorm": "ffn_inp",
    "mlp.down_proj": "ffn_act",
}


def hook(model: Any, path: str | os.PathLike[str] | None = None) -> Callable[[], None]:
    """Records each forward call of the causal language model `model` to `path`, or to PARITY_TRACE if `path` is None.

    The trace header declares that `model` has the original weights from which the GGUF was converted. Returns a
    function that removes the hooks.
    """
    if path is not None:
        _tap.start(path)
    handles: list[Any] = []
    if recorder := _tap.active_recorder:
        with recorder.lock_and_catch_errors():
            if recorder.thread_state.call or recorder.latest_call:
                raise ValueError("hook must be called before anything is recorded")
            recorder.header.update(engine="transformers", weights="original", defines_model=True)
            handles = _ModelHooks(recorder, model).handles

    def remove_hooks() -> None:
        for handle in handles:
            handle.remove()

    return remove_hooks


class _ModelHooks:
    """The hooks registered on one model. They have no effect once `recorder` is no longer the active recorder."""

    def __init__(self, recorder: _tap.Recorder, model: Any) -> None:
        import torch

        self._recorder = recorder
        module_lists = (child for child in model.base_model.children() if isinstance(child, torch.nn.ModuleList))
        layers = next(module_lists, None)
        lm_head = model.get_output_embeddings()
        if layers is None or lm_head is None:
            raise ValueError(
                "hook requires a model with a ModuleList of layers and an LM head, as from AutoModelForCausalLM"
            )
        self.handles = [
            model.register_forward_pre_hook(self._begin_call, with_kwargs=True),
            model.register_forward_hook(self._end_call),
        ]
        self._register_input_hook(layers[0], "embedding")
        self._register_input_hook(lm_head, "output_norm")
        for layer_index, layer in enumerate(layers):
            self._register_output_hook(layer, f"blk.{layer_index}.out")
            if model.config.model_type not in _SUPPORTED_MODEL_TYPES:
                continue
            for module_name, module in layer.named_modules():
                if kind := _INPUT_CHECKPOINT_KINDS.get(module_name):
                    self._register_input_hook(module, f"blk.{layer_index}.{kind}")
                if kind := _OUTPUT_CHECKPOINT_KINDS.get(module_name):
                    self._register_output_hook(module, f"blk.{layer_index}.{kind}")

    def _record_checkpoint(self, checkpoint: str, values: Any) -> None:
        if _tap.active_recorder is self._recorder:
            self._recorder.record_checkpoint(checkpoint, values[0] if isinstance(values, tuple) else values)

    def _register_input_hook(self, module: Any, checkpoint: str) -> None:
        def record_input(_module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self._record_checkpoint(checkpoint, args or kwargs.get("hidden_states"))

        self.handles.append(module.register_forward_pre_hook(record_input, with_kwargs=True))

    def _register_output_hook(self, module: Any, checkpoint: str) -> None:
        def record_output(_module: Any, _args: Any, output: Any) -> None:
            self._record_checkpoint(checkpoint, output)

        self.handles.append(module.register_forward_hook(record_output))

    def _begin_call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _tap.active_recorder is not self._recorder:
            return
        with self._recorder.lock_and_catch_errors():
            arguments = {**inspect.signature(model.forward).bind_partial(*args).arguments, **kwargs}
            input_ids = arguments.get("input_ids")
            attention_mask = arguments.get("attention_mask")
            position_ids = arguments.get("position_ids")
            # The name of the KV cache parameter depends on the transformers version.
            kv_cache = next((value for value in arguments.values() if hasattr(value, "get_seq_length")), None)
            pos = 0 if kv_cache is None else int(kv_cache.get_seq_length())
            is_padded = (
                attention_mask is not None and getattr(attention_mask, "ndim", 0) == 2 and not attention_mask.all()
            )
            if input_ids is None or len(input_ids) != 1 or is_padded:
                raise ValueError("hook requires input_ids with exactly one sequence and no padding")
            if position_ids is not None:
                expected_positions = list(range(pos, pos + input_ids.numel()))
                if position_ids.flatten().tolist() != expected_positions:
                    raise ValueError(f"hook requires consecutive position_ids that start at the KV cache length, {pos}")
            _tap.begin(pos, input_ids)

    def _end_call(self, _model: Any, _args: Any, output: Any) -> None:
        if _tap.active_recorder is self._recorder:
            # In a tuple output, the logits are the first tensor after the optional scalar loss.
            logits = output.logits if hasattr(output, "logits") else next(tensor for tensor in output if tensor.ndim)
            self._record_checkpoint("logits", logits)
            _tap.end()
