//! The output and the state of child processes.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::Value;

pub struct CommandOutput {
    /// The exit status, or -1 if a signal terminated the process.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    /// Runs `command` to completion.
    pub fn from_command(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            status: output.status.code().unwrap_or(-1),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    #[track_caller]
    pub fn parse_json(&self) -> Value {
        serde_json::from_str(&self.stdout).expect(&self.stderr)
    }
}

/// Returns whether the process `pid` no longer exists, or is a zombie.
pub fn has_exited(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", pid.trim())).ok().is_none_or(|state| state.contains(") Z "))
}

/// Polls `condition` until it is true, and panics with `description` at the timeout.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    const TIMEOUT: Duration = Duration::from_secs(120);
    const POLL_INTERVAL: Duration = Duration::from_millis(20);
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "timed out after {TIMEOUT:?} waiting until {description}");
        thread::sleep(POLL_INTERVAL);
    }
}
