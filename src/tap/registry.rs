//! Selects the tap that a thread records to: a thread-local override, or else the one configured by the environment.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::Result;

use super::options::Options;
use super::state::{Tap, print_error};

/// The number of taps that may be active: one per [`ThreadTapGuard`], plus one until [`ENVIRONMENT_TAP`] initializes
/// to `None`. When it is 0, a recording function returns after a single branch.
static ACTIVE_TAP_COUNT: AtomicUsize = AtomicUsize::new(1);

/// The process-wide tap, or `None` if `PARITY_TRACE` is not set or initialization failed.
pub static ENVIRONMENT_TAP: LazyLock<Option<Arc<Tap>>> = LazyLock::new(|| {
    let result = Options::from_environment().and_then(|options| options.map(Tap::create).transpose());
    let tap = result.inspect_err(print_error).ok().flatten();
    if tap.is_none() {
        ACTIVE_TAP_COUNT.fetch_sub(1, Ordering::Relaxed);
    }
    tap
});

thread_local!(static THREAD_TAP: RefCell<Option<Arc<Tap>>> = const { RefCell::new(None) });

/// Runs `operation` on this thread's tap, if there is one and it has not failed.
#[inline]
pub fn with_active_tap(operation: impl FnOnce(&Arc<Tap>) -> Result<()>) {
    if ACTIVE_TAP_COUNT.load(Ordering::Relaxed) > 0
        && let Some(tap) = get_active_tap()
    {
        tap.run_unless_failed(operation);
    }
}

#[cold]
fn get_active_tap() -> Option<Arc<Tap>> {
    THREAD_TAP.try_with(|tap| tap.borrow().clone()).ok().flatten().or_else(|| ENVIRONMENT_TAP.clone())
}

/// Overrides this thread's tap until it is dropped.
pub struct ThreadTapGuard {
    previous_tap: Option<Arc<Tap>>,
}

impl ThreadTapGuard {
    pub fn new(tap: Arc<Tap>) -> Self {
        ACTIVE_TAP_COUNT.fetch_add(1, Ordering::Relaxed);
        Self { previous_tap: THREAD_TAP.replace(Some(tap)) }
    }
}

impl Drop for ThreadTapGuard {
    fn drop(&mut self) {
        THREAD_TAP.set(self.previous_tap.take());
        ACTIVE_TAP_COUNT.fetch_sub(1, Ordering::Relaxed);
    }
}
