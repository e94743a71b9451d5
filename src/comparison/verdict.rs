//! From two traces to a result.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use rayon::prelude::*;

use super::analysis::{AnalysisInput, analyze_divergences};
use super::coverage::list_coverage_gaps;
use super::diff::CheckpointDiff;
use super::diff_thresholds::DiffThresholds;
use super::model_check::check_model_hashes;
use super::side_replay::ReplayResult;
use super::summary::summarize_checkpoints;
use super::text_checks::list_tokens_from;
use super::validation::InputValidation;
use super::{ComparisonInput, ComparisonResult, Diagnostics, DiffRule, Method, NoReplayReason, Side, SideSummary};
use crate::graph::CheckpointOrder;
use crate::llama_cpp::Tokenizer;
use crate::numerics::statistics::compute_median;
use crate::replay::RowError;
use crate::system::progress;
use crate::trace::{Checkpoint, Position, Token, Trace};

/// Validates, diffs and replays the traces of `input`. `tokenizer` is the model's, if it has one.
pub fn compare_traces(input: &ComparisonInput, mut tokenizer: Option<&mut Tokenizer>) -> Result<ComparisonResult> {
    check_model_hashes(input.get_traces())?;
    let mut diagnostics = Diagnostics::default();
    let order = CheckpointOrder::new(input.get_graph());
    let thresholds = DiffThresholds::new(input, &order);
    let mut validation = InputValidation::new(input, &mut diagnostics);
    let diffs = compute_diffs(input, &order, &thresholds, &validation)?;
    validation.validate_diffs(input, &diffs, &mut diagnostics);

    let context = AnalysisInput { input, order: &order, thresholds: &thresholds, validation: &validation };
    let no_replay_reason = find_no_replay_reason(input, &validation);
    let analysis =
        analyze_divergences(context, &diffs, no_replay_reason.is_none(), tokenizer.as_deref_mut(), &mut diagnostics)?;

    let method = summarize_tolerances(&analysis.replay.results[Side::Candidate]).unwrap_or_else(|| Method::DiffOnly {
        reason: no_replay_reason.unwrap_or(NoReplayReason::CandidateNotReplayable),
        rule: input.fixed_tolerance.map_or(DiffRule::Thresholds(thresholds.get_operand_format()), DiffRule::Fixed),
    });
    let prompt_tokens = find_prompt_tokens(input, analysis.divergences.first().map(|first| first.position.seq));
    Ok(ComparisonResult {
        checkpoints: summarize_checkpoints(context, &analysis, diffs),
        sides: Side::BOTH.map(|side| summarize_side(input.sides[side].trace, &analysis.replay.results[side])),
        divergences: analysis.divergences,
        diagnostics,
        method,
        coverage_gaps: list_coverage_gaps(input),
        prompt_text: decode_prompt(input, prompt_tokens.as_deref(), tokenizer)?,
        prompt_tokens,
        repeat: None,
        diff_details: None,
    })
}

/// Diffs every selected checkpoint that either side has, in graph order.
fn compute_diffs(
    input: &ComparisonInput,
    order: &CheckpointOrder,
    thresholds: &DiffThresholds,
    validation: &InputValidation,
) -> Result<Vec<CheckpointDiff>> {
    let recorded: BTreeSet<Checkpoint> = input.get_traces().into_iter().flat_map(Trace::iter_checkpoints).collect();
    let mut checkpoints: Vec<_> =
        recorded.into_iter().filter(|&checkpoint| input.selection.covers_checkpoint(checkpoint)).collect();
    checkpoints.sort_by_cached_key(|&checkpoint| order.get_rank(checkpoint));
    let bar = progress::start_bar("comparing", checkpoints.len());
    // In reverse, since the logits take longest.
    let diffs = checkpoints.par_iter().with_max_len(1).rev().map(|&checkpoint| {
        let diff = CheckpointDiff::new(input, thresholds, checkpoint, |position| validation.has_same_tokens(position));
        bar.inc(1);
        diff
    });
    // All results are collected first, so that the error that is returned does not depend on timing.
    diffs.collect::<Vec<_>>().into_iter().rev().collect()
}

fn find_no_replay_reason(input: &ComparisonInput, validation: &InputValidation) -> Option<NoReplayReason> {
    match input.model {
        _ if input.fixed_tolerance.is_some() => Some(NoReplayReason::FixedTolerance),
        _ if validation.is_misaligned => Some(NoReplayReason::UnknownTokens),
        None => Some(NoReplayReason::NoModel),
        Some(model) => model.get_graph().err().map(|reason| NoReplayReason::UnsupportedModel { reason: reason.into() }),
    }
}

/// Returns `None` if no checkpoint was replayed.
fn summarize_tolerances(result: &ReplayResult) -> Option<Method> {
    let local_errors = result.local_errors.values().flatten().map(|(_, local_error)| local_error);
    let checkpoint_medians =
        local_errors.clone().map(|error| compute_median(error.rows.iter().map(RowError::get_relative_tolerance)));
    Some(Method::Replay {
        max_depth: local_errors.clone().map(|error| error.depth).max()?,
        median_tolerance: compute_median(checkpoint_medians),
        max_tolerance: local_errors
            .flat_map(|error| &error.rows)
            .map(RowError::get_relative_tolerance)
            .fold(0.0, f64::max),
    })
}

fn summarize_side(trace: &Trace, result: &ReplayResult) -> SideSummary {
    let mut formats = BTreeMap::<_, BTreeSet<_>>::new();
    for (checkpoint, local_errors) in &result.local_errors {
        for row in local_errors.iter().filter(|(_, error)| !error.is_failing()).flat_map(|(_, error)| &error.rows) {
            formats.entry(row.format).or_default().insert(checkpoint.get_kind());
        }
    }
    SideSummary { name: trace.get_name(), header: trace.get_header().cloned().unwrap_or_default(), formats }
}

/// Returns the tokens of sequence `seq`, or else of the longest, from the first trace that lists any.
fn find_prompt_tokens(input: &ComparisonInput, seq: Option<u32>) -> Option<Vec<Token>> {
    input.get_traces().into_iter().find_map(|trace| {
        let longest_seq = trace.get_tokens().keys().rev().max_by_key(|position| position.pos)?.seq;
        let (&start, _) = trace.get_tokens().range(Position { seq: seq.unwrap_or(longest_seq), pos: 0 }..).next()?;
        Some(list_tokens_from(trace, start))
    })
}

fn decode_prompt(
    input: &ComparisonInput,
    tokens: Option<&[Token]>,
    tokenizer: Option<&mut Tokenizer>,
) -> Result<Option<String>> {
    let vocabulary_size = input.model.and_then(|model| Some(model.get_embedding_table().ok()?.row_count)).unwrap_or(0);
    match tokens.zip(tokenizer) {
        Some((tokens, tokenizer)) if tokens.iter().all(|&token| (token as usize) < vocabulary_size) => {
            tokenizer.decode(tokens).map(Some)
        }
        _ => Ok(None),
    }
}
