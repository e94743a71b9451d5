//! Describes warnings and notes.

use crate::comparison::{Note, Warning};
use crate::fault::HeadLayout;
use crate::report::text::{format_count, format_error};
use crate::trace::{Checkpoint, Token};

pub fn describe_warning(warning: &Warning) -> String {
    match warning {
        Warning::TruncatedTrace { side, path } => {
            format!(
                "The {side}'s trace {} is truncated: a forward call is incomplete, or has no end mark.",
                path.display()
            )
        }
        Warning::MisalignedPositions { candidate_start, reference_start } => format!(
            "The candidate's positions start at {candidate_start} and the reference's at {reference_start}, and neither lists its tokens, so their rows cannot be matched."
        ),
        Warning::ImplausibleReferenceLogit { magnitude, position } => format!(
            "The reference has an implausible logit of magnitude {} at {position}. Check which buffer its recorder reads.",
            format_error(*magnitude)
        ),
        Warning::NoCommonRows => "The sides have no checkpoint and position in common.".into(),
        Warning::OnlyEmbeddingCompared => {
            "Only the embedding was compared. The candidate's other names are not checkpoint names.".into()
        }
        Warning::OnlyPositionZeroCompared => {
            "Only position 0 was compared, where RoPE and attention have no effect. Record two tokens or more.".into()
        }
        Warning::EndToEndErrorExceeded { checkpoint } => format!(
            "Every local error is within tolerance, but at {checkpoint} the sides differ by more than the tolerance of the entire model."
        ),
        Warning::PossibleExpertTie { checkpoint } => describe_expert_tie(*checkpoint),
        Warning::EngineFailed { side } => {
            format!("The {side} failed, so this report covers only what it had recorded.")
        }
        Warning::IncompleteProbe { engine } => describe_incomplete_probe(engine),
        Warning::RunsRecordedDifferentRows => "The repeated runs did not all record the same rows.".into(),
    }
}

pub fn describe_note(note: &Note) -> String {
    match note {
        Note::Sketch { side } => format!("The {side} is a sketch, so rows are compared by their signed sums."),
        Note::SkippedLines { side, line_count } => {
            format!("Skipped {} of the {side} that had no trace data.", format_count(*line_count, "line"))
        }
        Note::TokensAssumed { name: None } => "Neither trace lists its tokens; they are assumed to be the same.".into(),
        Note::TokensAssumed { name: Some(name) } => {
            format!("The trace {name} does not list its tokens; they are assumed to be the other side's.")
        }
        Note::TokensRecovered { name, token_count } => {
            format!("Recovered {} of {name} from its embeddings.", format_count(*token_count, "token id"))
        }
        Note::PositionsMissingFromReference { missing_count, position_count } => {
            format!("The reference lacks {missing_count} of the candidate's {position_count} positions.")
        }
        Note::DoubledBos { token } => describe_doubled_bos(*token),
        Note::LongRopeFactors { side } => {
            format!(
                "The {side} uses RoPE's long-context factors, which is valid for an engine that allocates a long context."
            )
        }
        Note::OtherHeadLayout { side, layout } => {
            format!("The {side}'s Q and K are in {}, with the matching RoPE pairing.", describe_head_layout(*layout))
        }
        Note::BothSidesDifferFromGraph { checkpoint } => format!(
            "At {checkpoint} the sides agree with each other and differ from the replay, with no known cause, so only the diff was used there."
        ),
        Note::PossibleExpertTie { checkpoint } => describe_expert_tie(*checkpoint),
        Note::IncompleteProbe { engine } => describe_incomplete_probe(engine),
    }
}

fn describe_expert_tie(checkpoint: Checkpoint) -> String {
    format!(
        "At {checkpoint} the difference exceeds its threshold, from either a near tie between experts or a fault. From there on, only a replay distinguishes them."
    )
}

fn describe_incomplete_probe(engine: &str) -> String {
    format!("{engine} did not feed all tokens in PARITY_PROBE.")
}

pub fn describe_doubled_bos(token: Token) -> String {
    format!(
        "The prompt starts with BOS, token {token}, twice. The chat template and the tokenizer may each have added one."
    )
}

pub fn describe_head_layout(layout: HeadLayout) -> &'static str {
    match layout {
        HeadLayout::Halves => "Hugging Face's layout (split halves)",
        HeadLayout::Interleaved => "the interleaved layout",
    }
}
