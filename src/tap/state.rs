//! The state of one recording: its trace writer, its forward calls and its first error.

use std::io::{self, Write};
use std::panic::Location;
use std::sync::{Arc, OnceLock};
#[cfg(feature = "cuda")]
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};

use super::calls::CallTracker;
#[cfg(feature = "cuda")]
use super::capture::Capture;
use super::options::Options;
use crate::trace::{Dtype, Encoding, Position, RecordInfo, Recorder};

/// A trace that is being recorded.
pub struct Tap {
    pub recorder: Recorder,
    pub calls: CallTracker,
    first_error: OnceLock<anyhow::Error>,
    /// `None` until the first record from device memory.
    #[cfg(feature = "cuda")]
    capture: Mutex<Option<Capture>>,
}

impl Tap {
    pub fn create(options: Options) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            recorder: Recorder::create(&options.path, &options.header, options.selection, Encoding::SideFile)?,
            calls: CallTracker::new(options.max_call_count),
            first_error: OnceLock::new(),
            #[cfg(feature = "cuda")]
            capture: Mutex::default(),
        }))
    }

    /// Returns the error that stopped the recording, if any.
    pub fn get_error(&self) -> Option<&anyhow::Error> {
        self.first_error.get()
    }

    /// Runs `operation` unless an earlier one has failed. The first error is stored and printed.
    pub fn run_unless_failed(self: &Arc<Self>, operation: impl FnOnce(&Arc<Self>) -> Result<()>) {
        if self.get_error().is_none()
            && let Err(error) = operation(self)
            && self.first_error.set(error).is_ok()
            && let Some(error) = self.get_error()
        {
            print_error(error);
        }
    }

    /// Validates the shape of `value_count` values against the open forward call, and returns their record's metadata.
    /// Returns `None` if the call or the checkpoint is not selected.
    pub fn prepare_record(
        &self,
        name: String,
        dtype: Dtype,
        width: usize,
        value_count: usize,
        origin: &'static Location,
    ) -> Result<Option<RecordInfo>> {
        let Some(call) = self.calls.get_open_call().context(origin)? else { return Ok(None) };
        if let Ok(checkpoint) = name.parse()
            && !self.recorder.get_selection().covers_checkpoint(checkpoint)
        {
            return Ok(None);
        }
        ensure!(
            value_count.is_multiple_of(width),
            "{origin}: {name} has {value_count} values, expected a multiple of width {width}"
        );
        let row_count = value_count.checked_div(width).unwrap_or(0);
        ensure!(
            (1..=call.token_count).contains(&row_count),
            "{origin}: {name} has shape [{row_count}, {width}], expected 1 to {} non-empty rows",
            call.token_count
        );
        Ok(Some(RecordInfo { name, start: call.locate_last_rows(row_count), width, dtype, origin: Some(origin) }))
    }

    /// Writes an end mark at `end`. If device copies are in use, it is queued behind the pending records.
    pub fn write_end_mark(self: &Arc<Self>, end: Position) -> Result<()> {
        let write_mark = move |tap: &Arc<Self>| Ok(tap.recorder.end(end)?);
        #[cfg(feature = "cuda")]
        if let Some(capture) = &mut *self.lock_capture() {
            let tap = self.clone();
            return capture.enqueue_callback(move || {
                tap.run_unless_failed(write_mark);
                Ok(())
            });
        }
        write_mark(self)
    }

    #[cfg(feature = "cuda")]
    pub fn lock_capture(&self) -> MutexGuard<'_, Option<Capture>> {
        self.capture.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Blocks until all pending records from device memory are written.
    #[cfg(feature = "cuda")]
    pub fn flush_capture(self: &Arc<Self>) {
        self.run_unless_failed(|tap| tap.lock_capture().as_mut().map_or(Ok(()), Capture::flush));
    }
}

/// Reports to standard error that `error` has stopped the recording. Unlike `eprintln!`, it cannot panic.
pub fn print_error(error: &anyhow::Error) {
    let _ = writeln!(io::stderr(), "parity: {error:#}; recording has stopped");
}
