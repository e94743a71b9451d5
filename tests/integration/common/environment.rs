//! The paths of the programs and files that the tests use.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

/// `PARITY_BIN` overrides cargo's path, so that the tests can run on another machine than the one that built them.
pub fn get_binary_path() -> PathBuf {
    env::var_os("PARITY_BIN").unwrap_or(env!("CARGO_BIN_EXE_llama-parity").into()).into()
}

/// Returns the path of the example `name`, in `examples/` beside the binary.
///
/// The first call builds every example that a test runs, unless `PARITY_BIN` is set.
pub fn get_example_path(name: &str) -> PathBuf {
    static IS_BUILT: OnceLock<bool> = OnceLock::new();
    if env::var_os("PARITY_BIN").is_none() {
        assert!(*IS_BUILT.get_or_init(build_examples), "cargo build --example failed");
    }
    get_binary_path().with_file_name("examples").join(name)
}

/// Returns whether the build succeeded.
fn build_examples() -> bool {
    let mut command = Command::new(env!("CARGO"));
    // The variables that cargo sets for a test would make it run the build scripts again.
    for (name, _) in env::vars() {
        if name.starts_with("CARGO_PKG") || name.starts_with("CARGO_MANIFEST") || name == "OUT_DIR" {
            command.env_remove(name);
        }
    }
    command.args(["build", "--quiet", "--example", "conformance", "--example", "worker"]);
    if !cfg!(debug_assertions) {
        command.arg("--release");
    }
    command.status().unwrap().success()
}

/// Makes `relative_path` absolute. The working directory of the tests is the repository root.
pub fn get_repository_path(relative_path: &str) -> String {
    std::path::absolute(relative_path).unwrap().display().to_string()
}

pub fn get_python_path() -> String {
    env::var("PARITY_PYTHON").expect("PARITY_PYTHON must be set to the output of scripts/python")
}

/// Returns the single-quoted path of the GGUF `{model_name}-{variant}.gguf` that `scripts/models` writes.
pub fn get_real_model_path(model_name: &str, variant: &str) -> String {
    let model_directory = env::var("PARITY_MODELS").expect("PARITY_MODELS must be set to the output of scripts/models");
    format!("'{model_directory}/{model_name}-{variant}.gguf'")
}

pub fn get_smollm2_path(variant: &str) -> String {
    get_real_model_path("smollm2", variant)
}
