//! Replay: recomputes each checkpoint in f64 from the nearest upstream checkpoints that the same side recorded completely.
//!
//! The difference is the checkpoint's local error, which contains no propagated error. Its tolerance comes from emulating
//! the engine's numeric format on the same segment.

mod emulation;
mod evaluator;
mod format_inference;
mod intermediate_rounding;
mod local_error;
mod recorded;
mod target;
pub mod token_recovery;
mod tolerance_selection;

use anyhow::{Result, ensure};

pub use evaluator::{EvaluatorSet, GraphEvaluator, find_segment};
pub use format_inference::FormatProfile;
pub use local_error::{LocalError, RowError};
pub use recorded::{RecordedSequence, ReplayContext};

use self::target::ReplayTarget;
use self::tolerance_selection::measure_local_error;
use crate::fault::Fault;
use crate::graph::NodeId;

/// Returns the local error of every checkpoint that can be replayed, in graph order, and the engine's numeric formats.
/// It calls `on_progress` once per recorded checkpoint.
///
/// Formats are inferred for all checkpoints first, because one layer's tolerance depends on the formats of the others.
pub fn replay_checkpoints(
    sequence: &RecordedSequence,
    mut on_progress: impl FnMut(),
) -> Result<(Vec<LocalError>, FormatProfile)> {
    let mut evaluators = EvaluatorSet::new(sequence, &[]);
    let mut profile = FormatProfile::default();
    let mut checkpoints = Vec::new();
    for node_id in sequence.iter_recorded_nodes() {
        let mut targets = ReplayTarget::split_checkpoint(sequence, node_id, sequence.get_positions(node_id));
        targets.iter_mut().try_for_each(|target| profile.infer_formats(&mut evaluators, target))?;
        if !targets.is_empty() {
            checkpoints.push(targets);
        }
        on_progress();
    }
    let local_errors = checkpoints.iter_mut().map(|targets| measure_local_error(&profile, &mut evaluators, targets));
    Ok((local_errors.collect::<Result<_>>()?, profile))
}

/// Returns the local error at `positions` of one checkpoint, on the graph with `faults` applied.
pub fn replay_rows(
    sequence: &RecordedSequence,
    faults: &[Fault],
    profile: &FormatProfile,
    node_id: NodeId,
    positions: &[usize],
) -> Result<LocalError> {
    let mut evaluators = EvaluatorSet::new(sequence, faults);
    let mut profile = profile.clone_without_peers();
    let mut targets = ReplayTarget::split_checkpoint(sequence, node_id, positions);
    ensure!(!targets.is_empty(), "{} cannot be replayed", sequence.graph.nodes[node_id].checkpoint);
    targets.iter_mut().try_for_each(|target| profile.infer_formats(&mut evaluators, target))?;
    measure_local_error(&profile, &mut evaluators, &mut targets)
}
