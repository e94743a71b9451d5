//! Runs a comparison with llama.cpp from a Rust test.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::options::Options;
use super::registry::ThreadTapGuard;
use super::state::Tap;

/// Records the calls that `run_engine` makes on this thread, and compares the trace with llama.cpp on the GGUF file
/// `model`. It runs the executable in `PARITY_BIN`, or else `llama-parity` from the `PATH`.
///
/// # Panics
/// With the report if the verdict is not PASS, or with the error if recording or comparing fails.
#[track_caller]
pub fn assert_parity(model: impl AsRef<Path>, run_engine: impl FnOnce()) {
    if let Err(error) = record_and_compare(model.as_ref(), run_engine) {
        panic!("{error:#}");
    }
}

fn record_and_compare(model_path: &Path, run_engine: impl FnOnce()) -> Result<()> {
    let directory = tempfile::tempdir().context("cannot create a temporary directory")?;
    let trace_path = directory.path().join("test.jsonl");
    let tap = Tap::create(Options::from_trace_path(trace_path.clone())?)?;
    let guard = ThreadTapGuard::new(tap.clone());
    run_engine();
    drop(guard);
    #[cfg(feature = "cuda")]
    tap.flush_capture();
    if let Some(error) = tap.get_error() {
        bail!("{error:#}");
    }
    tap.calls.get_last_call().context("the engine recorded nothing on the test's thread")?;
    let binary = env::var_os("PARITY_BIN").unwrap_or("llama-parity".into());
    let output = Command::new(&binary).arg("compare").arg(trace_path).arg("-m").arg(model_path).output();
    let output = output.with_context(|| format!("cannot run {}; install it, or set PARITY_BIN", binary.display()))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    Ok(())
}
