//! Copies tensors from the GPU to a writer thread without blocking the forward pass.
//!
//! Engines reuse their buffers, so a tensor is first copied, in stream order, into a ring buffer on the device. A
//! second stream waits on an event and copies it to the same offset of a pinned ring buffer. The writer thread waits on
//! another event and passes the bytes to a callback. If the ring is full the producer blocks, so no data is dropped.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow, ensure};
use cudarc::driver::sys::{CUdeviceptr, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, PinnedHostSlice, result};

/// Runs on the writer thread with all bytes of one copy.
type Callback = Box<dyn FnOnce(&[u8]) -> Result<()> + Send>;

/// A contiguous range of the pinned ring.
struct RingChunk {
    bytes: *const [u8],
    /// Completes when `bytes` is valid.
    copied: CudaEvent,
}

// SAFETY: the writer thread has exclusive access to a chunk from when it is sent until the writer releases it.
unsafe impl Send for RingChunk {}

/// A copy that spans several chunks is sent as several messages, and only the last has the callback.
struct Message {
    chunk: Option<RingChunk>,
    callback: Option<Callback>,
}

pub struct Capture {
    device_ring: CUdeviceptr,
    pinned_ring: PinnedHostSlice<u8>,
    copy_stream: Arc<CudaStream>,
    /// The offset of the next chunk in both rings.
    write_offset: usize,
    /// The number of free bytes from `write_offset` onward, with wraparound.
    free_bytes: usize,
    /// The size of each chunk that the writer thread has released.
    released_sizes: Receiver<usize>,
    writer: Option<(Sender<Message>, JoinHandle<Result<()>>)>,
}

impl Capture {
    /// The default size of each ring, in bytes.
    pub const DEFAULT_RING_SIZE: usize = 64 << 20;

    /// Allocates two rings of `ring_size` bytes, and starts the writer thread.
    pub fn new(context: &Arc<CudaContext>, ring_size: usize) -> Result<Self> {
        let ring_size = ring_size.max(1);
        let copy_stream = context.new_stream()?;
        // SAFETY: each chunk is written before it is read. The flags are 0 because cudarc's default, write-combined
        // memory, is slow to read on the host.
        let pinned_ring = unsafe { context.alloc_pinned_with_flags(ring_size, 0) }?;
        // SAFETY: each chunk is written before it is read.
        let device_ring = unsafe { result::malloc_sync(ring_size) }?;
        let (message_sender, messages) = mpsc::channel();
        let (release_sender, released_sizes) = mpsc::channel();
        let writer_thread = thread::Builder::new().spawn(move || run_writer(messages, release_sender))?;
        Ok(Self {
            device_ring,
            pinned_ring,
            copy_stream,
            write_offset: 0,
            free_bytes: ring_size,
            released_sizes,
            writer: Some((message_sender, writer_thread)),
        })
    }

    /// Enqueues a copy of `byte_count` bytes at `source` on `stream`. The writer thread passes them to `callback`.
    ///
    /// # Safety
    /// `source` must be valid for reads of `byte_count` bytes until `stream` has executed the copy.
    pub unsafe fn enqueue_copy(
        &mut self,
        stream: &CudaStream,
        source: CUdeviceptr,
        byte_count: usize,
        callback: impl FnOnce(&[u8]) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        ensure!(stream.context() == self.copy_stream.context(), "checkpoints can be recorded from one GPU only");
        ensure!(
            stream.capture_status()? == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE,
            "checkpoints cannot be recorded while a CUDA graph is captured"
        );
        let ring_size = self.pinned_ring.len();
        let mut source_offset = 0;
        let mut callback = Some(Box::new(callback) as Callback);
        while source_offset < byte_count {
            // A chunk is at most half of the ring, so that one can be copied while another is written to the trace.
            let chunk_size = (byte_count - source_offset).min(ring_size - self.write_offset).min(ring_size.div_ceil(2));
            while self.free_bytes < chunk_size {
                self.free_bytes += self.released_sizes.recv().map_err(|_| self.take_writer_error())?;
            }
            let device_chunk = self.device_ring + self.write_offset as u64;
            // SAFETY: the chunk is within both rings, and the writer has released it, so no pending copy accesses it.
            let chunk = unsafe {
                result::memcpy_dtod_async(device_chunk, source + source_offset as u64, chunk_size, stream.cu_stream())?;
                self.copy_stream.wait(&stream.record_event(None)?)?;
                let pinned_chunk = self.pinned_ring.as_mut_ptr()?.add(self.write_offset);
                let bytes = std::slice::from_raw_parts_mut(pinned_chunk, chunk_size);
                result::memcpy_dtoh_async(bytes, device_chunk, self.copy_stream.cu_stream())?;
                RingChunk { bytes, copied: self.copy_stream.record_event(None)? }
            };
            source_offset += chunk_size;
            self.write_offset = (self.write_offset + chunk_size) % ring_size;
            self.free_bytes -= chunk_size;
            let callback = if source_offset == byte_count { callback.take() } else { None };
            self.send_message(Message { chunk: Some(chunk), callback })?;
        }
        Ok(())
    }

    /// Enqueues `callback` to run on the writer thread after all previously enqueued callbacks.
    pub fn enqueue_callback(&mut self, callback: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        self.send_message(Message { chunk: None, callback: Some(Box::new(|_| callback())) })
    }

    /// Blocks until all enqueued callbacks have run.
    pub fn flush(&mut self) -> Result<()> {
        let (sender, receiver) = mpsc::channel();
        self.enqueue_callback(move || Ok(sender.send(())?))?;
        receiver.recv().map_err(|_| self.take_writer_error())
    }

    fn send_message(&mut self, message: Message) -> Result<()> {
        let is_sent = self.writer.as_ref().is_some_and(|(sender, _)| sender.send(message).is_ok());
        if is_sent { Ok(()) } else { Err(self.take_writer_error()) }
    }

    /// Joins the writer thread, and returns the error that terminated it.
    fn take_writer_error(&mut self) -> anyhow::Error {
        self.join_writer().err().unwrap_or_else(|| anyhow!("the trace writer thread has exited"))
    }

    fn join_writer(&mut self) -> Result<()> {
        let Some((sender, writer_thread)) = self.writer.take() else { return Ok(()) };
        drop(sender);
        // A callback may drop the last reference to `self`, and the writer thread cannot join itself.
        if writer_thread.thread().id() == thread::current().id() {
            return Ok(());
        }
        writer_thread.join().map_err(|_| anyhow!("the trace writer thread panicked"))?
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        // Errors are ignored here. Callers that need them call `flush` first.
        let _ = self.join_writer();
        let _ = self.copy_stream.synchronize();
        // SAFETY: `copy_stream` waited for every copy into `device_ring`, and has been synchronized.
        let _ = unsafe { result::free_sync(self.device_ring) };
    }
}

/// The writer thread: reassembles the chunks of each copy, runs its callback, and releases the chunks.
fn run_writer(messages: Receiver<Message>, release_sender: Sender<usize>) -> Result<()> {
    let mut reassembled = Vec::new();
    for Message { chunk, callback } in messages {
        let bytes = match &chunk {
            // SAFETY: `bytes` is initialized once `copied` completes, and the ring outlives this thread's callbacks.
            Some(RingChunk { bytes, copied }) => copied.synchronize().map(|()| unsafe { &**bytes })?,
            None => &[],
        };
        if callback.is_none() || !reassembled.is_empty() {
            reassembled.extend_from_slice(bytes);
        }
        if let Some(callback) = callback {
            callback(if reassembled.is_empty() { bytes } else { &reassembled })?;
            reassembled.clear();
        }
        release_sender.send(bytes.len())?;
    }
    Ok(())
}
