//! Finds the first checkpoint at which an LLM engine diverges from llama.cpp.
//!
//! With `default-features = false` the crate is only [`tap`], which records from your engine, and [`trace`], the file
//! format. Those need no C++ compiler. The other public modules serve this package's binary, examples and tests.

pub mod tap;
pub mod trace;

#[cfg(feature = "harness")]
pub mod cli;
#[cfg(feature = "harness")]
pub mod comparison;
#[cfg(feature = "harness")]
pub mod engine;
#[cfg(feature = "harness")]
pub mod fault;
#[cfg(feature = "harness")]
pub mod gguf;
#[cfg(feature = "harness")]
pub mod graph;
#[cfg(feature = "harness")]
pub mod llama_cpp;
#[cfg(feature = "harness")]
pub mod source;

#[cfg(feature = "harness")]
mod bisect;
#[cfg(feature = "harness")]
mod diagnosis;
#[cfg(feature = "harness")]
mod numerics;
#[cfg(feature = "harness")]
mod replay;
#[cfg(feature = "harness")]
mod report;
#[cfg(feature = "harness")]
mod suite;
#[cfg(feature = "harness")]
mod system;
