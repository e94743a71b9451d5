//! Classifies a commit by the result of its comparison.

use anyhow::Error;
use strum::Display;

use crate::comparison::{
    Attribution, CheckpointStatus, ComparisonResult, Divergence, Side, SummarySubject, Verdict, Warning,
};
use crate::fault::Cause;

/// It displays as the `git bisect` subcommand.
#[derive(Debug, Display)]
#[strum(serialize_all = "lowercase")]
pub enum Mark {
    Good,
    Bad,
    Skip(SkipReason),
}

#[derive(Debug)]
pub enum SkipReason {
    /// The build or the engine failed.
    Failed(Error),
    Inconclusive(Vec<Warning>),
    /// Another fault, at this subject, may hide the target divergence.
    MaskedBy(SummarySubject),
    /// The subject of the target divergence was not checked.
    Unchecked(SummarySubject),
}

/// Returns whether `divergence` has the cause of `target` in the same op, in any layer, and is not the reference's.
pub fn matches_target(divergence: &Divergence, target: &Divergence) -> bool {
    // A fault with no known cause is identified only by where it starts.
    let is_elsewhere = divergence.get_cause() == Cause::Unknown && divergence.position != target.position;
    !is_elsewhere
        && divergence.attribution != Attribution::Reference
        && divergence.get_cause() == target.get_cause()
        && divergence.checkpoint.get_kind() == target.checkpoint.get_kind()
        && divergence.get_weight_name() == target.get_weight_name()
}

/// Decides whether a commit has the `target` divergence. With another divergence it is good only if that cannot hide `target`.
pub fn classify_commit(result: &ComparisonResult, target: &Divergence) -> Mark {
    let subject = SummarySubject::from(target);
    let summary = result.checkpoints.iter().find(|summary| summary.subject == subject);
    let status = summary.map(|summary| summary.status);
    let is_at_target = |divergence: &Divergence| {
        divergence.has_same_subject(target) && divergence.attribution != Attribution::Reference
    };
    let is_target = |divergence: &Divergence| {
        matches_target(divergence, target) && (status == Some(CheckpointStatus::Diverged) || is_at_target(divergence))
    };
    if result.divergences.iter().any(is_target) {
        return Mark::Bad;
    }
    if result.get_verdict() == Verdict::Inconclusive {
        return Mark::Skip(SkipReason::Inconclusive(result.diagnostics.warnings.clone()));
    }
    let may_hide_target = |divergence: &&Divergence| match divergence.get_cause() {
        Cause::NonFinite => status.is_some_and(|status| status != CheckpointStatus::Ok),
        Cause::Unknown => is_at_target(divergence),
        _ => false,
    };
    if let Some(divergence) = result.divergences.iter().find(may_hide_target) {
        return Mark::Skip(SkipReason::MaskedBy(divergence.into()));
    }
    let is_checked = summary.is_some_and(|summary| {
        // The engine may have stopped before the target's position.
        let is_reached = summary.rows.last().is_none_or(|row| row.diff.position >= target.position);
        let is_replayed =
            summary.status != CheckpointStatus::Unchecked && summary.worst_local_errors[Side::Candidate].is_some();
        is_reached && (summary.status == CheckpointStatus::Ok || is_replayed)
    });
    if is_checked { Mark::Good } else { Mark::Skip(SkipReason::Unchecked(subject)) }
}
