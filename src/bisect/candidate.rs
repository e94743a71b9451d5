//! Builds and runs the bisected engine in a worktree.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::source::{ENGINE_SYNTAX, EngineSettings, LiveEngine, ProbeKind, Source};

/// A commit whose engine runs longer than this is skipped, unless the user sets another timeout.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULT_BUILD_DIRECTORY: &str = "build";

/// The engine whose history is bisected.
pub struct BisectCandidate {
    /// Its paths are relative to the root of the repository.
    source: Source,
    default_build_command: Option<String>,
}

impl BisectCandidate {
    pub fn new(source: &Source, probe_kind: ProbeKind) -> Result<Self> {
        Ok(match source {
            Source::Live(LiveEngine::LlamaCpp { backend, build_directory }) => {
                let build_directory = build_directory.clone().unwrap_or(DEFAULT_BUILD_DIRECTORY.into());
                ensure!(
                    build_directory.is_relative(),
                    "the build directory {} must be relative to the root of the repository, as in llama.cpp@build",
                    build_directory.display()
                );
                let default_build_command = format_cmake_command(backend.as_deref().unwrap_or("cpu"), &build_directory);
                let engine = LiveEngine::LlamaCpp { backend: backend.clone(), build_directory: Some(build_directory) };
                Self { source: Source::Live(engine), default_build_command }
            }
            // The engine of another commit is in another binary, so it runs as a command.
            Source::Live(engine @ LiveEngine::Rust(_)) => Self {
                source: Source::Command(format_record_command(engine, probe_kind)),
                default_build_command: Some("cargo build --bin llama-parity".into()),
            },
            Source::Command(_) => Self { source: source.clone(), default_build_command: None },
            Source::Trace(path) => bail!("{} is not an engine: expected cmd:COMMAND, {ENGINE_SYNTAX}", path.display()),
        })
    }

    pub fn get_default_build_command(&self) -> Option<&str> {
        self.default_build_command.as_deref()
    }

    /// Returns the source that runs the engine built in `worktree`.
    pub fn create_source(&self, worktree: &Path) -> Source {
        let mut source = self.source.clone();
        if let Source::Live(LiveEngine::LlamaCpp { build_directory: Some(build_directory), .. }) = &mut source {
            *build_directory = worktree.join(&build_directory);
        }
        source
    }

    /// Returns `settings` with `worktree` as the working directory, and with a timeout.
    pub fn create_settings(settings: &EngineSettings, worktree: &Path) -> EngineSettings {
        EngineSettings {
            timeout: settings.timeout.or(Some(DEFAULT_TIMEOUT)),
            working_directory: Some(worktree.into()),
            ..settings.clone()
        }
    }
}

fn format_record_command(engine: &LiveEngine, probe_kind: ProbeKind) -> String {
    let input_option = match probe_kind {
        ProbeKind::Default => r#"--tokens "$(cat "$PARITY_PROBE")""#,
        ProbeKind::Thorough => "--probe thorough",
    };
    format!(
        r#"cargo run --quiet --bin llama-parity -- record {engine} -m "$PARITY_MODEL" -o "$PARITY_TRACE" {input_option}"#
    )
}

/// Formats a command that builds only llama.cpp's shared libraries. Returns `None` if an argument cannot be quoted.
fn format_cmake_command(backend: &str, build_directory: &Path) -> Option<String> {
    let directory = shlex::try_quote(build_directory.to_str()?).ok()?;
    let backend_option = format!("-DGGML_{}=ON", backend.to_uppercase());
    let backend_option = shlex::try_quote(&backend_option).ok()?;
    let disabled_components = ["TESTS", "TOOLS", "EXAMPLES", "SERVER", "COMMON", "APP"];
    let disable_options = disabled_components.map(|component| format!("-DLLAMA_BUILD_{component}=OFF")).join(" ");
    Some(format!(
        "cmake -B {directory} -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DLLAMA_CURL=OFF {backend_option} \
         {disable_options} && cmake --build {directory} -j {}",
        rayon::current_num_threads()
    ))
}
