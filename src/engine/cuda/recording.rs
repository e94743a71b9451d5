//! Copies the CUDA engine's checkpoints from device memory to the trace.

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, result};

use crate::tap::capture::Capture;
use crate::trace::{self, Checkpoint, Dtype, Position, RecordInfo, Recorder};

/// How checkpoints are copied to the host. Both modes produce the same trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureMode {
    /// Copies through a device ring buffer and a pinned ring buffer, each of this size in bytes.
    Async { ring_size: usize },
    /// Synchronizes the stream after each copy.
    Blocking,
}

impl CaptureMode {
    pub const DEFAULT_RING_SIZE: usize = Capture::DEFAULT_RING_SIZE;
}

impl Default for CaptureMode {
    fn default() -> Self {
        Self::Async { ring_size: Self::DEFAULT_RING_SIZE }
    }
}

/// The f32 rows of a checkpoint, in device memory that outlives the [`DeviceRecorder`].
pub struct DeviceRows {
    pub checkpoint: Checkpoint,
    pub start: Position,
    pub address: CUdeviceptr,
    pub row_count: usize,
    pub column_count: usize,
}

impl DeviceRows {
    fn count_bytes(&self) -> usize {
        self.row_count * self.column_count * size_of::<f32>()
    }
}

pub struct DeviceRecorder {
    stream: Arc<CudaStream>,
    recorder: Arc<Recorder>,
    /// `None` in [`CaptureMode::Blocking`].
    capture: Option<Capture>,
}

impl DeviceRecorder {
    pub fn new(stream: &Arc<CudaStream>, recorder: Recorder, mode: CaptureMode) -> Result<Self> {
        let capture = match mode {
            CaptureMode::Async { ring_size } => Some(Capture::new(stream.context(), ring_size)?),
            CaptureMode::Blocking => None,
        };
        Ok(Self { stream: stream.clone(), recorder: Arc::new(recorder), capture })
    }

    /// Records `checkpoints`, which must be contiguous in device memory, with one stream-ordered copy.
    pub fn record_rows(&mut self, checkpoints: Vec<DeviceRows>) -> Result<()> {
        let recorder = self.recorder.clone();
        let source = checkpoints[0].address;
        let byte_count = checkpoints.iter().map(DeviceRows::count_bytes).sum();
        let write_records = move |bytes: &[u8]| {
            let records = checkpoints.iter().map(|rows| {
                let entry = RecordInfo::new(rows.checkpoint, rows.start, rows.column_count, Dtype::F32);
                (entry, &bytes[(rows.address - source) as usize..][..rows.count_bytes()])
            });
            Ok(recorder.write_records(&records.collect::<Vec<_>>())?)
        };
        if let Some(capture) = &mut self.capture {
            // SAFETY: `checkpoints` occupy `byte_count` bytes at `source`, in memory that outlives `self`.
            return unsafe { capture.enqueue_copy(&self.stream, source, byte_count, write_records) };
        }
        let mut bytes = vec![0; byte_count];
        // SAFETY: `bytes` has length `byte_count`, and the stream is synchronized before it is read or dropped.
        unsafe { result::memcpy_dtoh_async(&mut bytes, source, self.stream.cu_stream()) }?;
        self.stream.synchronize()?;
        write_records(&bytes)
    }

    /// Calls `write_record` after all previously recorded checkpoints have been written.
    pub fn enqueue_write(
        &mut self,
        write_record: impl FnOnce(&Recorder) -> trace::Result<()> + Send + 'static,
    ) -> Result<()> {
        let recorder = self.recorder.clone();
        let callback = move || Ok(write_record(&recorder)?);
        match &mut self.capture {
            Some(capture) => capture.enqueue_callback(callback),
            None => callback(),
        }
    }

    pub fn flush(&mut self) -> Result<()> {
        self.capture.as_mut().map_or(Ok(()), Capture::flush)
    }
}
