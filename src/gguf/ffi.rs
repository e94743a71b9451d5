//! Shared code for calls into ggml: C strings, ownership of a `gguf_context`, and log capture.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::Once;

use anyhow::Result;
use llama_cpp_sys_2 as sys;

/// An owned `gguf_context`, which contains a file's metadata and tensor descriptors.
pub(super) struct GgufContext(pub NonNull<sys::gguf_context>);

// SAFETY: the context is heap memory with no thread affinity.
unsafe impl Send for GgufContext {}
// SAFETY: `Gguf`, the only owner that is shared between threads, never modifies the context.
unsafe impl Sync for GgufContext {}

impl GgufContext {
    pub fn as_ptr(&self) -> *mut sys::gguf_context {
        self.0.as_ptr()
    }
}

impl Drop for GgufContext {
    fn drop(&mut self) {
        // SAFETY: `self` is the only owner of the context.
        unsafe { sys::gguf_free(self.as_ptr()) }
    }
}

pub(crate) fn path_to_c_string(path: &Path) -> Result<CString> {
    Ok(CString::new(path.as_os_str().as_encoded_bytes())?)
}

/// # Safety
/// `pointer` must point to a valid C string.
pub(super) unsafe fn copy_c_string(pointer: *const c_char) -> String {
    // SAFETY: guaranteed by the caller.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

thread_local!(static FIRST_ERROR: RefCell<String> = RefCell::default());

unsafe extern "C" fn store_first_error(level: sys::ggml_log_level, text: *const c_char, _: *mut c_void) {
    FIRST_ERROR.with_borrow_mut(|first_error| {
        if level == sys::GGML_LOG_LEVEL_ERROR && first_error.is_empty() {
            // SAFETY: ggml passes a valid C string.
            let text = unsafe { copy_c_string(text) };
            *first_error = text.split_once(": ").map_or(&*text, |(_function, message)| message).trim().to_owned();
        }
    });
}

/// Runs `operation` with ggml's log suppressed. Returns its result and the first error that it logged, if any.
pub(super) fn capture_first_error<T>(operation: impl FnOnce() -> T) -> (T, String) {
    static INITIALIZE: Once = Once::new();
    // SAFETY: the callback ignores its user data, and `ggml_cpu_init` has no preconditions.
    INITIALIZE.call_once(|| unsafe {
        sys::llama_log_set(Some(store_first_error), ptr::null_mut());
        // This fills the lookup table for f16 conversion.
        sys::ggml_cpu_init();
    });
    FIRST_ERROR.take();
    (operation(), FIRST_ERROR.take())
}
