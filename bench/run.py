"""Benchmarks llama-parity against llama.cpp and NumPy, and prints the tables of docs/speed.md."""

import argparse
import os
import shlex
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

from harness import REPOSITORY_ROOT, Harness

# A phase is TOKENSxCALLS: 1x128 is 128 forward calls of one token each.
SHORT_CONTEXT_PHASES = "512x1 1x128"
# Seven prefill chunks fill the KV cache, so that the reported chunk ends at position 4,096.
LONG_CONTEXT_PHASES = "512x7 512x1 1x128"
# The forward calls of the default probe of `compare`.
DEFAULT_PROBE_PHASES = "37x1 11x1 1x4"

CANDIDATE_TRACE = "candidate-trace"
REFERENCE_TRACE = "reference-trace"

PREFILL_COLUMN = "prefill of 512 tokens, ms: llama-parity / llama.cpp"
DECODE_COLUMN = "decode step, ms: llama-parity / llama.cpp"


def print_header(*column_names: str) -> None:
    print(f"\n| {' | '.join(column_names)} |\n{'|---' * len(column_names)}|", flush=True)


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def format_speedup(parity_time: float, baseline_time: float) -> str:
    return f"{format_number(parity_time)} / {format_number(baseline_time)}, **{baseline_time / parity_time:.1f}x**"


def format_slowdown(measured_time: float, baseline_time: float) -> str:
    return f"{format_number(measured_time)}, {measured_time / baseline_time:.1f} times"


def format_token_ids(token_count: int) -> str:
    """Returns a deterministic value for --tokens. Every id is within SmolLM2's vocabulary of 49,152 tokens."""
    return ",".join(str(index * 7919 % 49152) for index in range(token_count))


def format_trace_size(harness: Harness, trace_name: str) -> str:
    """Returns the total size of a trace and its side file."""
    byte_count = sum(path.stat().st_size for path in harness.work_directory.glob(f"{trace_name}*"))
    return f"{byte_count / 1e6:,.0f} MB"


def build_llama_cpp_cuda_timer(harness: Harness) -> str:
    return harness.build_llama_cpp_timer(Path(os.environ["PARITY_LLAMA_CUDA"]).resolve())


def build_llama_cpp_cpu_timer(harness: Harness) -> str:
    """Links the timer against the same llama.cpp libraries as llama-parity."""
    libraries = harness.binary_path.parent.glob("build/llama-cpp-sys-2-*/out/lib/libllama.a")
    newest_library = max(libraries, key=lambda library: library.stat().st_mtime)
    return harness.build_llama_cpp_timer(newest_library.parent.parent)


def remove_trace_pair(harness: Harness) -> None:
    harness.remove_files(f"{CANDIDATE_TRACE}*")
    harness.remove_files(f"{REFERENCE_TRACE}*")


def record_trace_pair(harness: Harness, model_name: str, token_count: int, flags: str = "") -> str:
    """Records CANDIDATE_TRACE with rust:cpu and REFERENCE_TRACE with llama.cpp. Returns the size of the former."""
    remove_trace_pair(harness)
    model = harness.prepare_model(model_name, "F16")
    token_ids = format_token_ids(token_count)
    for engine, trace_name in [("rust:cpu", CANDIDATE_TRACE), ("llama.cpp", REFERENCE_TRACE)]:
        harness.run_command(
            f"{harness.parity_command} record {engine} -m {model} --tokens {token_ids} {flags} -o {trace_name}"
        )
    return format_trace_size(harness, CANDIDATE_TRACE)


def benchmark_engine(
    harness: Harness, llama_cpp_timer: str, device: str, cases: list[tuple[str, str, str]], round_count: int
) -> None:
    """Prints one row per (model name, weight type, phases) in `cases`, with the times of the last two phases."""
    parity_timer = harness.get_example_command("timer")
    print_header("model", "context", PREFILL_COLUMN, DECODE_COLUMN)
    for model_name, weight_type, phases in cases:
        model = harness.prepare_model(model_name, weight_type)
        parity_times = harness.time_phases(parity_timer, model, f"rust:{device}", phases, round_count=round_count)
        baseline_times = harness.time_phases(llama_cpp_timer, model, device, phases, round_count=round_count)
        context_size = "4,096" if phases == LONG_CONTEXT_PHASES else "512"
        speedups = map(format_speedup, parity_times.median_ms[-2:], baseline_times.median_ms[-2:])
        print_row(f"{model_name} {weight_type}", context_size, *speedups)


def benchmark_cuda_engine(harness: Harness) -> None:
    cases = [("0.5B", weight_type, SHORT_CONTEXT_PHASES) for weight_type in ("F16", "Q8_0", "Q4_K_M")]
    cases += [("0.5B", weight_type, LONG_CONTEXT_PHASES) for weight_type in ("F16", "Q4_K_M")]
    cases += [
        (model_name, weight_type, phases)
        for model_name in ("1B", "8B")
        for weight_type in ("F16", "Q4_K_M")
        for phases in (SHORT_CONTEXT_PHASES, LONG_CONTEXT_PHASES)
    ]
    benchmark_engine(harness, build_llama_cpp_cuda_timer(harness), "cuda", cases, round_count=3)


def benchmark_uncached_prefill(harness: Harness) -> None:
    """Times the first prefill of each token count, for which neither engine has a CUDA graph."""
    parity_timer = harness.get_example_command("timer")
    llama_cpp_timer = build_llama_cpp_cuda_timer(harness)
    phases = "512x1 504x1 496x1 488x1"
    print_header("model", "prefill of about 500 tokens without a CUDA graph, ms: llama-parity / llama.cpp")
    for weight_type in ("F16", "Q8_0", "Q4_K_M"):
        model = harness.prepare_model("0.5B", weight_type)
        # The first phase is excluded, because it also loads the cuBLAS kernels.
        parity_ms = median(harness.time_phases(parity_timer, model, "rust:cuda", phases).warmup_ms[1:])
        baseline_ms = median(harness.time_phases(llama_cpp_timer, model, "cuda", phases).warmup_ms[1:])
        print_row(f"0.5B {weight_type}", format_speedup(parity_ms, baseline_ms))


def benchmark_cuda_capture(harness: Harness) -> None:
    model = harness.prepare_model("0.5B", "F16")
    parity_timer = harness.get_example_command("timer")
    llama_cpp_timer = build_llama_cpp_cuda_timer(harness)
    print_header("recorded", PREFILL_COLUMN, DECODE_COLUMN, "first decode step, ms: llama-parity")
    for record_mode, label in [("nothing", "nothing"), ("seven", "seven checkpoints"), ("ops", "every op")]:
        parity_times = harness.time_phases(parity_timer, model, "rust:cuda", SHORT_CONTEXT_PHASES, record_mode)
        baseline_times = harness.time_phases(llama_cpp_timer, model, "cuda", SHORT_CONTEXT_PHASES, record_mode)
        first_step_ms = harness.time_phases(parity_timer, model, "rust:cuda", "1x1", record_mode).warmup_ms[0]
        speedups = map(format_speedup, parity_times.median_ms, baseline_times.median_ms)
        print_row(label, *speedups, format_number(first_step_ms))


def benchmark_cpu_engine(harness: Harness) -> None:
    cases = [
        (model_name, weight_type, "512x1 1x32")
        for weight_type in ("F16", "Q8_0", "Q4_K_M")
        for model_name in ("SmolLM2", "0.5B")
    ]
    benchmark_engine(harness, build_llama_cpp_cpu_timer(harness), "cpu", cases, round_count=3)


def benchmark_llama_cpp_recording(harness: Harness) -> None:
    parity_timer = harness.get_example_command("timer")
    llama_cpp_timer = build_llama_cpp_cpu_timer(harness)
    phases = "37x1 1x32"
    print_header("model", "decode step recording every op, ms: llama-parity / `cb_eval` dump", "without recording, ms")
    for model_name in ("SmolLM2", "0.5B"):
        model = harness.prepare_model(model_name, "F16")
        parity_ms = harness.time_phases(parity_timer, model, "llama.cpp", phases, "ops").median_ms[1]
        dump_ms = harness.time_phases(llama_cpp_timer, model, "cpu", phases, "ops").median_ms[1]
        unrecorded_ms = harness.time_phases(llama_cpp_timer, model, "cpu", phases, "nothing").median_ms[1]
        print_row(f"{model_name} F16", format_speedup(parity_ms, dump_ms), format_number(unrecorded_ms))


def benchmark_trace_diff(harness: Harness) -> None:
    parity_command = f"{harness.parity_command} compare {CANDIDATE_TRACE} {REFERENCE_TRACE}"
    script_path = REPOSITORY_ROOT / "bench/numpy_diff.py"
    numpy_command = shlex.join([sys.executable, str(script_path), CANDIDATE_TRACE, REFERENCE_TRACE])
    print_header("size and encoding of each trace", "time, s: llama-parity / NumPy")
    for model_name, token_count, flags, encoding in [
        ("0.5B", 143, "", "side file"),
        ("SmolLM2", 18, "--inline", "inline"),
    ]:
        trace_size = record_trace_pair(harness, model_name, token_count, flags)
        parity_seconds, numpy_seconds = harness.time_commands(parity_command, numpy_command, run_count=5)
        print_row(f"{trace_size}, {encoding}", format_speedup(parity_seconds, numpy_seconds))


def benchmark_comparison(harness: Harness) -> None:
    llama_cpp_timer = build_llama_cpp_cpu_timer(harness)
    fault_flag = "--inject rope-pairing"
    print_header(
        "model", "`cb_eval` dump, s", "`compare`, s", "with a fault, s", "`--detail layers`, s", "with a fault, s"
    )
    for weight_type in ("F16", "Q4_K_M"):
        for model_name in ("SmolLM2", "0.5B"):
            model = harness.prepare_model(model_name, weight_type)
            compare_command = f"{harness.parity_command} compare rust:cpu -m {model}"
            dump_seconds, ops_seconds, ops_fault_seconds, layers_seconds, layers_fault_seconds = harness.time_commands(
                f"{llama_cpp_timer} {model} cpu ops dump every 1 {DEFAULT_PROBE_PHASES}",
                f"{compare_command} --detail ops",
                f"{compare_command} --detail ops {fault_flag}",
                f"{compare_command} --detail layers",
                f"{compare_command} --detail layers {fault_flag}",
                expected_statuses=(0, 0, 1, 0, 1),
            )
            print_row(
                f"{model_name} {weight_type}",
                format_number(dump_seconds),
                format_slowdown(ops_seconds, dump_seconds),
                format_slowdown(ops_fault_seconds, ops_seconds),
                format_number(layers_seconds),
                format_slowdown(layers_fault_seconds, layers_seconds),
            )


def benchmark_commands(harness: Harness) -> None:
    print_header("command", "input", "time, s")
    trace_size = record_trace_pair(harness, "0.5B", 512)
    smollm2_model = harness.prepare_model("SmolLM2", "F16")
    compare_arguments = f"compare {CANDIDATE_TRACE} {REFERENCE_TRACE}"
    for arguments, input_description in [
        ("--version", ""),
        ("demo", ""),
        ("synth llama -o synthetic.gguf", "`llama`, default shape"),
        ("synth qwen2.5-0.5b -o synthetic.gguf", "0.5B F16, 1 GB"),
        ("synth qwen2.5-0.5b --type Q4_K_M -o synthetic.gguf", "0.5B Q4_K_M"),
        (f"record llama.cpp -m {smollm2_model} -o probe-trace", "SmolLM2 F16, default probe"),
        (f"generate rust:cpu -m {smollm2_model} --raw -p 1,2,3, -n 32", "SmolLM2 F16, 32 tokens"),
        ("show probe-trace", "52 positions"),
        (f"show {CANDIDATE_TRACE}", f"512 positions, {trace_size}"),
        (f"show {CANDIDATE_TRACE} logits", "512 positions, logits only"),
        (compare_arguments, "512 positions, no replay"),
        (f"{compare_arguments} --html report.html", "512 positions, no replay, `--html`"),
        (f"{compare_arguments} --json report.json", "512 positions, no replay, `--json`"),
    ]:
        [seconds] = harness.time_commands(f"{harness.parity_command} {arguments}", run_count=1)
        print_row(f"`{arguments.split()[0]}`", input_description, format_number(seconds))


def benchmark_recorders(harness: Harness) -> None:
    rust_command = harness.get_example_command("record")
    c_command = harness.compile_program("cc", "record.c", f"-I{REPOSITORY_ROOT}/parity/c")
    python_command = shlex.join(
        ["env", f"PYTHONPATH={REPOSITORY_ROOT}/parity/python", sys.executable, str(REPOSITORY_ROOT / "bench/record.py")]
    )
    # The arguments are ROWS WIDTH CALLS.
    small_tensor_arguments = "1 896 50000"
    large_tensor_arguments = "512 4096 50"
    print_header("recorder", "disabled, ns", "1 row of 896, µs", "512 rows of 4,096, ms")

    def measure_min_ns(command: str, **extra_environment: str) -> float:
        return min(float(harness.run_command(command, 0, **extra_environment)) for _ in range(3))

    for language, command in [("Rust", rust_command), ("C", c_command), ("Python", python_command)]:
        small_tensor_ns = measure_min_ns(f"{command} {small_tensor_arguments}", PARITY_TRACE="recorder-trace")
        large_tensor_ns = measure_min_ns(f"{command} {large_tensor_arguments}", PARITY_TRACE="recorder-trace")
        disabled_ns = measure_min_ns(f"{command} 1 896 1000000")
        print_row(
            language,
            format_number(disabled_ns),
            format_number(small_tensor_ns / 1e3),
            format_number(large_tensor_ns / 1e6),
        )
    small_tensor_ns = measure_min_ns(f"{c_command} {small_tensor_arguments} raw-output")
    large_tensor_ns = measure_min_ns(f"{c_command} {large_tensor_arguments} raw-output")
    print_row(
        "`fwrite` and `fflush` only", "", format_number(small_tensor_ns / 1e3), format_number(large_tensor_ns / 1e6)
    )


def benchmark_scaling(harness: Harness) -> None:
    print_header("workload", "time, s", "peak anonymous RSS, MB")

    def measure_workload(label: str, arguments: str) -> None:
        seconds, peak_mb = harness.measure_time_and_memory(f"{harness.parity_command} {arguments}")
        print_row(label, format_number(seconds), format_number(peak_mb))

    small_model = harness.prepare_model("0.5B", "F16")
    for token_count in (52, 520):
        measure_workload(
            f"`compare`, 0.5B F16, {token_count} tokens",
            f"compare rust:cpu -m {small_model} --tokens {format_token_ids(token_count)}",
        )
    large_model = harness.prepare_model("8B", "Q4_K_M")
    measure_workload("`compare`, 8B Q4_K_M, 52 tokens", f"compare rust:cpu -m {large_model}")
    for token_count in (354, 3540):
        trace_size = record_trace_pair(harness, "0.5B", token_count)
        measure_workload(f"two traces of {trace_size} each", f"compare {CANDIDATE_TRACE} {REFERENCE_TRACE}")
    remove_trace_pair(harness)
    harness.run_command(
        f"{harness.parity_command} generate llama.cpp -m {small_model} --tokens 1 -n 3540 --trace {REFERENCE_TRACE}"
    )
    trace_size = format_trace_size(harness, REFERENCE_TRACE)
    measure_workload(
        f"a decode-only trace of {trace_size}, against itself", f"compare {REFERENCE_TRACE} {REFERENCE_TRACE}"
    )


Benchmark = Callable[[Harness], None]

# The keys are the table names on the command line.
DEFAULT_BENCHMARKS: dict[str, Benchmark] = {
    "cpu": benchmark_cpu_engine,
    "tap": benchmark_llama_cpp_recording,
    "diff": benchmark_trace_diff,
    "compare": benchmark_comparison,
    "commands": benchmark_commands,
    "recorders": benchmark_recorders,
}
CUDA_BENCHMARKS: dict[str, Benchmark] = {
    "gpu": benchmark_cuda_engine,
    "once": benchmark_uncached_prefill,
    "capture": benchmark_cuda_capture,
}
ALL_BENCHMARKS: dict[str, Benchmark] = {**DEFAULT_BENCHMARKS, "size": benchmark_scaling, **CUDA_BENCHMARKS}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument(
        "tables",
        nargs="*",
        metavar="TABLE",
        help=f"any of: {', '.join(ALL_BENCHMARKS)} (default: {', '.join(DEFAULT_BENCHMARKS)})",
    )
    parser.add_argument(
        "--binary", type=Path, required=True, help="path of llama-parity; its directory must contain examples/"
    )
    parser.add_argument(
        "--work", type=Path, help="directory that caches generated models between runs (default: a temporary directory)"
    )
    arguments = parser.parse_args()
    for table_name in arguments.tables:
        if table_name not in ALL_BENCHMARKS:
            parser.error(f"unknown table {table_name}; expected one of: {', '.join(ALL_BENCHMARKS)}")
        if table_name in CUDA_BENCHMARKS and "PARITY_LLAMA_CUDA" not in os.environ:
            parser.error(f"table {table_name} requires the environment variable PARITY_LLAMA_CUDA")
    with tempfile.TemporaryDirectory() as temporary_directory:
        harness = Harness(arguments.binary.resolve(), arguments.work or Path(temporary_directory))
        harness.work_directory.mkdir(parents=True, exist_ok=True)
        for table_name in arguments.tables or DEFAULT_BENCHMARKS:
            print(f"\n{table_name}")
            ALL_BENCHMARKS[table_name](harness)


if __name__ == "__main__":
    main()
