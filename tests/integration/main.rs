//! The integration tests. Most of them run the `llama-parity` binary in a temporary directory.
//!
//! A test has `gpu` in its path if and only if it needs a GPU, so `--ignored gpu` and `--ignored --skip gpu` partition
//! the ignored tests. All tests share one process: none may set an environment variable or the working directory.

mod common;

mod architectures;
mod assertion;
mod bisect;
mod custom_graphs;
mod diagnosis;
mod engines;
mod export;
mod external_engines;
mod failures;
mod files;
mod gpu;
mod guides;
mod kernels;
mod models;
mod original_weights;
mod probes;
mod real_models;
mod recorders;
mod releases;
mod repeat;
mod reports;
mod run_context;
mod sketches;
mod stored_files;
mod suite;
mod tolerances;
mod trace_format;
mod trace_properties;
mod trace_variants;
mod verdicts;
mod worker;
