//! Runs the user's engine as a shell command.

use std::path::absolute;
use std::process::Command;
use std::{fs, io, iter};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::synth::SHARED_DIRECTORY_VARIABLE;
use super::{EngineSettings, Probe, TraceOutput};
use crate::engine::ForwardCall;
use crate::gguf::Gguf;
use crate::system::interrupt::InterruptGuard;
use crate::system::process::run_command;
use crate::system::temporary::TemporaryDirectory;
use crate::trace::{Detail, Selection};

/// Runs `command` on `probe`, and checks that it wrote a trace.
pub fn record_command(
    command: &str,
    model: &Gguf,
    settings: &EngineSettings,
    probe: &Probe,
    output: TraceOutput,
) -> Result<()> {
    let _guard = InterruptGuard::new();
    let directory = TemporaryDirectory::new()?;
    let probe_path = absolute(directory.get_file_path("probe.txt"))?;
    fs::write(&probe_path, format_probe(probe)?).with_context(|| format!("cannot write {}", probe_path.display()))?;
    let mut shell = Command::new("sh");
    shell
        .args(["-c", command])
        .env("PARITY_MODEL", absolute(model.get_path())?)
        .env("PARITY_TRACE", absolute(output.path)?)
        .env("PARITY_PROBE", probe_path)
        .env_remove(SHARED_DIRECTORY_VARIABLE);
    set_selection_variables(&mut shell, output.selection);
    if let Some(working_directory) = &settings.working_directory {
        shell.current_dir(working_directory);
    }
    // Standard output is reserved for the report.
    shell.stdout(io::stderr());
    let Some(status) = run_command(&mut shell, settings.timeout)? else {
        bail!("cmd:{command} timed out after {} s", settings.timeout.unwrap_or_default().as_secs());
    };
    ensure!(status.success(), "cmd:{command} ended with {status}");
    ensure!(
        fs::metadata(output.path).is_ok_and(|metadata| metadata.len() > 0),
        "cmd:{command} wrote nothing to the file that PARITY_TRACE names"
    );
    Ok(())
}

/// Formats one line of token ids per batch. The number of `|` separators before an id is its sequence index.
fn format_probe(probe: &Probe) -> Result<String> {
    const MAX_SEQUENCE_COUNT: u32 = 4096;
    let mut text = String::new();
    for batch in &probe.batches {
        let mut fields = Vec::new();
        let mut previous_seq = 0;
        for ForwardCall { start, tokens } in batch {
            ensure!(
                start.seq < MAX_SEQUENCE_COUNT,
                "sequence {} is out of range for cmd:, which supports sequences 0 to {}",
                start.seq,
                MAX_SEQUENCE_COUNT - 1
            );
            fields.extend(iter::repeat_n("|".to_owned(), start.seq.saturating_sub(previous_seq) as usize));
            fields.extend(tokens.iter().map(ToString::to_string));
            previous_seq = start.seq;
        }
        text += &fields.join(" ");
        text.push('\n');
    }
    Ok(text)
}

/// Sets the environment variables that restrict a recorder to `selection`.
fn set_selection_variables(shell: &mut Command, selection: &Selection) {
    if let Some(layers) = &selection.layers {
        shell.env("PARITY_LAYERS", layers.iter().join(","));
    }
    if selection.detail == Detail::Layers && selection.extra_stages.is_empty() {
        shell.env("PARITY_DETAIL", "layers");
    }
    if let Some(value_count) = selection.max_value_count {
        shell.env("PARITY_FIRST", value_count.to_string());
    }
}
