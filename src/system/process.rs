//! Runs external commands with a timeout.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process_group};

use super::interrupt::{InterruptGuard, check_interrupt};

/// The time between SIGTERM and SIGKILL, in which a command can terminate its own children.
const TERMINATION_GRACE_PERIOD: Duration = Duration::from_secs(2);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Runs `command` in a new process group. Returns its exit status, or `None` if it exceeded `timeout`.
///
/// The process group is terminated if the command fails, times out or is interrupted.
pub fn run_command(command: &mut Command, timeout: Option<Duration>) -> Result<Option<ExitStatus>> {
    let _guard = InterruptGuard::new();
    check_interrupt()?;
    let child = command.stdin(Stdio::null()).process_group(0).spawn();
    let mut child = child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    let should_stop = |elapsed| check_interrupt().is_err() || timeout.is_some_and(|timeout| elapsed > timeout);
    let status = wait_for_exit(&mut child, should_stop)?;
    if status.is_none_or(|status| !status.success()) {
        terminate_process_group(&mut child)?;
    }
    check_interrupt()?;
    Ok(status)
}

fn terminate_process_group(leader: &mut Child) -> Result<()> {
    let group_id = Pid::from_child(leader);
    // Sending a signal fails if every process of the group has already exited.
    let _ = kill_process_group(group_id, Signal::TERM);
    wait_for_exit(leader, |elapsed| elapsed > TERMINATION_GRACE_PERIOD)?;
    let _ = kill_process_group(group_id, Signal::KILL);
    leader.wait()?;
    Ok(())
}

/// Polls `child` until it exits. Returns `None` if `should_stop`, called with the elapsed time, returns true first.
fn wait_for_exit(child: &mut Child, should_stop: impl Fn(Duration) -> bool) -> Result<Option<ExitStatus>> {
    let start_time = Instant::now();
    loop {
        let status = child.try_wait()?;
        if status.is_some() || should_stop(start_time.elapsed()) {
            return Ok(status);
        }
        thread::sleep((start_time.elapsed() / 100).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL));
    }
}
