//! The result of a comparison.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::Serialize;

use super::{CheckpointSummary, CoverageGap, Diagnostics, DiffDetails, Divergence, RepeatResult};
use crate::numerics::format::{NumericFormat, OperandFormat};
use crate::numerics::tolerance::diff::FixedTolerance;
use crate::numerics::tolerance::local_error::SegmentDepth;
use crate::trace::{CheckpointKind, Header, Token};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    Diverged,
    Inconclusive,
}

#[derive(Clone, Debug)]
pub struct ComparisonResult {
    /// Each independent fault once, in graph order.
    pub divergences: Vec<Divergence>,
    pub diagnostics: Diagnostics,
    pub method: Method,
    pub coverage_gaps: Vec<CoverageGap>,
    pub checkpoints: Vec<CheckpointSummary>,
    /// The candidate and the reference.
    pub sides: [SideSummary; 2],
    /// The tokens of the sequence that diverges first, or else of the longest.
    pub prompt_tokens: Option<Vec<Token>>,
    /// Their text, if the model has a tokenizer.
    pub prompt_text: Option<String>,
    pub repeat: Option<RepeatResult>,
    pub diff_details: Option<DiffDetails>,
}

impl ComparisonResult {
    pub fn get_verdict(&self) -> Verdict {
        if !self.divergences.is_empty() {
            Verdict::Diverged
        } else if !self.diagnostics.warnings.is_empty() {
            Verdict::Inconclusive
        } else {
            Verdict::Pass
        }
    }
}

#[derive(Clone, Debug)]
pub struct SideSummary {
    /// The engine's name, or else the trace's path.
    pub name: String,
    pub header: Header,
    /// The inferred numeric formats, each with the kinds of passing checkpoint that have it.
    pub formats: BTreeMap<NumericFormat, BTreeSet<CheckpointKind>>,
}

/// How the candidate was checked.
#[derive(Clone, Debug)]
pub enum Method {
    /// The tolerances are relative to the RMS of their rows.
    Replay {
        median_tolerance: f64,
        max_tolerance: f64,
        max_depth: SegmentDepth,
    },
    DiffOnly {
        reason: NoReplayReason,
        rule: DiffRule,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "id", rename_all = "kebab-case")]
pub enum NoReplayReason {
    FixedTolerance,
    UnknownTokens,
    NoModel,
    UnsupportedModel {
        reason: String,
    },
    /// The reference was replayed, but the candidate is a sketch, or its tokens are not known.
    CandidateNotReplayable,
}

#[derive(Clone, Copy, Debug)]
pub enum DiffRule {
    Fixed(FixedTolerance),
    /// Thresholds for these operands. If the weight types are not known, they are those for int8.
    Thresholds(Option<OperandFormat>),
}

impl Method {
    /// Returns whether the replay ran, if only on the reference.
    pub fn has_replay(&self) -> bool {
        matches!(self, Self::Replay { .. } | Self::DiffOnly { reason: NoReplayReason::CandidateNotReplayable, .. })
    }
}
