//! The origin of a trace, and its command-line syntax.

use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};

use super::command::record_command;
use super::{EngineSettings, LiveEngine, Probe, TraceOutput};
use crate::graph::Model;
use crate::trace::Encoding;

/// The names of the built-in engines and of llama.cpp, for help and error messages.
pub const ENGINE_SYNTAX: &str = "rust, rust:cpu, rust:f64, rust:cuda or llama.cpp[:BACKEND][@DIR]";

/// One side of a comparison, as the command line names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Live(LiveEngine),
    /// A shell command that runs the user's engine, which writes a trace.
    Command(String),
    Trace(PathBuf),
}

impl Source {
    /// Runs the engine on `probe`, and writes its trace to `output`. A stored trace cannot be run, and is an error.
    pub fn record_probe(
        &self,
        model: &Model,
        settings: &EngineSettings,
        probe: &Probe,
        output: TraceOutput,
    ) -> Result<()> {
        match self {
            Self::Live(engine) => engine.record_probe(model, settings, probe, output),
            Self::Command(command) => {
                ensure!(
                    output.encoding != Encoding::Inline && settings.fault.is_none(),
                    "--inline and --inject do not apply to cmd:"
                );
                record_command(command, model, settings, probe, output)
            }
            Self::Trace(path) => bail!("{} is not an engine: expected cmd:COMMAND, {ENGINE_SYNTAX}", path.display()),
        }
    }
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(command) = text.strip_prefix("cmd:") {
            if command.trim().is_empty() {
                return Err("expected a shell command after cmd:".into());
            }
            return Ok(Self::Command(command.into()));
        }
        let (engine, build_directory) = split_suffix(text, '@');
        let (engine_name, device_name) = split_suffix(engine, ':');
        Ok(match (engine_name, build_directory) {
            ("rust", None) => {
                let parse_device =
                    |name: &str| name.parse().map_err(|_| format!("unknown device {name:?}: expected {ENGINE_SYNTAX}"));
                Self::Live(LiveEngine::Rust(device_name.map(parse_device).transpose()?))
            }
            ("llama.cpp", _) => Self::Live(LiveEngine::LlamaCpp {
                backend: device_name.map(Into::into),
                build_directory: build_directory.map(expand_tilde),
            }),
            _ => Self::Trace(text.into()),
        })
    }
}

impl FromStr for LiveEngine {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse()? {
            Source::Live(engine) => Ok(engine),
            _ => Err(format!("expected {ENGINE_SYNTAX}")),
        }
    }
}

/// Splits `text` at the first `separator`, if it has one.
fn split_suffix(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator).map_or((text, None), |(prefix, suffix)| (prefix, Some(suffix)))
}

/// Expands a leading `~/`, which a shell does not do in the middle of an argument such as `llama.cpp@~/build`.
fn expand_tilde(path: &str) -> PathBuf {
    match (path.strip_prefix("~/"), dirs::home_dir()) {
        (Some(relative_path), Some(home_directory)) => home_directory.join(relative_path),
        _ => path.into(),
    }
}
