//! What a command line names: engines, commands, traces, models and probes.

pub(crate) mod arguments;
pub mod baseline;
pub mod command;
mod disk_space;
pub mod generate;
#[cfg(feature = "hub")]
mod hub;
mod live_engine;
mod model_name;
pub(crate) mod output_file;
mod probe;
mod probe_request;
mod settings;
pub(crate) mod synth;
mod temporary_trace;
mod trace_source;

pub use live_engine::{Device, LiveEngine};
pub use model_name::open_model;
pub use probe::{Probe, ProbeKind};
pub use probe_request::ProbeRequest;
pub use settings::{EngineSettings, TraceOutput};
pub(crate) use temporary_trace::record_temporary_trace;
pub use trace_source::{ENGINE_SYNTAX, Source};
