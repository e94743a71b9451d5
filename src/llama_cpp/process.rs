//! The parent's handle to the child process.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;

use super::protocol::{CHILD_COMMAND, LoadRequest, receive_message, send_message};

/// The number of trailing log lines in an error. llama.cpp logs the cause, and then a line for each of two callers.
const MAX_ERROR_LINE_COUNT: usize = 4;

pub(super) struct ChildProcess {
    child: Child,
    /// The child's standard input. It carries replies too, so that a patched llama.cpp may print to standard output.
    socket: UnixStream,
    /// The child's standard output and standard error.
    log_file: File,
}

impl ChildProcess {
    /// Starts the child, and waits until it has loaded the model. `timeout` applies to each request.
    pub fn spawn(request: &LoadRequest, timeout: Option<Duration>) -> Result<Self> {
        let (socket, child_socket) = UnixStream::pair()?;
        let log_file = tempfile::tempfile().context("cannot create a temporary file for llama.cpp's log")?;
        socket.set_read_timeout(timeout)?;
        let child = Command::new(std::env::current_exe()?)
            .arg(CHILD_COMMAND)
            .env("GGML_NO_BACKTRACE", "1")
            // Ctrl-C then signals only the parent. The child exits when the parent does.
            .process_group(0)
            .stdin(OwnedFd::from(child_socket))
            .stdout(log_file.try_clone()?)
            .stderr(log_file.try_clone()?)
            .spawn()
            .context("cannot start llama.cpp")?;
        let mut process = Self { child, socket, log_file };
        process.send_request(request).with_context(|| format!("cannot load {}", request.model_path.display()))?;
        Ok(process)
    }

    /// Sends `request`, and returns the reply.
    pub fn send_request(&mut self, request: &impl Serialize) -> Result<Vec<u8>> {
        let message = serde_json::to_vec(request)?;
        match send_message(&self.socket, &message).and_then(|()| receive_message(&self.socket)) {
            Ok(reply) => Ok(reply),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Err(anyhow!("llama.cpp did not respond within the timeout"))
            }
            Err(_) => Err(self.read_exit_error()?),
        }
    }

    /// Waits for the child to exit, and returns an error with its exit status and its last log lines.
    fn read_exit_error(&mut self) -> Result<anyhow::Error> {
        let status = self.child.wait()?;
        let mut log_bytes = Vec::new();
        self.log_file.rewind()?;
        self.log_file.read_to_end(&mut log_bytes)?;
        let log = String::from_utf8_lossy(&log_bytes);
        let is_informative = |line: &&str| !line.is_empty() && !line.ends_with("failed to load model");
        let lines: Vec<_> = log.lines().map(str::trim).filter(is_informative).collect();
        let log_tail = lines[lines.len().saturating_sub(MAX_ERROR_LINE_COUNT)..].join("; ");
        let summary = match status.code() {
            Some(code) => format!("llama.cpp exited with status {code}"),
            None => format!("llama.cpp crashed ({status})"),
        };
        Ok(if log_tail.is_empty() {
            anyhow!("{summary} and logged no error")
        } else {
            anyhow!("{summary}: {log_tail}")
        })
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        // The child completes each request before it replies, so it needs no graceful shutdown.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
