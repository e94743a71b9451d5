//! The status and the numbers of each checkpoint.

use std::collections::BTreeSet;
use std::fmt;

use rayon::prelude::*;
use schemars::JsonSchema;
use serde::Serialize;

use super::analysis::{AnalysisInput, DivergenceAnalysis};
use super::diff::CheckpointDiff;
use super::{Attribution, DiffMetrics, Divergence, LogitAgreement, RowDiff, Side};
use crate::replay::RowError;
use crate::trace::{Checkpoint, Trace};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CheckpointStatus {
    Ok,
    Diverged,
    /// Its error is propagated from an earlier divergence.
    #[serde(rename = "inherited")]
    Propagated,
    Unchecked,
}

/// A name from a trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SummarySubject {
    Checkpoint(Checkpoint),
    Weight(String),
    /// A name that is no checkpoint, with the most similar one that is.
    Unknown {
        name: String,
        nearest: Checkpoint,
    },
}

#[derive(Clone, Debug)]
pub struct CheckpointSummary {
    pub subject: SummarySubject,
    pub status: CheckpointStatus,
    /// The number of rows that were diffed, or of the candidate's rows that were replayed if that is greater.
    pub position_count: usize,
    pub metrics: Option<DiffMetrics>,
    /// The row of the diff with the highest `relative_l2`: among the failing rows, if there are any.
    pub worst_diff: Option<RowDiff>,
    pub agreement: Option<LogitAgreement>,
    /// The row that a divergence at this checkpoint cites, or else the worst row of the side that diverges first, or else of
    /// the candidate.
    pub worst_local_error: Option<RowError>,
    /// The worst row of the candidate, and of the reference.
    pub worst_local_errors: [Option<RowError>; 2],
    pub rows: Vec<RowSummary>,
}

/// One position of one checkpoint.
#[derive(Clone, Debug)]
pub struct RowSummary {
    pub diff: RowDiff,
    pub status: CheckpointStatus,
    pub local_error: Option<Box<RowError>>,
}

impl fmt::Display for SummarySubject {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Checkpoint(checkpoint) => checkpoint.fmt(f),
            Self::Weight(name) | Self::Unknown { name, .. } => f.pad(name),
        }
    }
}

impl From<&Divergence> for SummarySubject {
    fn from(divergence: &Divergence) -> Self {
        divergence.get_weight_name().map_or(Self::Checkpoint(divergence.checkpoint), |name| Self::Weight(name.into()))
    }
}

impl CheckpointSummary {
    fn without_rows(subject: SummarySubject, status: CheckpointStatus) -> Self {
        Self {
            subject,
            status,
            position_count: 0,
            metrics: None,
            worst_diff: None,
            agreement: None,
            worst_local_error: None,
            worst_local_errors: [None, None],
            rows: Vec::new(),
        }
    }

    fn from_diff(diff: CheckpointDiff, status: CheckpointStatus, analysis: &DivergenceAnalysis) -> Self {
        let checkpoint = diff.checkpoint;
        let results = &analysis.replay.results;
        let cited = analysis
            .divergences
            .iter()
            .find(|divergence| divergence.checkpoint == checkpoint && divergence.evidence.is_some());
        let side = match cited.or(analysis.divergences.first()) {
            Some(Divergence { attribution: Attribution::Reference, .. }) => Side::Reference,
            _ => Side::Candidate,
        };
        let rows = diff.rows.iter().map(|row| {
            let local_errors = results.each_ref().map(|result| result.find_row(checkpoint, row.position));
            let fails_replay = local_errors.iter().flatten().map(|error| error.is_failing).reduce(|a, b| a || b);
            let status = match status {
                CheckpointStatus::Diverged if fails_replay.unwrap_or(row.is_failing) => CheckpointStatus::Diverged,
                CheckpointStatus::Diverged | CheckpointStatus::Propagated if !row.is_failing => CheckpointStatus::Ok,
                CheckpointStatus::Diverged => CheckpointStatus::Propagated,
                other => other,
            };
            RowSummary { diff: row.clone(), status, local_error: local_errors[side].copied().map(Box::new) }
        });
        let worst_local_errors =
            results.each_ref().map(|result| RowError::find_worst(result.iter_rows(checkpoint)).copied());
        Self {
            subject: SummarySubject::Checkpoint(checkpoint),
            status,
            position_count: diff.rows.len().max(results[Side::Candidate].iter_rows(checkpoint).count()),
            metrics: diff.rows.iter().map(|row| row.metrics).reduce(DiffMetrics::merge_with),
            worst_diff: diff.find_worst_row().cloned(),
            agreement: diff
                .rows
                .iter()
                .filter_map(|row| row.agreement.as_deref().cloned())
                .reduce(LogitAgreement::merge_with),
            worst_local_error: cited
                .and_then(|divergence| Some(divergence.evidence.as_ref()?.row))
                .or(worst_local_errors[side]),
            worst_local_errors,
            rows: rows.collect(),
        }
    }

    /// Returns the diff threshold of [`Self::worst_diff`], unless the candidate was replayed here.
    pub fn get_diff_threshold(&self) -> Option<f64> {
        if self.worst_local_errors[Side::Candidate].is_some() { None } else { self.worst_diff.as_ref()?.threshold }
    }
}

/// Summarizes the checked weights, the checkpoints of `diffs`, and then the names that were not checked.
pub fn summarize_checkpoints(
    context: AnalysisInput,
    analysis: &DivergenceAnalysis,
    diffs: Vec<CheckpointDiff>,
) -> Vec<CheckpointSummary> {
    let AnalysisInput { input, order, validation, .. } = context;
    let replay = &analysis.replay;
    let first_faulty_rank = analysis.find_first_faulty_rank(order);
    let find_status = |diff: &CheckpointDiff| {
        let checkpoint = diff.checkpoint;
        let rank = order.get_rank(checkpoint);
        let is_replayed = replay.results[Side::Candidate].local_errors.contains_key(&checkpoint);
        let is_diffed = !diff.rows.is_empty() && analysis.expert_tie.is_none_or(|tie| rank < order.get_rank(tie));
        let has_propagated_error =
            replay.results.iter().any(|result| result.propagated_checkpoints.contains(&checkpoint))
                && !replay.deferred_to_diff.contains(&checkpoint);
        let follows_fault = first_faulty_rank.is_some_and(|first| first < rank);
        if analysis.faulty_checkpoints.contains(&checkpoint) {
            CheckpointStatus::Diverged
        } else if !(is_replayed || is_diffed) || !validation.is_comparable(checkpoint) {
            CheckpointStatus::Unchecked
        } else if follows_fault && (diff.find_first_failure().is_some() || has_propagated_error) {
            CheckpointStatus::Propagated
        } else {
            CheckpointStatus::Ok
        }
    };
    // A live side records checkpoints for its own replay that the other side lacks. Those are listed only if they are faulty.
    let has_live_side = input.sides.iter().any(|side| side.is_live);
    let is_listed = |diff: &CheckpointDiff| {
        !has_live_side
            || analysis.faulty_checkpoints.contains(&diff.checkpoint)
            || input.sides.iter().all(|side| side.is_live || !side.trace.get_records(diff.checkpoint).is_empty())
    };
    let mut summaries = Vec::new();
    for weight in &analysis.checked_weights {
        let status = if weight.is_wrong { CheckpointStatus::Diverged } else { CheckpointStatus::Ok };
        summaries.push(CheckpointSummary::without_rows(SummarySubject::Weight(weight.name.clone()), status));
    }
    // The pool's threads allocated the diffs, and can reuse that memory if they also free them.
    summaries.par_extend(diffs.into_par_iter().filter(is_listed).map(|diff| {
        let status = find_status(&diff);
        CheckpointSummary::from_diff(diff, status, analysis)
    }));
    let traces = input.get_traces().into_iter();
    let unknown_names: BTreeSet<_> = traces.clone().flat_map(Trace::iter_unknown_names).collect();
    let mut unchecked_weights: BTreeSet<_> = traces.flat_map(|trace| trace.get_weights().keys()).collect();
    unchecked_weights.retain(|name| analysis.checked_weights.iter().all(|weight| weight.name != **name));
    let unknown = unknown_names
        .into_iter()
        .map(|name| SummarySubject::Unknown { name: name.into(), nearest: Checkpoint::find_nearest(name) });
    let unchecked = unknown.chain(unchecked_weights.into_iter().cloned().map(SummarySubject::Weight));
    summaries.extend(unchecked.map(|subject| CheckpointSummary::without_rows(subject, CheckpointStatus::Unchecked)));
    summaries
}
