//! The tolerance model: every threshold on an error, with its derivation. The bounds on search time are in `diagnosis/`.
//!
//! `docs/verdicts.md` gives the formulas. No threshold depends on a model or a layer. Where a constant is described as a
//! margin, its order of magnitude follows from the reason given, and the scorecard is the test of its value.

pub mod diff;
pub mod emulation;
pub mod format;
pub mod hypothesis;
pub mod local_error;
pub mod pattern;
pub mod row_runs;
pub mod tokens;
