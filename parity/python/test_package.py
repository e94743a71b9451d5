"""Tests of `load`, `hook` and the JSON Schemas. The integration tests cover the recording functions."""

import json
import os
import subprocess
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import torch
import transformers

import llama_parity as parity

SCHEMA_DIRECTORY = Path(__file__).parent.parent / "schemas"


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_cli(arguments):
    return subprocess.run([os.environ["PARITY_BIN"], *arguments.split()], capture_output=True, text=True, check=False)


def load_validator(schema_name):
    return jsonschema.Draft202012Validator(json.loads((SCHEMA_DIRECTORY / f"{schema_name}.schema.json").read_text()))


def create_small_model(model_type):
    if model_type == "gpt2":
        dimensions = {"n_embd": 32, "n_layer": 2, "n_head": 2}
    else:
        dimensions = {
            "hidden_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "intermediate_size": 48,
        }
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=64, bos_token_id=None, eos_token_id=None, **dimensions
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def test_side_file_and_inline_encodings_load_equal_arrays():
    run_cli("synth qwen2 -o m.gguf")
    for options in ["-o side", "-o inline --inline"]:
        run_cli(f"record rust:cpu -m m.gguf --tokens 5,6,7,8,9,10 --also attn_probs {options}")
    side_file_trace = parity.load("side")
    inline_trace = parity.load("inline")
    assert len(side_file_trace) == 67
    assert all(np.array_equal(side_file_trace[checkpoint], inline_trace[checkpoint]) for checkpoint in side_file_trace)
    assert side_file_trace["logits"].shape == (6, 512)
    assert side_file_trace.positions("logits") == [0, 1, 2, 3, 4, 5]
    assert side_file_trace.tokens[5] == 10
    assert np.allclose(side_file_trace["blk.0.attn_probs"].sum(-1), np.ones((6, 4)))


def test_recorded_values_round_trip_exactly():
    values = torch.tensor([[0.1, -3e4], [torch.nan, torch.inf]])
    parity.start("t")
    parity.begin(0, [1, 2])
    for dtype in ["float32", "float16", "bfloat16"]:
        parity.record(dtype, values.to(getattr(torch, dtype)))
    parity.end()
    for dtype, loaded_values in parity.load("t").items():
        assert np.array_equal(loaded_values, values.to(getattr(torch, dtype)).float(), equal_nan=True)


def test_load_accepts_printf_output_and_rejects_malformed_record():
    record = '{"checkpoint":"logits","pos":1,"shape":"[1,9]","first":4,"values":[-nan,-inf,"inf",null]}'
    Path("t").write_text(f'\ufeff{{"parity":1}}\r\nloading {{model}}\r\n[0.1] {record}')
    assert str(parity.load("t")["logits"]) == "[[ nan -inf  inf  nan]]"
    Path("t").write_text(f'{{"parity":1}}\n{record[:40]}\n')
    with pytest.raises(ValueError, match="t:2: malformed record"):
        parity.load("t")


@pytest.mark.parametrize(
    ("model_type", "checkpoint_count"), [("llama", 29), ("qwen2", 29), ("qwen3", 33), ("mistral", 29), ("gpt2", 5)]
)
def test_hook_records_every_forward_call_of_generate(model_type, checkpoint_count):
    model = create_small_model(model_type)
    remove_hooks = parity.hook(model, "t")
    tokens = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3, do_sample=False)
    remove_hooks()
    expected = model(tokens[:, :5], output_hidden_states=True)
    trace = parity.load("t")
    assert len(trace) == checkpoint_count
    assert list(trace.tokens.values()) == tokens[0, :5].tolist()
    assert np.allclose(trace["blk.0.out"], expected.hidden_states[1][0].detach(), atol=1e-5)
    assert np.allclose(trace["logits"][-3:], expected.logits[0, 2:].detach(), atol=1e-5)
    assert not parity.load("t", seq=1)


def test_hook_reports_batched_input_without_raising(capsys):
    model = create_small_model("llama")
    parity.hook(model, "t")
    assert model(torch.tensor([[5, 6], [7, 8]])).logits.shape == (2, 2, 64)
    assert "one sequence" in capsys.readouterr().err


def test_traces_and_reports_validate_against_schemas():
    run_cli("synth llama -o m.gguf")
    run_cli("record rust:cpu -m m.gguf -o rust_trace --inline --first 2 --inject non-finite")
    parity.start("python_trace")
    parity.prompt("text", [1])
    parity.begin(0, [1])
    parity.record("logits", [1.0])
    parity.sampled(2, "a")
    parity.end()
    trace_validator = load_validator("trace")
    for line in (Path("rust_trace").read_text() + Path("python_trace").read_text()).splitlines():
        trace_validator.validate(json.loads(line))
    assert not trace_validator.is_valid({"checkpoint": "logits", "shape": [1, 2]})
    report_validator = load_validator("report")
    for arguments in ["rust:cpu", "rust_trace", "rust:cpu --inject rope-base --detail layers"]:
        report = json.loads(run_cli(f"compare {arguments} -m m.gguf --json -").stdout)
        report_validator.validate(report)
    assert not report_validator.is_valid({**report, "verdict": "fine"})
