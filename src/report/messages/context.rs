//! The end of a report: what was and was not checked, and what ran.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde_json::Value;

use super::describe_note;
use crate::comparison::{
    CheckpointStatus, ComparisonResult, CoverageGap, DiffRule, FixedTolerance, LogitAgreement, Method, NoReplayReason,
    RepeatResult, SideSummary, SummarySubject, Verdict,
};
use crate::graph::ContextBoundary;
use crate::numerics::format::{Accumulator, Int8Scheme, NumericFormat, OperandFormat};
use crate::numerics::tolerance::local_error::SegmentDepth;
use crate::report::Report;
use crate::report::text::{format_count, format_error, format_indices, format_list};
use crate::trace::{CheckpointKind, Dtype, Header};

pub fn list_context_lines(report: &Report) -> Vec<String> {
    const MAX_PROMPT_LENGTH: usize = 100;
    let result = &report.result;
    let mut checked = result.checkpoints.iter().filter(|summary| summary.status != CheckpointStatus::Unchecked);
    let mut lines =
        Vec::from_iter(checked.find_map(|summary| summary.agreement.as_ref()).map(describe_logit_agreement));
    lines.extend(describe_unchecked(result));
    if let Some(RepeatResult { run_count, first_difference: None }) = result.repeat {
        lines.push(format!("The {run_count} runs were bitwise identical."));
    }
    lines.extend(result.diagnostics.notes.iter().map(|note| format!("Note: {}", describe_note(note))));
    if result.get_verdict() != Verdict::Diverged || matches!(result.method, Method::DiffOnly { .. }) {
        lines.push(describe_method(&result.method));
    }
    lines.push(match &result.coverage_gaps[..] {
        [] => "Not exercised: longer contexts; other prompts; more than two sequences.".into(),
        gaps => format!("Not exercised: {}.", gaps.iter().map(describe_coverage_gap).join("; ")),
    });
    if let Some(prompt) = format_prompt(result) {
        let label = if result.prompt_text.is_some() { "Prompt" } else { "Token ids" };
        let prefix: String = prompt.chars().take(MAX_PROMPT_LENGTH).collect();
        lines.push(if prefix == prompt {
            format!("{label}: {prompt}")
        } else {
            format!("{label}: {} ...", prefix.rsplit_once(' ').map_or(&*prefix, |(complete_words, _)| complete_words))
        });
    }
    let [candidate, reference] = &result.sides;
    lines.push(format!("Model: {}", describe_model(report)));
    lines.push(format!("Candidate: {}.", describe_side(candidate)));
    lines.push(format!("Reference: {}.", describe_side(reference)));
    lines
}

/// Returns the prompt as text, or as ids for a model with no tokenizer.
pub fn format_prompt(result: &ComparisonResult) -> Option<String> {
    result.prompt_text.clone().or_else(|| Some(result.prompt_tokens.as_ref()?.iter().join(" ")))
}

fn describe_logit_agreement(agreement: &LogitAgreement) -> String {
    let LogitAgreement { row_count, kl, top5, flips, .. } = agreement;
    let near_ties = match agreement.count_near_ties() {
        0 => String::new(),
        count => format!(" ({} among the others)", format_count(count, "near tie")),
    };
    format!(
        "Logits: same top token at {} of {}{near_ties}; top-5 overlap {:.0}%; mean KL divergence {}.",
        row_count - flips.len(),
        format_count(*row_count, "position"),
        top5 * 100.0,
        format_error(*kl)
    )
}

fn describe_unchecked(result: &ComparisonResult) -> Option<String> {
    const MAX_NAME_COUNT: usize = 3;
    let unchecked = result.checkpoints.iter().filter(|summary| summary.status == CheckpointStatus::Unchecked);
    let mut subjects: Vec<_> = unchecked.map(|summary| &summary.subject).collect();
    subjects.sort_by_key(|subject| !matches!(subject, SummarySubject::Unknown { .. }));
    let mut names = subjects.iter().take(MAX_NAME_COUNT).map(|subject| match subject {
        SummarySubject::Unknown { name, nearest } => format!("{name} (unknown; the nearest name is {nearest})"),
        _ => subject.to_string(),
    });
    match subjects.len() {
        0 => None,
        1..=MAX_NAME_COUNT => Some(format!("Not checked: {}.", names.join(", "))),
        count => Some(format!("Not checked: {} and {} more.", names.join(", "), count - MAX_NAME_COUNT)),
    }
}

/// Says how large an error had to be in order to be detected.
pub fn describe_method(method: &Method) -> String {
    match method {
        Method::Replay { median_tolerance, max_tolerance, max_depth } => {
            let help = match max_depth {
                SegmentDepth::MultiLayer => {
                    " To detect smaller errors, record complete rows of every layer, from position 0."
                }
                SegmentDepth::SingleLayer => " To detect smaller errors, record every op.",
                SegmentDepth::SingleOp => "",
            };
            format!(
                "Sensitivity: the candidate's tolerance on relative local error has median {} and maximum {}.{help}",
                format_error(*median_tolerance),
                format_error(*max_tolerance)
            )
        }
        Method::DiffOnly { reason, rule } => {
            let reason = match reason {
                NoReplayReason::FixedTolerance => "a fixed tolerance was given",
                NoReplayReason::UnknownTokens => "the tokens are not known",
                NoReplayReason::NoModel => "there is no model file; pass -m",
                NoReplayReason::UnsupportedModel { reason } => &format!("the model is not supported: {reason}"),
                NoReplayReason::CandidateNotReplayable => "the candidate is a sketch, or its tokens are not known",
            };
            format!("No replay ({reason}): {}", describe_diff_rule(*rule))
        }
    }
}

fn describe_diff_rule(rule: DiffRule) -> String {
    let format = match rule {
        DiffRule::Fixed(FixedTolerance { absolute, relative }) => {
            return format!("each value was tested against --atol {absolute} and --rtol {relative}.");
        }
        DiffRule::Thresholds(None) => "8-bit activations, since the weight types are not known",
        DiffRule::Thresholds(Some(OperandFormat::Int8(_))) => "8-bit activations",
        DiffRule::Thresholds(Some(OperandFormat::Bf16)) => "bf16 operands",
        DiffRule::Thresholds(Some(_)) => "f16 operands",
    };
    format!("the diff thresholds allow for {format}, and grow with depth. A smaller error is not detected.")
}

pub fn describe_coverage_gap(gap: &CoverageGap) -> String {
    match gap {
        CoverageGap::CallLength { max: Some(1), .. } => "decode steps".into(),
        CoverageGap::CallLength { min, max: Some(max) } => format!("forward calls of {min} to {max} tokens"),
        CoverageGap::CallLength { min, max: None } => format!("forward calls of {min} tokens or more"),
        CoverageGap::LaterPrefill => "a prefill on a non-empty KV cache".into(),
        CoverageGap::PositionsBeyond { position } => format!("positions past {position}"),
        CoverageGap::ContextBoundary { boundary: ContextBoundary::SlidingWindow, length } => {
            format!("positions past the sliding window of {length}")
        }
        CoverageGap::ContextBoundary { boundary: ContextBoundary::OriginalContext, length } => {
            format!("positions past the original context of {length}")
        }
        CoverageGap::SecondSequence => "a second sequence".into(),
        CoverageGap::UnrecordedLayers { layers } => format!("the checkpoints of {}", format_indices("layer", layers)),
    }
}

fn describe_model(report: &Report) -> String {
    let headers = report.result.sides.iter().map(|side| &side.header);
    let mut weight_types = headers.clone().flat_map(|header| &header.weight_types).unique().join(", ");
    if !weight_types.is_empty() {
        weight_types = format!(" ({weight_types})");
    }
    let recorded_names = format_list(headers.filter_map(|header| header.model.as_ref()).unique());
    match &report.model_name {
        Some(name) => format!("{name}{weight_types}"),
        None if recorded_names.is_empty() => "not given".into(),
        None => format!("not given; the traces are of {recorded_names}{weight_types}"),
    }
}

fn describe_side(side: &SideSummary) -> String {
    let header = &side.header;
    let mut text = side.name.clone();
    text.extend(header.build.iter().map(|build| format!(" [{build}]")));
    text.extend(header.device.iter().map(|device| format!(" on {device}")));
    text.extend(header.settings.get("inject").and_then(Value::as_str).map(|fault| format!(", with {fault} injected")));
    text += &format!("; {}", describe_settings(header));
    let formats = group_formats_by_name(side);
    // Beside a coarser format, plain f32 is omitted: every engine computes some ops in it.
    let is_only_format = formats.len() == 1;
    let listed_formats = formats.iter().filter(|(name, _)| is_only_format || **name != name_format(NumericFormat::F32));
    let mut descriptions = listed_formats.map(|(name, kinds)| match kinds.iter().exactly_one() {
        Ok(kind) if !is_only_format => format!("{name} in {kind}"),
        _ => name.clone(),
    });
    if !formats.is_empty() {
        text += &format!("; inferred precision: {}", descriptions.join(", "));
    }
    text
}

fn describe_settings(header: &Header) -> String {
    let cache = format!("KV cache {}", header.get_cache_type().unwrap_or("not declared"));
    match header.settings.get("flash_attention").and_then(Value::as_bool) {
        Some(is_on) => format!("{cache}, flash attention {}", if is_on { "on" } else { "off" }),
        None => cache,
    }
}

/// Merges the formats of `side` that have the same name.
pub fn group_formats_by_name(side: &SideSummary) -> BTreeMap<String, BTreeSet<CheckpointKind>> {
    let mut formats = BTreeMap::<_, BTreeSet<_>>::new();
    for (&format, kinds) in &side.formats {
        formats.entry(name_format(format)).or_default().extend(kinds);
    }
    formats
}

/// These names are values of the JSON report.
pub fn name_format(format: NumericFormat) -> String {
    let storage = (format.storage != Dtype::F32).then(|| format!("{} storage", format.storage));
    let operands = match format.operands {
        OperandFormat::F16 if format.storage == Dtype::F32 => Some("f16 operands".into()),
        OperandFormat::Bf16 if format.storage != Dtype::Bf16 => Some("bf16 operands".into()),
        OperandFormat::Int8(scheme) => Some(match scheme {
            Int8Scheme::Blocks(size) => format!("8-bit activations in blocks of {size}"),
            Int8Scheme::PerRow => "8-bit activations by row".into(),
            Int8Scheme::WeightBlocks => "8-bit activations in the weights' blocks".into(),
            Int8Scheme::CudaMatvec | Int8Scheme::CudaTiles => "8-bit activations with exact block sums".into(),
        }),
        _ => None,
    };
    let accumulator = (format.accumulator != Accumulator::F32).then(|| "f16 sums".to_owned());
    let parts = [storage, operands, accumulator].into_iter().flatten();
    parts.reduce(|name, part| format!("{name} with {part}")).unwrap_or("f32".into())
}
