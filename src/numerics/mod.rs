//! Op kernels, numeric formats and the tolerance model. Nothing here knows of graphs or checkpoints.

pub mod format;
pub mod kernels;
pub mod logits;
mod matrix;
pub mod rounding;
pub mod simd;
pub mod statistics;
pub mod tolerance;
pub mod top_k;

pub use matrix::{Matrix, Real};
