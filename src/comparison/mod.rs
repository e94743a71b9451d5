//! Comparison: runs two sources, validates and diffs their traces, and decides the verdict.
//!
//! It returns typed diagnostics, which `report/` turns into text. `docs/verdicts.md` gives the method.

mod analysis;
mod collector;
mod coverage;
mod diagnostic;
mod diff;
mod diff_analysis;
mod diff_detail;
mod diff_metrics;
mod diff_thresholds;
mod divergence;
mod input;
mod logit_agreement;
mod model_check;
mod original_weights;
mod repeat;
mod replay_analysis;
mod result;
mod runner;
mod side_replay;
mod summary;
mod text_checks;
mod validation;
mod verdict;
mod weight_checks;

pub use collector::ComparisonRequest;
pub use coverage::CoverageGap;
pub use diagnostic::{Diagnostics, Note, Warning};
pub use diff::RowDiff;
pub use diff_detail::{CheckpointDetail, DiffDetails};
pub use diff_metrics::DiffMetrics;
pub use divergence::{Attribution, DiffFailure, Divergence, Explanation, TextFault, TokenText, WeightFault};
pub use input::{ComparisonInput, Side, SideInput};
pub use logit_agreement::LogitAgreement;
pub use model_check::check_trace_against_model;
pub use repeat::{RepeatResult, RunDifference};
pub use result::{ComparisonResult, DiffRule, Method, NoReplayReason, SideSummary, Verdict};
pub use runner::{run_comparison, run_with_partial_report};
pub use summary::{CheckpointStatus, CheckpointSummary, RowSummary, SummarySubject};
pub use verdict::compare_traces;

pub use crate::numerics::tolerance::diff::FixedTolerance;
