//! Describes a divergence: its explanation, its numbers, and what to record next.

use super::describe_scope;
use super::diagnostic::{describe_doubled_bos, describe_head_layout};
use super::fault::{describe_dequantization, describe_fault};
use crate::comparison::{DiffFailure, Divergence, Explanation, TextFault, TokenText, WeightFault};
use crate::diagnosis::{ColumnSet, ErrorLocation, ErrorPattern, F16Overflow, FaultDescription, FaultExplanation};
use crate::report::text::{format_count, format_error, format_indices, format_list};

pub fn describe_divergence(divergence: &Divergence) -> String {
    let mut text = match &divergence.explanation {
        Explanation::Replay(fault) => describe_replay_fault(fault),
        Explanation::OriginalModel { fault } => {
            format!("The original model differs from the GGUF. In the original: {}", describe_replay_fault(fault))
        }
        Explanation::FileHeadLayout { expected } => format!(
            "The GGUF's Q and K weights are in {}; this architecture requires {}. Fix the conversion.",
            describe_head_layout(expected.get_opposite()),
            describe_head_layout(*expected)
        ),
        Explanation::MissingLogits { logit_count, vocabulary_size, missing_count } => format!(
            "The logits cover {logit_count} of the model's {vocabulary_size} tokens, and omit {missing_count} that it uses."
        ),
        Explanation::Diff { failure, failing_row_count, row_count } => {
            format!("{} Failing rows: {failing_row_count} of {row_count}.", describe_diff_failure(*failure))
        }
        Explanation::Weight { name, fault } => describe_weight_fault(name, fault),
        Explanation::Text(fault) => describe_text_fault(fault),
    };
    if let Some(scope) = divergence.scope.as_ref().and_then(describe_scope) {
        text += &format!(" Scope: {scope}.");
    }
    if divergence.is_fused_only {
        text += " It appears only with kernel fusion, which recording every op disables.";
    }
    if divergence.is_graph_suspect {
        text += " The side that differs from the replay is the pinned llama.cpp, so the replay's graph may be wrong instead.";
    }
    text
}

/// Gives the numbers of the row that the table shows for this checkpoint.
pub fn describe_evidence(divergence: &Divergence) -> Option<String> {
    let evidence = divergence.evidence.as_ref()?;
    let inputs =
        if evidence.replay_inputs.is_empty() { "the tokens".into() } else { format_list(&evidence.replay_inputs) };
    let relation =
        if evidence.row.exceeds_tolerance() { "exceeds" } else { "has the structure of a fault, though within" };
    let mut text = format!(
        "{}, {}: relative local error {} {relation} tolerance {} (replay input: {inputs}).",
        divergence.checkpoint,
        evidence.position,
        format_error(evidence.row.get_relative_error()),
        format_error(evidence.row.get_relative_tolerance())
    );
    if let Some(residual_error) = evidence.residual_error {
        text += &format!(" With this fault applied to the replay, the maximum is {}.", format_error(residual_error));
    }
    Some(text)
}

/// Says what to record in order to narrow the range of suspect ops. Recording more would hide a fault of a fused kernel.
pub fn describe_help(divergence: &Divergence) -> Option<String> {
    match &divergence.suspect_range.as_ref()?.layers[..] {
        _ if divergence.is_fused_only => None,
        [] => Some("record output_norm".into()),
        [layer] => Some(format!("record complete rows of every op of layer {layer}")),
        layers => Some(format!("record complete rows of blk.L.out for {}", format_indices("layer", layers))),
    }
}

fn describe_replay_fault(explanation: &FaultExplanation) -> String {
    let describe_with_cause =
        |fault: &FaultDescription| format!("{} ({})", fault.kind.get_cause(), describe_fault(fault));
    match explanation {
        FaultExplanation::Hypothesis { fault, equivalents } if equivalents.is_empty() => {
            format!("{}.", describe_fault(fault))
        }
        FaultExplanation::Hypothesis { fault, equivalents } => format!(
            "{}. On these rows it is equivalent to {}.",
            describe_fault(fault),
            format_list(equivalents.iter().map(describe_with_cause))
        ),
        FaultExplanation::NonFinite { nan_count, infinite_count, value_count, overflow } => format!(
            "The row has {nan_count} NaN and {infinite_count} infinite values among {value_count}, and its inputs are finite. {}",
            describe_overflow(*overflow)
        ),
        FaultExplanation::WrongEmbedding { embedded_token, listed_token } => {
            format!("The embedding is that of token {embedded_token}, but the trace lists token {listed_token}.")
        }
        FaultExplanation::ZeroOutput { columns } => format!("The output is zero in {}.", describe_columns(columns)),
        FaultExplanation::StaleOutput { columns } => {
            format!("The output keeps the values of an earlier op in {}.", describe_columns(columns))
        }
        FaultExplanation::DuplicateCheckpoint { other } => {
            format!("The values are identical to those of {other}: a shared buffer was recorded too early or too late.")
        }
        FaultExplanation::Unexplained { tied_hypotheses, pattern } if tied_hypotheses.is_empty() => {
            format!("No known cause fits. {}", describe_pattern(pattern))
        }
        FaultExplanation::Unexplained { tied_hypotheses, pattern } => format!(
            "These causes fit equally well: {}. {}",
            format_list(tied_hypotheses.iter().map(describe_with_cause)),
            describe_pattern(pattern)
        ),
    }
}

fn describe_overflow(overflow: Option<F16Overflow>) -> String {
    match overflow {
        Some(F16Overflow::Output { checkpoint, magnitude }) => {
            format!(
                "f16 overflow explains it: {checkpoint} reaches {magnitude:.3e}, and the f16 maximum is {}.",
                half::f16::MAX
            )
        }
        Some(F16Overflow::SumOfSquares { checkpoint, magnitude }) => {
            format!("f16 overflow may explain it: the sum of squares in {checkpoint} is {magnitude:.3e}.")
        }
        None => "No op output of the replay exceeds the range of f16.".into(),
    }
}

fn describe_columns(columns: &ColumnSet) -> String {
    match columns {
        ColumnSet::All => "the entire row".into(),
        ColumnSet::Varying => "some columns of each row".into(),
        ColumnSet::Heads(heads) => format_indices("head", heads),
        ColumnSet::Columns(columns) => format_indices("column", columns),
    }
}

fn describe_pattern(pattern: &ErrorPattern) -> String {
    let location = match &pattern.location {
        ErrorLocation::EntireRow => "The error is spread over the row".into(),
        ErrorLocation::Heads(heads) => format!("The error is confined to {}", format_indices("head", heads)),
        ErrorLocation::Columns(columns) => format!("The error is confined to {}", format_indices("column", columns)),
    };
    match pattern.rms_ratio {
        Some(ratio) => format!("{location}, and the RMS is {ratio:.2} times the expected RMS."),
        None => format!("{location}."),
    }
}

fn describe_diff_failure(failure: DiffFailure) -> String {
    match failure {
        DiffFailure::NonFinite { non_finite_count, value_count } => {
            format!("{non_finite_count} of the row's {value_count} values are NaN or infinite.")
        }
        DiffFailure::SketchOutlier { abs_difference } => {
            format!(
                "The sketch shows that one or a few values of the row differ by about {}.",
                format_error(abs_difference)
            )
        }
        DiffFailure::Threshold { position, relative_l2, threshold } => format!(
            "At {position}, relative L2 difference {} exceeds threshold {}.",
            format_error(relative_l2),
            format_error(threshold)
        ),
        DiffFailure::FixedTolerance { position, max_abs } => {
            format!("At {position}, values differ by up to {}, and exceed the fixed tolerance.", format_error(max_abs))
        }
    }
}

fn describe_weight_fault(name: &str, fault: &WeightFault) -> String {
    match fault {
        WeightFault::WrongShape { recorded_width, row_count, width } => {
            format!("{name} was loaded with rows of {recorded_width} values; the GGUF has {row_count} rows of {width}.")
        }
        WeightFault::Constant { value } => format!("{name} was not loaded: every value is {value}."),
        WeightFault::Dequantization { weight_type, fault } => {
            format!("The {weight_type} weight {name} is read {}.", describe_dequantization(*fault))
        }
        WeightFault::OtherTensor { name: other } => format!("The tensor that was loaded as {name} is {other}."),
        WeightFault::Transposed => format!("{name} was loaded transposed."),
        WeightFault::OffsetByOne => format!("{name} was loaded with 1 added to it."),
        WeightFault::Unexplained => format!("{name} as loaded differs from the GGUF, and no known cause fits."),
    }
}

fn describe_text_fault(fault: &TextFault) -> String {
    let describe_token = |TokenText { token, text }: &TokenText| match text {
        Some(text) => format!("{token} {text:?}"),
        None => token.to_string(),
    };
    match fault {
        TextFault::DifferentTokens { candidate_token, reference_token } => {
            format!("The candidate was fed token {candidate_token}, and the reference token {reference_token}.")
        }
        TextFault::DoubledBos { token } => describe_doubled_bos(*token),
        TextFault::PromptMismatch { found, expected, is_bos_missing } => format!(
            "The tokens do not match the prompt: expected {} (from llama.cpp's tokenizer), found {}.{}",
            describe_token(expected),
            found.as_ref().map_or("no token".into(), describe_token),
            if *is_bos_missing { " BOS is missing." } else { "" }
        ),
        TextFault::SampledOutsideVocabulary { token, vocabulary_size } => {
            format!("Token {token} was sampled, and the vocabulary has {vocabulary_size} tokens.")
        }
        TextFault::SampledUnusedToken { token } => {
            format!("Token {token} was sampled, which the model marks as unused padding.")
        }
        TextFault::SampledImprobableToken { token, likelier_token_count, tail_probability } => format!(
            "Token {token} was sampled, but it ranks below {} in the logits, with a tail probability of {tail_probability:.0e}.",
            format_count(*likelier_token_count, "token")
        ),
        TextFault::WrongText { token, found, expected, is_undecoded } => format!(
            "Token {token} was detokenized as {found:?}; expected {expected:?}.{}",
            if *is_undecoded { " The vocabulary's markers for spaces and newlines were not decoded." } else { "" }
        ),
    }
}
