//! A temporary working directory, and the commands that run in it.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use llama_parity::gguf::{Gguf, GgufWriter, Weight};
use llama_parity::graph::Model;
use llama_parity::trace::Trace;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{CommandOutput, format_json_lines, get_binary_path};

pub struct TestDirectory {
    root: TempDir,
    is_multithreaded: bool,
}

impl TestDirectory {
    pub fn new() -> Self {
        Self { root: tempfile::tempdir().unwrap(), is_multithreaded: false }
    }

    /// Creates a directory with `model.gguf`, which `synth` generates from `synth_arguments`.
    pub fn with_model(synth_arguments: &str) -> Self {
        let directory = Self::new();
        directory.run_checked(&format!("synth {synth_arguments} -o model.gguf"));
        directory
    }

    /// Lets commands use their default thread count, instead of one thread.
    ///
    /// The test runner already occupies every core, and llama.cpp's threads busy-wait for one another. So this is only
    /// for tests of the parallel code paths, and for the large models of the GPU tests.
    pub fn enable_multithreading(self) -> Self {
        Self { is_multithreaded: true, ..self }
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.get_path(name), content).unwrap();
    }

    pub fn read_bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.get_path(name)).unwrap()
    }

    pub fn read_text(&self, name: &str) -> String {
        String::from_utf8(self.read_bytes(name)).unwrap()
    }

    pub fn read_json_lines(&self, name: &str) -> Vec<Value> {
        self.read_text(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn write_json_lines(&self, name: &str, lines: &[Value]) {
        self.write_file(name, format_json_lines(lines));
    }

    #[track_caller]
    pub fn open_trace(&self, name: &str) -> Trace {
        Trace::open(&self.get_path(name)).unwrap()
    }

    pub fn open_model(&self) -> Model {
        Model::open(&self.get_path("model.gguf")).unwrap()
    }

    /// Creates a command for any `program`, with this working directory.
    pub fn create_program_command(&self, program: impl Into<PathBuf>) -> Command {
        let mut command = Command::new(program.into());
        command.current_dir(self.root.path());
        if !self.is_multithreaded {
            command.env("RAYON_NUM_THREADS", "1");
        }
        command
    }

    /// Creates a `llama-parity` command. `arguments` is split at whitespace, except between single quotes.
    pub fn create_command(&self, arguments: &str) -> Command {
        let mut command = self.create_program_command(get_binary_path());
        for (index, part) in arguments.split('\'').enumerate() {
            match index % 2 {
                0 => command.args(part.split_whitespace()),
                _ => command.arg(part),
            };
        }
        command
    }

    /// Creates a Bash command with `llama-parity` on its `PATH`.
    pub fn create_shell_command(&self, script: &str) -> Command {
        let search_path = format!("{}:{}", get_binary_path().parent().unwrap().display(), env::var("PATH").unwrap());
        let mut command = self.create_program_command("bash");
        command.args(["-c", script]).env("PATH", search_path);
        command
    }

    pub fn run_command(&self, arguments: &str) -> CommandOutput {
        CommandOutput::from_command(&mut self.create_command(arguments))
    }

    /// Runs `llama-parity`, asserts exit status 0, and returns its standard output.
    #[track_caller]
    pub fn run_checked(&self, arguments: &str) -> String {
        let output = self.run_command(arguments);
        assert_eq!(output.status, 0, "{arguments}\n{}{}", output.stdout, output.stderr);
        output.stdout
    }

    pub fn run_shell(&self, script: &str) -> CommandOutput {
        CommandOutput::from_command(&mut self.create_shell_command(script))
    }

    /// Runs `script`, asserts exit status 0, and returns its standard output.
    #[track_caller]
    pub fn run_shell_checked(&self, script: &str) -> String {
        let output = self.run_shell(script);
        assert_eq!(output.status, 0, "{script}\n{}{}", output.stdout, output.stderr);
        output.stdout
    }

    /// Runs `compare`, asserts `expected_status`, and returns the JSON report.
    #[track_caller]
    pub fn run_compare(&self, arguments: &str, expected_status: i32) -> Value {
        let output = self.run_command(&format!("compare {arguments} --json -"));
        assert_eq!(output.status, expected_status, "compare {arguments}\n{}", output.stderr);
        output.parse_json()
    }

    /// Asserts exit status 2, and one line on standard error that contains `expected_message`.
    #[track_caller]
    pub fn assert_error(&self, arguments: &str, expected_message: &str) {
        let CommandOutput { status, stderr, .. } = self.run_command(arguments);
        assert!(
            status == 2 && stderr.lines().count() == 1 && stderr.contains(expected_message),
            "{arguments}\nexpected status 2 and {expected_message:?}, found status {status}: {stderr}"
        );
    }

    /// Writes `modified.gguf` in `weight_type`, with the metadata and the tensor shapes of `source_path`.
    ///
    /// `compute_row` returns each row of each weight. `edit_file` may then set metadata or add tensors.
    pub fn write_modified_model(
        &self,
        source_path: &str,
        weight_type: &str,
        compute_row: impl Fn(&Weight, usize) -> Vec<f32> + Sync,
        edit_file: impl FnOnce(&mut GgufWriter),
    ) {
        let model = Gguf::open(&self.get_path(source_path.trim_matches('\''))).unwrap();
        let compute_row = &compute_row;
        let mut writer = GgufWriter::with_metadata_from(&model);
        for weight in model.iter_weights() {
            writer.add_tensor(&weight.name, weight.row_count, weight.width, move |index| compute_row(weight, index));
        }
        edit_file(&mut writer);
        writer.write_file(&self.get_path("modified.gguf"), weight_type.parse().unwrap()).unwrap();
    }

    /// Records the CPU engine inline to `recorded.jsonl`, and returns its lines with a version-only header.
    pub fn record_anonymous_trace(&self, options: &str) -> Vec<Value> {
        self.run_checked(&format!("record rust:cpu -o recorded.jsonl --inline {options}"));
        let mut lines = self.read_json_lines("recorded.jsonl");
        lines[0] = json!({"parity": 1});
        lines
    }

    /// Replaces the header of the trace `name` with one that has only the version.
    pub fn anonymize_trace(&self, name: &str) {
        let mut lines = self.read_json_lines(name);
        lines[0] = json!({"parity": 1});
        self.write_json_lines(name, &lines);
    }
}
