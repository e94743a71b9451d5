//! Handles SIGINT (Ctrl-C) and SIGTERM.
//!
//! By default the handler removes the registered directories and exits. An [`InterruptGuard`] defers the exit.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::{fs, process};

use anyhow::{Result, ensure};

/// 128 + SIGINT, by shell convention.
const INTERRUPTED_EXIT_CODE: i32 = 130;

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
static GUARD_COUNT: AtomicUsize = AtomicUsize::new(0);
static CLEANUP_DIRECTORIES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// While a guard exists, a signal makes [`check_interrupt`] fail instead of exiting, so that the caller can clean up.
pub struct InterruptGuard(());

impl InterruptGuard {
    pub fn new() -> Self {
        install_signal_handler();
        GUARD_COUNT.fetch_add(1, Ordering::SeqCst);
        Self(())
    }
}

impl Drop for InterruptGuard {
    fn drop(&mut self) {
        GUARD_COUNT.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Returns an error if the process has received a signal.
pub fn check_interrupt() -> Result<()> {
    ensure!(!IS_INTERRUPTED.load(Ordering::SeqCst), "interrupted");
    Ok(())
}

/// Locks the list of directories that the signal handler removes before it exits.
pub(super) fn lock_cleanup_directories() -> MutexGuard<'static, Vec<PathBuf>> {
    CLEANUP_DIRECTORIES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn install_signal_handler() {
    static INSTALL: Once = Once::new();
    // This fails only if the program already has a handler, which then stays installed.
    INSTALL.call_once(|| drop(ctrlc::set_handler(handle_signal)));
}

fn handle_signal() {
    IS_INTERRUPTED.store(true, Ordering::SeqCst);
    if GUARD_COUNT.load(Ordering::SeqCst) == 0 {
        // The lock is held until the exit, so that no thread creates another directory.
        let directories = lock_cleanup_directories();
        for directory in directories.iter() {
            let _ = fs::remove_dir_all(directory);
        }
        process::exit(INTERRUPTED_EXIT_CODE);
    }
}
