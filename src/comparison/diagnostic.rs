//! Warnings and notes. A divergence, the third type of diagnostic, is in `divergence.rs`.

use std::path::PathBuf;

use serde::Serialize;

use super::Side;
use crate::fault::HeadLayout;
use crate::trace::{Checkpoint, Position, Token};

/// A reason why the evidence cannot support a pass. It makes the verdict inconclusive, unless there is a divergence.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "id", rename_all = "kebab-case")]
pub enum Warning {
    /// A forward call stops halfway, or has no end mark.
    TruncatedTrace {
        side: Side,
        #[serde(skip)]
        path: PathBuf,
    },
    /// Neither trace has a header or tokens, and they start at different positions.
    MisalignedPositions {
        candidate_start: usize,
        reference_start: usize,
    },
    ImplausibleReferenceLogit {
        magnitude: f64,
        position: Position,
    },
    NoCommonRows,
    /// The candidate's other names are unknown.
    OnlyEmbeddingCompared,
    OnlyPositionZeroCompared,
    /// Every local error is within tolerance, but the error from the tokens to this checkpoint is not.
    EndToEndErrorExceeded {
        checkpoint: Checkpoint,
    },
    /// The sides may have selected different experts here, and no replay covers the candidate from here on.
    PossibleExpertTie {
        checkpoint: Checkpoint,
    },
    EngineFailed {
        side: Side,
    },
    /// A `cmd:` engine fed only part of a baseline's tokens.
    IncompleteProbe {
        engine: String,
    },
    RunsRecordedDifferentRows,
}

/// A fact about the evidence that does not change the verdict.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "id", rename_all = "kebab-case")]
pub enum Note {
    Sketch {
        side: Side,
    },
    SkippedLines {
        side: Side,
        line_count: usize,
    },
    /// The trace called `name` lists no tokens. If that is `None`, neither does.
    TokensAssumed {
        name: Option<String>,
    },
    TokensRecovered {
        name: String,
        token_count: usize,
    },
    PositionsMissingFromReference {
        missing_count: usize,
        position_count: usize,
    },
    /// The user's prompt, which both sides were fed, starts with BOS twice.
    DoubledBos {
        token: Token,
    },
    /// The side uses LongRoPE's long factors in a context that does not require them.
    LongRopeFactors {
        side: Side,
    },
    /// The side has Q and K in the other layout, with the matching RoPE pairing.
    OtherHeadLayout {
        side: Side,
        layout: HeadLayout,
    },
    /// Both sides agree with each other and differ from the graph, with no known cause, so the diff decided.
    BothSidesDifferFromGraph {
        checkpoint: Checkpoint,
    },
    /// As the warning, but the candidate's replay covers the rest.
    PossibleExpertTie {
        checkpoint: Checkpoint,
    },
    /// A `cmd:` engine fed only part of the probe.
    IncompleteProbe {
        engine: String,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Diagnostics {
    pub warnings: Vec<Warning>,
    pub notes: Vec<Note>,
}

impl Diagnostics {
    /// Adds `warning` unless an equal one is present.
    pub(super) fn add_warning(&mut self, warning: Warning) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    /// Adds `note` unless an equal one is present.
    pub(super) fn add_note(&mut self, note: Note) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}
