//! The CUDA engine. It loads the driver, NVRTC and cuBLAS at run time, so it builds and starts without them.
//!
//! `layout` assigns the graph's tensors to buffers, `plan` lists the tasks of a forward call for each token count, and
//! `program` resolves those tasks to loaded kernels and device addresses.

mod attention;
mod device;
mod engine;
mod fusion;
mod kernels;
mod launch;
mod layout;
mod matvec;
mod memory;
mod offline;
mod plan;
mod program;
mod recording;
mod task;
mod weights;

pub use device::{DeviceProperties, check_availability};
pub use engine::CudaEngine;
pub use offline::compile_kernels;
pub use recording::CaptureMode;
