//! The mathematics of each op on the CPU, one file per op, generic over f32 and f64.
//!
//! A kernel takes as a closure each part that a fault can change, and reports its intermediate values to a
//! [`KernelRounding`]. So the engine, the replay and the faults share one implementation.

pub mod activation;
pub mod attention;
pub mod elementwise;
pub mod embedding;
pub mod experts;
mod kernel_rounding;
pub mod linear;
pub mod norm;
pub mod rope;
pub mod softmax;

pub use kernel_rounding::{KernelRounding, NoRounding};
