//! A divergence: a wrong computation, with its location, its side and its explanation.

use schemars::JsonSchema;
use serde::Serialize;

use super::Side;
use crate::diagnosis::{FaultExplanation, FaultScope, LocalErrorEvidence, SuspectRange};
use crate::fault::{Cause, DequantizationFault, HeadLayout};
use crate::graph::{CheckpointOrder, Rank};
use crate::trace::{Checkpoint, Position, Token};

#[derive(Clone, Debug)]
pub struct Divergence {
    /// The first checkpoint that is wrong. For a recorded weight, the checkpoint that uses it.
    pub checkpoint: Checkpoint,
    /// The first position that is wrong.
    pub position: Position,
    pub attribution: Attribution,
    pub explanation: Explanation,
    pub scope: Option<FaultScope>,
    pub evidence: Option<LocalErrorEvidence>,
    pub suspect_range: Option<SuspectRange>,
    /// The source location in the engine that recorded the row.
    pub origin: Option<String>,
    /// Whether it appears only in the run with kernel fusion on.
    pub is_fused_only: bool,
    /// Whether the side is the pinned llama.cpp and no cause fits, so that the graph may be wrong instead.
    pub is_graph_suspect: bool,
}

/// What has the fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Attribution {
    Candidate,
    Reference,
    Both,
    /// The GGUF file, against the original weights that it was converted from.
    Model,
    Unknown,
}

impl From<Side> for Attribution {
    fn from(side: Side) -> Self {
        if side == Side::Candidate { Self::Candidate } else { Self::Reference }
    }
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum Explanation {
    /// The original model differs from the GGUF's graph in this way.
    OriginalModel { fault: FaultExplanation },
    /// The GGUF's Q and K weights are not in the layout that its architecture requires.
    FileHeadLayout { expected: HeadLayout },
    /// The logits omit tokens that the model uses.
    MissingLogits { logit_count: usize, vocabulary_size: usize, missing_count: usize },
    /// With no replay: the sides differ in `failing_row_count` of the `row_count` rows that were compared.
    Diff { failure: DiffFailure, failing_row_count: usize, row_count: usize },
    /// A recorded weight is not the file's.
    Weight { name: String, fault: WeightFault },
    #[serde(untagged)]
    Replay(FaultExplanation),
    #[serde(untagged)]
    Text(TextFault),
}

/// How a row of the diff fails.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum DiffFailure {
    NonFinite {
        non_finite_count: usize,
        value_count: usize,
    },
    /// One sum of a sketch differs by this much.
    SketchOutlier {
        abs_difference: f64,
    },
    Threshold {
        position: Position,
        relative_l2: f64,
        threshold: f64,
    },
    FixedTolerance {
        position: Position,
        max_abs: f64,
    },
}

/// A fault in tokenizing, sampling or detokenizing.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum TextFault {
    DifferentTokens {
        candidate_token: Token,
        reference_token: Token,
    },
    DoubledBos {
        token: Token,
    },
    /// The engine's tokens are not those of llama.cpp's tokenizer for the prompt. `found` is `None` if they end early.
    PromptMismatch {
        found: Option<TokenText>,
        expected: TokenText,
        is_bos_missing: bool,
    },
    SampledOutsideVocabulary {
        token: Token,
        vocabulary_size: usize,
    },
    SampledUnusedToken {
        token: Token,
    },
    /// `tail_probability` is that of the token and all less likely ones.
    SampledImprobableToken {
        token: Token,
        likelier_token_count: usize,
        tail_probability: f64,
    },
    /// `is_undecoded` says whether `found` has the vocabulary's markers for a space or a newline.
    WrongText {
        token: Token,
        found: String,
        expected: String,
        is_undecoded: bool,
    },
}

#[derive(Clone, Debug, Serialize)]
pub struct TokenText {
    pub token: Token,
    /// `None` if the token is outside the vocabulary.
    pub text: Option<String>,
}

/// How a recorded weight differs from the file's.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum WeightFault {
    WrongShape { recorded_width: usize, row_count: usize, width: usize },
    Constant { value: f64 },
    Dequantization { weight_type: String, fault: DequantizationFault },
    OtherTensor { name: String },
    Transposed,
    OffsetByOne,
    Unexplained,
}

/// The order of divergences at one checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    /// Tokens and weights.
    Input,
    Values,
    /// Sampling and detokenizing.
    Output,
}

impl Divergence {
    pub(super) fn new(
        checkpoint: Checkpoint,
        position: Position,
        attribution: impl Into<Attribution>,
        explanation: Explanation,
    ) -> Self {
        Self {
            checkpoint,
            position,
            attribution: attribution.into(),
            explanation,
            scope: None,
            evidence: None,
            suspect_range: None,
            origin: None,
            is_fused_only: false,
            is_graph_suspect: false,
        }
    }

    pub fn get_cause(&self) -> Cause {
        match &self.explanation {
            Explanation::Replay(fault) | Explanation::OriginalModel { fault } => fault.get_cause(),
            Explanation::FileHeadLayout { .. } => Cause::QkPermutation,
            Explanation::MissingLogits { .. } => Cause::TailDropped,
            Explanation::Diff { failure: DiffFailure::NonFinite { .. }, .. } => Cause::NonFinite,
            Explanation::Diff { .. } => Cause::Unknown,
            Explanation::Weight { fault, .. } => fault.get_cause(),
            Explanation::Text(fault) => fault.get_cause(),
        }
    }

    /// Returns the name of the recorded weight, if this is a divergence of one.
    pub fn get_weight_name(&self) -> Option<&str> {
        if let Explanation::Weight { name, .. } = &self.explanation { Some(name) } else { None }
    }

    /// Returns whether both are in the same checkpoint, or in the same recorded weight.
    pub fn has_same_subject(&self, other: &Self) -> bool {
        self.checkpoint == other.checkpoint && self.get_weight_name() == other.get_weight_name()
    }

    pub(super) fn get_phase(&self) -> Phase {
        match self.get_cause() {
            _ if self.get_weight_name().is_some() => Phase::Input,
            Cause::Tokens => Phase::Input,
            Cause::Sampling | Cause::Detokenizer => Phase::Output,
            _ => Phase::Values,
        }
    }

    pub(super) fn get_sort_key(&self, order: &CheckpointOrder) -> (Rank, Phase) {
        (order.get_rank(self.checkpoint), self.get_phase())
    }
}

impl TextFault {
    fn get_cause(&self) -> Cause {
        match self {
            Self::DifferentTokens { .. } | Self::DoubledBos { .. } | Self::PromptMismatch { .. } => Cause::Tokens,
            Self::SampledOutsideVocabulary { .. }
            | Self::SampledUnusedToken { .. }
            | Self::SampledImprobableToken { .. } => Cause::Sampling,
            Self::WrongText { .. } => Cause::Detokenizer,
        }
    }
}

impl WeightFault {
    fn get_cause(&self) -> Cause {
        match self {
            Self::WrongShape { recorded_width, row_count, .. } if recorded_width == row_count => {
                Cause::WeightTransposed
            }
            Self::WrongShape { .. } | Self::Constant { .. } | Self::OtherTensor { .. } => Cause::WrongWeight,
            Self::Dequantization { .. } => Cause::Dequantization,
            Self::Transposed => Cause::WeightTransposed,
            Self::OffsetByOne => Cause::NormOffset,
            Self::Unexplained => Cause::Unknown,
        }
    }
}

/// Adds `divergence` to `divergences`. If another side has the same cause there, it attributes that one to both instead.
pub(super) fn merge_divergence(divergences: &mut Vec<Divergence>, divergence: Divergence) {
    let is_counterpart = |listed: &&mut Divergence| {
        listed.has_same_subject(&divergence)
            && listed.get_cause() == divergence.get_cause()
            && listed.attribution != divergence.attribution
    };
    match divergences.iter_mut().find(is_counterpart) {
        // A difference between the sides' token lists has no side until a replay shows which list is wrong.
        Some(listed) if matches!(listed.explanation, Explanation::Text(TextFault::DifferentTokens { .. })) => {
            if listed.position == divergence.position { *listed = divergence } else { divergences.push(divergence) }
        }
        Some(listed) => listed.attribution = Attribution::Both,
        None => divergences.push(divergence),
    }
}
