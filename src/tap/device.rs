//! Records from device memory without synchronizing with the GPU.

use std::ffi::c_int;
use std::fmt::Display;
use std::panic::Location;
use std::sync::Once;

use anyhow::Result;
use cudarc::driver::{CudaStream, DevicePtr};

use super::capture::Capture;
use super::registry::{ENVIRONMENT_TAP, with_active_tap};
use crate::trace::Element;

/// Like [`record`](super::record), for device memory. The copy is enqueued on `stream`, so the next kernel on that
/// stream may overwrite `values`. Pending records are written at process exit.
#[inline]
#[track_caller]
pub fn record_device<T: Element>(
    stream: &CudaStream,
    checkpoint: impl Display,
    width: usize,
    values: &impl DevicePtr<T>,
) {
    let origin = Location::caller();
    with_active_tap(|tap| {
        let Some(info) = tap.prepare_record(checkpoint.to_string(), T::DTYPE, width, values.len(), origin)? else {
            return Ok(());
        };
        let mut capture_guard = tap.lock_capture();
        let capture = match &mut *capture_guard {
            Some(capture) => capture,
            empty_slot => empty_slot.insert(create_capture(stream)?),
        };
        let (address, _read_guard) = values.device_ptr(stream);
        let tap = tap.clone();
        let write_record = move |bytes: &[u8]| {
            tap.run_unless_failed(|tap| Ok(tap.recorder.write_record(&info, bytes)?));
            Ok(())
        };
        // SAFETY: `address` points to `num_bytes()` bytes, and `values` is borrowed until the copy is enqueued.
        unsafe { capture.enqueue_copy(stream, address, values.num_bytes(), write_record) }
    });
}

/// Creates a capture in the context of `stream`, and registers the exit handler that flushes pending records.
fn create_capture(stream: &CudaStream) -> Result<Capture> {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> c_int;
    }
    extern "C" fn flush_at_exit() {
        if let Some(tap) = &*ENVIRONMENT_TAP {
            tap.flush_capture();
        }
    }
    // Exit handlers run in reverse order, so one registered after CUDA initialization runs before CUDA shuts down.
    static REGISTER_HANDLER: Once = Once::new();
    REGISTER_HANDLER.call_once(|| _ = atexit(flush_at_exit));
    Capture::new(stream.context(), Capture::DEFAULT_RING_SIZE)
}
