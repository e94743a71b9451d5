"""Builds the benchmarked programs and models, runs them, and measures their time and memory."""

import os
import shlex
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent

# Arguments of `llama-parity synth` for the shapes of Qwen2.5-0.5B, Llama 3.2 1B and Llama 3.1 8B.
SYNTH_ARGUMENTS = {
    "0.5B": "qwen2.5-0.5b",
    "1B": "llama --layers 16 --width 2048 --heads 32 --kv-heads 8 --ffn 8192 --vocab 128256 --tied",
    "8B": "llama --layers 32 --width 4096 --heads 32 --kv-heads 8 --ffn 14336 --vocab 128256",
}

MEMORY_POLL_INTERVAL_SECONDS = 0.02


def read_anonymous_rss_kib(pid: int) -> int:
    """Returns the total RssAnon of process `pid` and its direct children, in KiB."""
    total_kib = 0
    for status_path in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            fields = dict(line.split(":", 1) for line in status_path.read_text().splitlines())
            if pid in (int(fields["Pid"]), int(fields["PPid"])):
                total_kib += int(fields.get("RssAnon", "0").split()[0])
    return total_kib


@dataclass
class PhaseTimes:
    """Milliseconds per forward call in each phase: in the warm-up round, and the median over the later rounds."""

    warmup_ms: list[float]
    median_ms: list[float]


@dataclass
class Harness:
    """Runs benchmark commands. Commands, and the paths that methods return for use in them, are shell-quoted."""

    binary_path: Path
    # The working directory of every command. Models, traces and compiled programs are written to it.
    work_directory: Path

    def run_command(self, command: str, expected_status: int = 0, **extra_environment: str) -> str:
        """Returns the stdout of `command`. Exits if its exit status is not `expected_status`."""
        environment = {"RAYON_NUM_THREADS": str(len(os.sched_getaffinity(0))), **os.environ, **extra_environment}
        result = subprocess.run(
            shlex.split(command), check=False, cwd=self.work_directory, env=environment, capture_output=True, text=True
        )
        if result.returncode != expected_status:
            raise SystemExit(
                f"bench: {command} exited with status {result.returncode}, expected {expected_status}:\n"
                f"{result.stdout}{result.stderr}"
            )
        return result.stdout

    def time_commands(
        self, *commands: str, expected_statuses: tuple[int, ...] = (0, 0), run_count: int = 3
    ) -> list[float]:
        """Returns each command's median wall time in seconds, over `run_count` interleaved runs after one warm-up."""

        def time_command(command: str, expected_status: int) -> float:
            start_time = time.perf_counter()
            self.run_command(command, expected_status)
            return time.perf_counter() - start_time

        seconds_by_run = [
            [time_command(command, status) for command, status in zip(commands, expected_statuses, strict=False)]
            for _ in range(run_count + 1)
        ]
        return [median(samples) for samples in zip(*seconds_by_run[1:], strict=True)]

    def measure_time_and_memory(self, command: str) -> tuple[float, float]:
        """Returns one run's wall time in seconds, and the peak anonymous RSS of it and its children in MB."""
        start_time = time.perf_counter()
        peak_kib = 0
        with subprocess.Popen(shlex.split(command), cwd=self.work_directory, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peak_kib = max(peak_kib, read_anonymous_rss_kib(process.pid))
                time.sleep(MEMORY_POLL_INTERVAL_SECONDS)
        if process.returncode != 0:
            raise SystemExit(f"bench: {command[:200]} exited with status {process.returncode}, expected 0")
        return time.perf_counter() - start_time, peak_kib * 1024 / 1e6

    def time_phases(
        self, timer: str, model: str, engine: str, phases: str, record_mode: str = "nothing", round_count: int = 5
    ) -> PhaseTimes:
        """Runs `timer` (timer.rs or llama_cpp_timer.cpp) for one warm-up round and `round_count` measured rounds."""
        self.remove_files("timer-trace*")
        stdout = self.run_command(f"{timer} {model} {engine} {record_mode} timer-trace last {round_count + 1} {phases}")
        warmup_round, *measured_rounds = ([float(field) for field in line.split()] for line in stdout.splitlines())
        return PhaseTimes(warmup_round, [median(samples) for samples in zip(*measured_rounds, strict=True)])

    @property
    def parity_command(self) -> str:
        return shlex.quote(str(self.binary_path))

    def get_example_command(self, example_name: str) -> str:
        return shlex.quote(str(self.binary_path.parent / "examples" / example_name))

    def prepare_model(self, model_name: str, weight_type: str) -> str:
        """Returns the path of a model. A synthetic model is generated if it is not in `work_directory`."""
        if model_name == "SmolLM2":
            model_directory = Path(os.environ["PARITY_MODELS"]).resolve()
            return shlex.quote(str(model_directory / f"smollm2-{weight_type.lower()}.gguf"))
        file_name = f"{model_name}-{weight_type}.gguf"
        if not (self.work_directory / file_name).exists():
            self.run_command(
                f"{self.parity_command} synth {SYNTH_ARGUMENTS[model_name]} --type {weight_type} -o {file_name}"
            )
        return file_name

    def compile_program(self, compiler: str, source_name: str, *flags: str) -> str:
        """Compiles bench/`source_name`, and returns the path of the executable."""
        source_path = REPOSITORY_ROOT / "bench" / source_name
        executable = f"./{source_path.stem}"
        self.run_command(shlex.join([compiler, "-O2", "-pthread", str(source_path), "-o", executable, *flags]))
        return executable

    def build_llama_cpp_timer(self, prefix: Path) -> str:
        """Compiles llama_cpp_timer.cpp against the llama.cpp installed in `prefix`, and returns its command line."""
        library_flags = [
            f"-l{name}" for name in ("llama", "ggml", "ggml-cpu", "ggml-base") if any(prefix.glob(f"lib/lib{name}.*"))
        ]
        rpath_flag = f"-Wl,-rpath,{prefix}/lib,--disable-new-dtags"
        flags = ["-std=c++17", f"-I{prefix}/include", f"-L{prefix}/lib", *library_flags, rpath_flag]
        executable = self.compile_program("c++", "llama_cpp_timer.cpp", *flags)
        return shlex.join(["env", f"LLAMA_BACKEND_DIRECTORY={prefix}/bin", executable])

    def remove_files(self, pattern: str) -> None:
        for path in self.work_directory.glob(pattern):
            path.unlink()
