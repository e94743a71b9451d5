//! Diagnosis: attributes a side's local errors to faults, each listed once with its cause and its scope.
//!
//! A fault hypothesis is a rewrite of the graph. It explains a local error if replaying with it leaves only rounding noise.

mod catalog;
mod diagnoser;
mod evaluator;
mod explanation;
mod fault_group;
mod hypothesis_set;
mod parameter_fit;
mod patterns;
mod search;
mod search_target;

pub use diagnoser::{SequenceDiagnosis, diagnose_sequence};
pub use explanation::{
    ColumnSet, ErrorLocation, ErrorPattern, F16Overflow, FaultDescription, FaultExplanation, FaultScope, LayerScope,
    LocalErrorEvidence, SuspectRange,
};
pub use fault_group::DiagnosedFault;
