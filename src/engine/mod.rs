//! Runs a graph, on the CPU or on CUDA, and records its checkpoints.

mod config;
pub mod cpu;
pub mod cuda;
mod forward_call;
mod interface;
mod recording;

pub use config::EngineConfig;
pub use forward_call::{ForwardCall, LogitRows};
pub use interface::Engine;
use recording::BUILD;
pub use recording::RecordingConfig;
