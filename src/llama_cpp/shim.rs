//! Safe wrappers for the C shim in `vendor/`.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};

use anyhow::{Context, Result, ensure};

use super::Settings;
use crate::engine::{EngineConfig, ForwardCall};
use crate::gguf::path_to_c_string;
use crate::trace::Token;

#[allow(non_camel_case_types, dead_code)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/shim.rs"));
}

/// Calls a function of the shim's function table, which has no null entries.
macro_rules! call_shim {
    ($api:expr, $function:ident($($argument:expr),*)) => { $api.0.$function.unwrap_unchecked()($($argument),*) };
}

/// Returns an empty string for invalid UTF-8.
///
/// # Safety
/// `pointer` must point to a C string that is valid for `'a`.
unsafe fn borrow_c_string<'a>(pointer: *const c_char) -> &'a str {
    // SAFETY: guaranteed by the caller.
    unsafe { CStr::from_ptr(pointer) }.to_str().unwrap_or_default()
}

/// The shim's function table for one build of llama.cpp.
#[derive(Clone, Copy)]
pub(super) struct Api(&'static sys::parity_api);

impl Api {
    pub fn get_pinned() -> Self {
        // SAFETY: the function returns a pointer to a static table.
        Self(unsafe { &*sys::parity_get_api() })
    }

    /// Loads a shim that was compiled against another build.
    pub fn load_library(shim_path: &Path) -> Result<Self> {
        // SAFETY: the library is compiled from `vendor/shim.cpp`, so the signature matches. It is never unloaded.
        unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(shim_path)?));
            Ok(Self(&*library.get::<unsafe extern "C" fn() -> *const sys::parity_api>("parity_get_api")?()))
        }
    }

    /// Returns an empty string for a release that has no `llama_version`.
    pub fn get_version(self) -> &'static str {
        // SAFETY: the function returns a string literal.
        unsafe { borrow_c_string(call_shim!(self, get_version())) }
    }
}

/// A tensor of the graph that is being computed.
#[derive(Clone, Copy)]
pub(super) struct Tensor<'a> {
    api: Api,
    handle: &'a sys::parity_tensor,
    info: sys::parity_tensor_info,
}

impl<'a> Tensor<'a> {
    fn new(api: Api, handle: &'a sys::parity_tensor) -> Self {
        // SAFETY: `handle` is valid for `'a`.
        Self { api, handle, info: unsafe { call_shim!(api, get_tensor_info(handle)) } }
    }

    /// Returns the name. For the scheduler's copy on another device, such as `CUDA0#name#0`, returns the original's.
    pub fn get_name(&self) -> &'a str {
        // SAFETY: the name is stored in the tensor.
        let name = unsafe { borrow_c_string(self.info.name) };
        name.split('#').nth(1).unwrap_or(name)
    }

    pub fn get_op(&self) -> &'static str {
        // SAFETY: ggml's op names are string literals.
        unsafe { borrow_c_string(self.info.op) }
    }

    pub fn get_type_name(&self) -> &'static str {
        // SAFETY: ggml's type names are string literals.
        unsafe { borrow_c_string(self.info.type_name) }
    }

    pub fn get_shape(&self) -> [usize; 4] {
        self.info.shape
    }

    pub fn get_byte_strides(&self) -> [usize; 4] {
        self.info.strides
    }

    pub fn get_source(&self, index: usize) -> Option<Self> {
        // SAFETY: a node's sources are valid as long as the graph is.
        unsafe { self.info.sources[index].as_ref() }.map(|handle| Self::new(self.api, handle))
    }

    /// Copies the memory that the tensor spans, including any gaps between its strides, as values of `T`.
    pub fn read_data<T: bytemuck::Pod>(&self) -> Vec<T> {
        let mut values = vec![T::zeroed(); self.info.byte_count.div_ceil(size_of::<T>())];
        // SAFETY: `values` has at least `byte_count` bytes.
        unsafe { call_shim!(self.api, read_tensor(self.handle, values.as_mut_ptr().cast())) };
        values
    }
}

/// The tokens of one `llama_decode` call.
#[derive(Default)]
pub(super) struct Batch(Vec<sys::parity_token>);

impl Batch {
    /// Appends the tokens of `call`, and requests logits for all but the first `skipped_row_count`.
    pub fn add_call(&mut self, call: &ForwardCall, slot: usize, skipped_row_count: usize) -> Result<()> {
        for (index, &token) in call.tokens.iter().enumerate() {
            self.0.push(sys::parity_token {
                id: token.try_into()?,
                position: (call.start.pos + index).try_into()?,
                slot: slot.try_into()?,
                has_logits: index >= skipped_row_count,
            });
        }
        Ok(())
    }
}

type NodeVisitor<'a> = &'a mut dyn FnMut(&sys::parity_tensor, bool) -> bool;

pub(super) struct SessionOptions<'a> {
    pub model_path: &'a Path,
    pub backend_directories: &'a [PathBuf],
    pub settings: &'a Settings,
    /// `None` loads only the tokenizer. The eval callback is installed only if this has a recording.
    pub config: Option<&'a EngineConfig>,
}

/// A loaded model and its context. Neither is freed before the process exits.
pub(super) struct Session {
    api: Api,
    handle: NonNull<sys::parity_session>,
    /// Points to a [`NodeVisitor`] during [`Self::decode_batch`], and is null otherwise.
    visitor: &'static Cell<*mut c_void>,
}

unsafe extern "C" fn call_visitor(user_data: *mut c_void, node: *const sys::parity_tensor, is_computed: bool) -> bool {
    // SAFETY: `user_data` is `Session::visitor`, which is null or points to a valid visitor. `node` is valid.
    unsafe {
        let visitor = (*user_data.cast::<Cell<*mut c_void>>()).get().cast::<NodeVisitor>();
        visitor.as_mut().is_some_and(|visit_node| visit_node(&*node, is_computed))
    }
}

impl Session {
    pub fn open(api: Api, options: SessionOptions) -> Result<Self> {
        let SessionOptions { model_path, backend_directories, settings, config } = options;
        let visitor: &Cell<*mut c_void> = Box::leak(Box::default());
        let directories = backend_directories.iter().map(|path| path_to_c_string(path)).collect::<Result<Vec<_>>>()?;
        let directory_pointers: Vec<_> = directories.iter().map(|path| path.as_ptr()).chain([ptr::null()]).collect();
        let model_path = path_to_c_string(model_path)?;
        let backend = CString::new(&*settings.backend)?;
        let cache_type = CString::new(&*settings.cache_type)?;
        let is_recording = config.is_some_and(|config| config.recording.is_some());
        let shim_options = sys::parity_options {
            model_path: model_path.as_ptr(),
            backend_directories: directory_pointers.as_ptr(),
            backend: backend.as_ptr(),
            cache_type: cache_type.as_ptr(),
            vocabulary_only: config.is_none(),
            flash_attention: settings.flash_attention,
            context_length: config.map_or(0, |config| config.context_length).try_into()?,
            max_batch_size: config.map_or(0, |config| config.max_batch_size).try_into()?,
            sequence_count: config.map_or(1, |config| config.sequence_count).try_into()?,
            thread_count: settings.threads.try_into()?,
            eval_callback: is_recording.then_some(call_visitor),
            user_data: ptr::from_ref(visitor).cast_mut().cast(),
        };
        // SAFETY: the strings outlive the call, and `visitor` is never freed.
        let handle = unsafe { call_shim!(api, open_session(&shim_options)) };
        // The shim has logged the cause. The parent omits this generic line from its error.
        let handle = NonNull::new(handle).context("failed to load model")?;
        Ok(Self { api, handle, visitor })
    }

    pub fn get_device_description(&self) -> String {
        // SAFETY: the session is valid, and owns the string.
        unsafe { borrow_c_string(call_shim!(self.api, get_device_description(self.handle.as_ptr()))) }.trim().to_owned()
    }

    pub fn get_vocabulary_size(&self) -> usize {
        // SAFETY: the session is valid.
        unsafe { call_shim!(self.api, get_vocabulary_size(self.handle.as_ptr())) as usize }
    }

    /// Runs `batch`, and returns a row of logits for each token that requests them.
    ///
    /// `visit_node` is called with `false` before each node is computed. If it returns true, it is called again with
    /// `true` after the node is computed.
    pub fn decode_batch(
        &mut self,
        Batch(tokens): &Batch,
        mut visit_node: impl FnMut(Tensor, bool) -> Result<bool>,
    ) -> Result<&[f32]> {
        let api = self.api;
        let token_count = tokens.len().try_into()?;
        let row_count = tokens.iter().filter(|token| token.has_logits).count();
        let mut first_error = None;
        let mut visitor: NodeVisitor = &mut |node, is_computed| {
            if first_error.is_some() {
                return false;
            }
            visit_node(Tensor::new(api, node), is_computed).unwrap_or_else(|error| {
                first_error = Some(error);
                false
            })
        };
        self.visitor.set((&raw mut visitor).cast());
        // SAFETY: the session is valid, and `tokens` and `visitor` outlive the call.
        let logits = unsafe { call_shim!(api, decode_batch(self.handle.as_ptr(), tokens.as_ptr(), token_count)) };
        self.visitor.set(ptr::null_mut());
        if let Some(error) = first_error {
            return Err(error);
        }
        ensure!(!logits.is_null(), "llama_decode failed for the batch at position {}", tokens[0].position);
        // SAFETY: the buffer has `row_count` rows, and is valid until the next call, which needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(logits, row_count * self.get_vocabulary_size()) })
    }

    pub fn tokenize_text(&self, text: &str, add_special: bool) -> Result<Vec<Token>> {
        let session = self.handle.as_ptr();
        let length = text.len().try_into()?;
        // SAFETY: the session is valid, and the shim writes at most `capacity` tokens.
        Ok(read_sized_output(|tokens: *mut Token, capacity| unsafe {
            call_shim!(
                self.api,
                tokenize_text(session, text.as_ptr().cast(), length, add_special, tokens.cast(), capacity)
            )
        }))
    }

    /// Returns an error unless `token` is in the vocabulary.
    fn to_token_id(&self, token: Token) -> Result<i32> {
        let vocabulary_size = self.get_vocabulary_size();
        ensure!(
            (token as usize) < vocabulary_size,
            "token {token} is not in the vocabulary of {vocabulary_size} tokens"
        );
        Ok(token as i32)
    }

    pub fn get_token_bytes(&self, token: Token) -> Result<Vec<u8>> {
        let token_id = self.to_token_id(token)?;
        // SAFETY: the session and `token_id` are valid, and the shim writes at most `capacity` bytes.
        Ok(read_sized_output(|bytes: *mut u8, capacity| unsafe {
            call_shim!(self.api, get_piece(self.handle.as_ptr(), token_id, bytes.cast(), capacity))
        }))
    }

    pub fn is_end_of_generation(&self, token: Token) -> Result<bool> {
        let token_id = self.to_token_id(token)?;
        // SAFETY: the session and `token_id` are valid.
        Ok(unsafe { call_shim!(self.api, is_end_of_generation(self.handle.as_ptr(), token_id)) })
    }
}

/// Calls `write_output` with capacity 0 to get the required capacity, and then with a buffer of that capacity.
fn read_sized_output<T: bytemuck::Pod>(write_output: impl Fn(*mut T, i32) -> i32) -> Vec<T> {
    let capacity = write_output(ptr::dangling_mut(), 0).saturating_abs();
    let mut buffer = vec![T::zeroed(); capacity as usize];
    write_output(buffer.as_mut_ptr(), capacity);
    buffer
}
