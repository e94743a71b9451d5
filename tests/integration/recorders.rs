//! One conformance test, run on every recorder.
//!
//! Each program in `tests/recorders/` makes the same calls, selected by its first argument, and then prints `done`. A
//! forward call records `embedding` in f16, `attn_q` in bf16 and `out` in f32 for three layers, and one row of logits.
//! A row has five values: `first_token + layer + 5 * position + column`, where `first_token` is that of the call.

use std::collections::BTreeSet;
use std::fs;

use llama_parity::trace::{Checkpoint, Dtype, Position, Trace};

use crate::common::{
    CommandOutput, TestDirectory, get_example_path, get_python_path, get_repository_path, read_trace_row,
};

const STRICT_FLAGS: &str = "-O2 -pthread -Wall -Wextra -Wshadow -Wconversion -pedantic -Werror";

struct ConformanceProgram {
    directory: TestDirectory,
    /// A shell command, with the placeholder `MODE` for the first argument.
    command: String,
    /// Whether it records asynchronously from a GPU, so that a kill may lose its last records.
    is_asynchronous: bool,
}

impl ConformanceProgram {
    fn new(command: String, is_asynchronous: bool) -> Self {
        Self { directory: TestDirectory::new(), command, is_asynchronous }
    }

    fn from_c(compiler: &str) -> Self {
        let program = Self::new("./program MODE".into(), compiler.contains("ON_DEVICE"));
        let c_headers = get_repository_path("parity/c");
        let cuda_headers = get_repository_path("cuda");
        let source = get_repository_path("tests/recorders/conformance.c");
        program
            .directory
            .run_shell_checked(&format!("{compiler} -I'{c_headers}' -I'{cuda_headers}' '{source}' -o program"));
        program
    }

    /// `memory` is `device`, or empty for host memory.
    fn from_rust(memory: &str) -> Self {
        Self::new(format!("'{}' MODE {memory}", get_example_path("conformance").display()), memory == "device")
    }

    /// `torch_device` is empty for NumPy arrays.
    fn from_python(torch_device: &str) -> Self {
        let package = get_repository_path("parity/python");
        let script = get_repository_path("tests/recorders/conformance.py");
        Self::new(format!("PYTHONPATH='{package}' '{}' -B '{script}' MODE {torch_device}", get_python_path()), false)
    }

    fn run_mode(&self, variables: &str, mode: &str) -> CommandOutput {
        self.directory.run_shell(&format!("{variables} {}", self.command.replace("MODE", mode)))
    }

    /// Asserts that the program runs to completion, and returns its standard error.
    #[track_caller]
    fn run_to_completion(&self, variables: &str, mode: &str) -> String {
        let output = self.run_mode(variables, mode);
        assert_eq!(output.status, 0, "{variables} {mode}: {}", output.stderr);
        assert_eq!(output.stdout, "done\n", "{variables} {mode}: {}", output.stderr);
        output.stderr
    }

    #[track_caller]
    fn record_trace(&self, variables: &str, mode: &str) -> Trace {
        let stderr = self.run_to_completion(&format!("PARITY_TRACE=trace.jsonl {variables}"), mode);
        assert_eq!(stderr, "", "{variables} {mode}");
        let trace = self.directory.open_trace("trace.jsonl");
        assert!(!trace.is_truncated(), "{variables} {mode}");
        assert_eq!(trace.count_skipped_lines(), 0, "{variables} {mode}");
        trace
    }

    /// Asserts that the recorder prints one line that contains `expected_message`, and that the program completes.
    #[track_caller]
    fn assert_recorder_error(&self, variables: &str, mode: &str, expected_message: &str) {
        let stderr = self.run_to_completion(variables, mode);
        assert_eq!(stderr.lines().count(), 1, "{variables}: {stderr}");
        assert!(stderr.starts_with("parity: ") && stderr.contains(expected_message), "{variables}: {stderr}");
    }

    fn check_conformance(&self) {
        self.check_disabled_recorder();
        self.check_recorded_data();
        self.check_selection_variables();
        self.check_threads_and_sequences();
        self.check_incremental_writes();
        self.check_error_handling();
    }

    fn check_disabled_recorder(&self) {
        let count_files = || fs::read_dir(self.directory.get_path("")).unwrap().count();
        let initial_file_count = count_files();
        assert_eq!(self.run_to_completion("PARITY_TRACE= PARITY_FIRST=x", "plain"), "");
        assert_eq!(count_files(), initial_file_count);
    }

    fn check_recorded_data(&self) {
        let trace = self.record_trace("PARITY_ENGINE='my \"engine\"'", "plain");
        assert_eq!(trace.get_name(), "my \"engine\"");
        let tokens = trace.get_tokens().iter().map(|(position, &token)| (position.seq, position.pos, token));
        assert_eq!(Vec::from_iter(tokens), [(0, 0, 7), (0, 1, 8), (0, 2, 9), (0, 3, 10), (1, 0, 20), (1, 1, 21)]);
        assert_eq!(Vec::from_iter(trace.get_prompts()), [(&Position::new(0), &"a \"b\"\n\\ é".to_owned())]);
        let samples =
            trace.get_samples().iter().map(|(position, sample)| (position.pos, sample.token, sample.text.as_deref()));
        assert_eq!(Vec::from_iter(samples), [(2, 10, Some("\t\"c")), (3, 11, None)]);
        for (name, dtype, layer) in
            [("embedding", Dtype::F16, 0), ("blk.1.attn_q", Dtype::Bf16, 1), ("blk.2.out", Dtype::F32, 2)]
        {
            for (seq, pos, first_token) in [(0, 0, 7), (0, 2, 7), (0, 3, 10), (1, 1, 20)] {
                assert_row(&trace, name, seq, pos, first_token + layer);
            }
            assert!(trace.get_records(name.parse().unwrap()).iter().all(|record| record.dtype == dtype), "{name}");
        }
        let logit_positions = trace.rows(Checkpoint::Logits).iter_positions().map(|row| (row.seq, row.pos));
        assert_eq!(Vec::from_iter(logit_positions), [(0, 2), (0, 3), (1, 1)]);
        assert_eq!(format!("{:?}", read_trace_row(&trace, "logits", 0, 2)), "[NaN, inf, -inf, -0.0, 0.1]");
        let origin = trace.get_records(Checkpoint::Logits)[0].origin.clone().unwrap();
        let (source_path, line_number) = origin.rsplit_once(':').unwrap();
        let source = fs::read_to_string(source_path).unwrap();
        let source_line = source.lines().nth(line_number.parse::<usize>().unwrap() - 1).unwrap();
        assert!(source_line.contains("\"logits\""), "{origin}");
    }

    fn check_selection_variables(&self) {
        let list_names = |trace: &Trace| Vec::from_iter(trace.iter_checkpoints().map(|name| name.to_string()));
        let trace = self.record_trace("PARITY_LAYERS=1", "plain");
        assert_eq!(list_names(&trace), ["embedding", "blk.1.attn_q", "blk.1.out", "logits"]);
        let trace =
            self.record_trace("PARITY_LAYERS='0, 2' PARITY_DETAIL=layers PARITY_FIRST=2 PARITY_CALLS=1", "plain");
        assert_eq!(list_names(&trace), ["embedding", "blk.0.out", "blk.2.out", "logits"]);
        assert_eq!(read_trace_row(&trace, "blk.2.out", 0, 1), [14., 15.]);
        assert_eq!(read_trace_row(&trace, "embedding", 0, 2), [17., 18.]);
        assert_eq!(trace.get_records(Checkpoint::Embedding)[0].width, Some(5));
        assert_eq!(trace.get_tokens().len(), 3);
        assert_eq!(trace.get_samples().len(), 1);
        assert_eq!(trace.iter_records().count(), 4);
    }

    fn check_threads_and_sequences(&self) {
        let trace = self.record_trace("", "threads");
        let tokens = trace.get_tokens();
        assert_eq!(tokens.len(), 80);
        assert_eq!(trace.iter_records().count(), 640);
        assert_eq!(BTreeSet::from_iter((0..4).map(|seq| tokens[&Position { seq, pos: 0 }])).len(), 4);
        for (position, &token) in tokens {
            assert_eq!(token, tokens[&Position { pos: 0, ..*position }]);
            assert_row(&trace, "blk.1.out", position.seq, position.pos, token as usize + 1);
        }
        assert_row(&self.record_trace("", "worker-thread"), "blk.0.out", 0, 1, 7);
        let trace = self.record_trace("", "interleaved");
        assert_row(&trace, "blk.0.out", 2, 1, 2);
        assert_row(&trace, "blk.0.out", 5, 1, 5);
        let trace = self.record_trace("", "batched");
        assert_row(&trace, "blk.0.out", 2, 1, 2);
        assert_row(&trace, "blk.0.out", 5, 4, 5);
    }

    fn check_incremental_writes(&self) {
        assert_eq!(self.run_mode("PARITY_TRACE=trace.jsonl", "killed").stdout, "");
        let trace = self.directory.open_trace("trace.jsonl");
        assert!(trace.is_truncated());
        if !self.is_asynchronous {
            assert_row(&trace, "embedding", 0, 3, 10);
        }
    }

    fn check_error_handling(&self) {
        let directory = &self.directory;
        self.assert_recorder_error("PARITY_TRACE=missing/trace.jsonl", "plain", "No such file");
        directory.run_shell_checked("ln -s /dev/full full.jsonl.bin");
        self.assert_recorder_error("PARITY_TRACE=full.jsonl", "plain", "No space left");
        assert!(directory.open_trace("full.jsonl").is_truncated());
        for (name, content) in [("model.gguf", "GGUF\n"), ("prompts.jsonl", "{\"prompt\":\"hello\"}\n")] {
            directory.write_file(name, content);
            self.assert_recorder_error(&format!("PARITY_TRACE={name}"), "plain", "not a trace");
            assert_eq!(directory.read_text(name), content);
        }
        directory.write_file("stories.bin", "weights");
        self.assert_recorder_error("PARITY_TRACE=stories", "plain", "stories.bin belongs to no trace");
        assert_eq!(directory.read_text("stories.bin"), "weights");
        for (variable, invalid_value) in
            [("PARITY_LAYERS", "0-2"), ("PARITY_DETAIL", "all"), ("PARITY_FIRST", "0"), ("PARITY_CALLS", "two")]
        {
            self.assert_recorder_error(
                &format!("PARITY_TRACE=trace.jsonl {variable}={invalid_value}"),
                "plain",
                variable,
            );
            assert_eq!(directory.read_text("trace.jsonl"), "");
        }
        self.assert_recorder_error("PARITY_TRACE=trace.jsonl", "too-many-rows", "embedding has");
        assert!(directory.open_trace("trace.jsonl").is_truncated());
    }
}

/// Asserts that the row has the five values `base + 5 * pos + column`.
#[track_caller]
fn assert_row(trace: &Trace, checkpoint: &str, seq: u32, pos: usize, base: usize) {
    let expected: Vec<_> = (0..5).map(|column| (base + 5 * pos + column) as f32).collect();
    assert_eq!(read_trace_row(trace, checkpoint, seq, pos), expected, "{checkpoint}, sequence {seq}, position {pos}");
}

#[test]
fn rust_recorder_conforms() {
    ConformanceProgram::from_rust("").check_conformance();
}

#[test]
fn c_header_conforms_in_c99() {
    ConformanceProgram::from_c(&format!("cc -std=c99 {STRICT_FLAGS}")).check_conformance();
}

#[test]
fn c_header_conforms_in_cpp17() {
    ConformanceProgram::from_c(&format!("c++ -std=c++17 -x c++ {STRICT_FLAGS}")).check_conformance();
}

#[test]
fn parity_disable_removes_the_c_recorder_at_compile_time() {
    for compiler in ["cc -std=c99", "c++ -std=c++17 -x c++"] {
        let program = ConformanceProgram::from_c(&format!("{compiler} {STRICT_FLAGS} -DPARITY_DISABLE"));
        program.run_to_completion("PARITY_TRACE=trace.jsonl", "plain");
        assert!(!program.directory.get_path("trace.jsonl").exists());
        assert!(!program.directory.run_shell_checked("nm program").contains("parity"));
    }
}

#[test]
fn c_and_cpp_translation_units_share_one_trace() {
    let directory = TestDirectory::new();
    directory.run_checked("export c");
    let layer_source = "void layer(void) { float x = 2; PARITY_F32(&x, 1, 1, \"blk.0.out\"); }";
    directory.write_file("layer.c", format!("#include \"parity.h\"\n{layer_source}\n"));
    let main_source =
        "extern \"C\" void layer(); int main() { short id = 3; PARITY_BEGIN(0, &id, 1); layer(); PARITY_END(); }";
    directory.write_file("main.cpp", format!("#include \"parity.h\"\n{main_source}\n"));
    directory.run_shell_checked(&format!(
        "cc {STRICT_FLAGS} -c layer.c && c++ {STRICT_FLAGS} main.cpp layer.o && PARITY_TRACE=trace.jsonl ./a.out"
    ));
    assert_eq!(read_trace_row(&directory.open_trace("trace.jsonl"), "blk.0.out", 0, 0), [2.0]);
}

#[test]
#[ignore = "needs the packages of scripts/python"]
fn python_recorder_conforms_with_numpy() {
    ConformanceProgram::from_python("").check_conformance();
}

#[test]
#[ignore = "needs the packages of scripts/python"]
fn python_recorder_records_torch_tensors() {
    let program = ConformanceProgram::from_python("cpu");
    program.check_recorded_data();
    program.check_selection_variables();
}

#[test]
#[ignore = "needs a GPU"]
fn rust_recorder_conforms_with_gpu_buffers() {
    ConformanceProgram::from_rust("device").check_conformance();
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_header_conforms_with_gpu_buffers() {
    ConformanceProgram::from_c("nvcc -x cu -DON_DEVICE").check_conformance();
}

#[test]
#[ignore = "needs a GPU"]
fn python_recorder_records_gpu_tensors() {
    ConformanceProgram::from_python("cuda").check_recorded_data();
}
