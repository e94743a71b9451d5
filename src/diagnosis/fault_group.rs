//! The checkpoints whose local error is attributed to one fault, and the scope and evidence that follow from them.

use std::collections::BTreeSet;

use anyhow::Result;

use super::catalog::transfer_fault;
use super::search_target::SearchTarget;
use super::{FaultDescription, FaultExplanation, FaultScope, LayerScope, LocalErrorEvidence, SuspectRange};
use crate::fault::{Cause, Fault, PositionScope};
use crate::graph::{Graph, NodeId, Op};
use crate::numerics::tolerance::hypothesis::{MAX_RESIDUAL_RATIO, MIN_ERROR_TO_FLOOR_RATIO, RULE_OUT_RESIDUAL_RATIO};
use crate::numerics::tolerance::local_error::SegmentDepth;
use crate::replay::{LocalError, RecordedSequence, RowError, find_segment, replay_rows};
use crate::trace::Position;

/// One fault of one sequence.
pub struct DiagnosedFault {
    /// The checkpoints that have it, in graph order.
    pub affected_checkpoints: Vec<NodeId>,
    /// The first affected position of the first affected checkpoint.
    pub position: Position,
    pub explanation: FaultExplanation,
    pub scope: FaultScope,
    pub evidence: Option<LocalErrorEvidence>,
    pub suspect_range: Option<SuspectRange>,
    /// The local error of the first affected checkpoint, with the tolerances that apply once the fault is known.
    pub local_error: LocalError,
}

/// How the fault of a group was identified.
#[derive(Clone)]
pub enum GroupEvidence {
    Hypothesis {
        fault: Fault,
        /// The other faults in the segment in which it was found.
        other_faults: Vec<Fault>,
        equivalents: Vec<Fault>,
    },
    Pattern(FaultExplanation),
}

pub struct FaultGroup {
    pub evidence: GroupEvidence,
    pub affected_checkpoints: Vec<NodeId>,
    /// It is empty for a pattern.
    pub faulty_nodes: Vec<NodeId>,
    /// Checkpoints of the same kind as `affected_checkpoints` in which the fault was ruled out.
    pub unaffected_checkpoints: Vec<NodeId>,
}

impl FaultGroup {
    pub fn new(evidence: GroupEvidence, checkpoint: NodeId) -> Self {
        let faulty_nodes = match &evidence {
            GroupEvidence::Hypothesis { fault, .. } => fault.nodes.clone(),
            GroupEvidence::Pattern(_) => Vec::new(),
        };
        Self { evidence, affected_checkpoints: vec![checkpoint], faulty_nodes, unaffected_checkpoints: Vec::new() }
    }

    pub fn get_fault(&self) -> Option<&Fault> {
        if let GroupEvidence::Hypothesis { fault, .. } = &self.evidence { Some(fault) } else { None }
    }

    pub fn get_cause(&self) -> Cause {
        match &self.evidence {
            GroupEvidence::Hypothesis { fault, .. } => fault.kind.get_cause(),
            GroupEvidence::Pattern(explanation) => explanation.get_cause(),
        }
    }

    pub fn add_checkpoint(&mut self, checkpoint: NodeId, fault: &Fault) {
        self.affected_checkpoints.push(checkpoint);
        self.faulty_nodes.extend(&fault.nodes);
    }

    /// Completes the diagnosis. `target` is the first affected checkpoint.
    pub fn into_diagnosed_fault(self, target: SearchTarget) -> Result<DiagnosedFault> {
        let graph = target.get_graph();
        let suspects = target.list_suspect_nodes();
        let is_multi_layer = target.local_error.depth == SegmentDepth::MultiLayer;
        let has_faulty_nodes = !self.faulty_nodes.is_empty();
        let layers = if has_faulty_nodes || !is_multi_layer { self.find_layer_scope(graph) } else { None };
        let mut local_error = target.local_error.clone();
        let (explanation, scope, residual_error) = match self.evidence {
            GroupEvidence::Pattern(explanation) => {
                (explanation, FaultScope { layers, positions: target.find_failing_scope(), heads: None }, None)
            }
            GroupEvidence::Hypothesis { fault, other_faults, equivalents } => {
                let corrected = replay_with_fault(target, &suspects, &fault, other_faults)?;
                let (affected, unaffected) = flag_affected_rows(&mut local_error, &corrected);
                let affected_rows = corrected.rows.iter().filter(|row| affected.contains(&row.position));
                let explanation = FaultExplanation::Hypothesis {
                    fault: Box::new(FaultDescription::new(graph, &fault, &self.faulty_nodes)),
                    equivalents: FaultDescription::from_faults(graph, &equivalents),
                };
                let positions = match fault.positions {
                    PositionScope::All => {
                        PositionScope::find_separating(&affected, &unaffected, target.sequence.get_calls())
                    }
                    positions => positions,
                };
                let residual_error = affected_rows.map(RowError::get_relative_error).reduce(f64::max);
                (explanation, FaultScope { layers, positions, heads: fault.heads }, residual_error)
            }
        };
        let first_row = local_error.iter_failing_rows().next().or(RowError::find_worst(&local_error.rows));
        Ok(DiagnosedFault {
            affected_checkpoints: self.affected_checkpoints,
            position: target.sequence.to_trace_position(first_row.unwrap_or(&local_error.rows[0]).position),
            explanation,
            scope,
            evidence: collect_evidence(target.sequence, &local_error, &suspects, residual_error),
            suspect_range: if has_faulty_nodes && !is_multi_layer {
                None
            } else {
                find_suspect_range(graph, &suspects)
            },
            local_error,
        })
    }

    fn find_layer_scope(&self, graph: &Graph) -> Option<LayerScope> {
        let nodes = if self.faulty_nodes.is_empty() { &self.affected_checkpoints } else { &self.faulty_nodes };
        let affected = list_distinct_layers(graph, nodes);
        let mut unaffected = list_distinct_layers(graph, &self.unaffected_checkpoints);
        unaffected.retain(|layer| !affected.contains(layer));
        LayerScope::from_layers(&affected, &unaffected, graph.count_layers() as usize)
    }
}

/// Lists the layers of `nodes`, in ascending order.
pub fn list_distinct_layers(graph: &Graph, nodes: &[NodeId]) -> Vec<usize> {
    let layers: BTreeSet<_> = nodes.iter().filter_map(|&node_id| Some(graph.get_layer(node_id)? as usize)).collect();
    layers.into_iter().collect()
}

/// Replays all rows of `target` with `other_faults`, and with `fault`, which may have been found in another checkpoint.
fn replay_with_fault(
    target: SearchTarget,
    suspects: &[NodeId],
    fault: &Fault,
    other_faults: Vec<Fault>,
) -> Result<LocalError> {
    let node_id = target.local_error.node_id;
    let positions = target.sequence.get_positions(node_id);
    let segment = find_segment(target.sequence, node_id, positions).unwrap_or_default();
    let mut faults = other_faults;
    if fault.nodes.iter().all(|faulty_id| segment.contains(faulty_id)) {
        faults.push(fault.clone());
    } else {
        faults.extend(transfer_fault(fault, target.get_graph(), suspects));
    }
    replay_rows(target.sequence, &faults, target.profile, node_id, positions)
}

/// Marks as failing exactly the rows of `local_error` that are better in `corrected`, its replay with a fault applied.
/// Returns their positions, and the positions at which the fault is ruled out.
fn flag_affected_rows(local_error: &mut LocalError, corrected: &LocalError) -> (Vec<usize>, Vec<usize>) {
    let mut affected = Vec::new();
    let mut unaffected = Vec::new();
    for (before, after) in local_error.rows.iter_mut().zip(&corrected.rows) {
        // If only one of the two is reproduced, a better emulation could be mistaken for the fault.
        let (error_before, error_after) = if before.is_reproduced == after.is_reproduced {
            (before.error, after.error)
        } else {
            (before.exact_error, after.exact_error)
        };
        if after.exact_error > RULE_OUT_RESIDUAL_RATIO * before.exact_error && after.exact_error > before.tolerance {
            unaffected.push(before.position);
        }
        let max_ratio = if before.is_failing { 1.0 } else { MAX_RESIDUAL_RATIO };
        before.is_failing =
            error_after < max_ratio * error_before && error_before > MIN_ERROR_TO_FLOOR_RATIO * before.error_floor;
        if before.is_failing {
            affected.push(before.position);
            before.tolerance = before.tolerance.min(after.tolerance);
            before.format = after.format;
        }
    }
    (affected, unaffected)
}

/// Returns the numbers of the worst row, if it fails and is finite.
fn collect_evidence(
    sequence: &RecordedSequence,
    local_error: &LocalError,
    suspects: &[NodeId],
    residual_error: Option<f64>,
) -> Option<LocalErrorEvidence> {
    let nodes = &sequence.graph.nodes;
    let row = *RowError::find_worst(&local_error.rows).filter(|row| row.is_failing && row.error.is_finite())?;
    let inputs = suspects.iter().flat_map(|&node_id| &nodes[node_id].inputs).copied();
    let inputs: BTreeSet<_> = inputs.filter(|input| !suspects.contains(input)).collect();
    let replay_inputs = if inputs.iter().all(|&input| sequence.is_complete(input, row.position)) {
        inputs.into_iter().map(|input| nodes[input].checkpoint).collect()
    } else {
        Vec::new()
    };
    Some(LocalErrorEvidence { row, position: sequence.to_trace_position(row.position), replay_inputs, residual_error })
}

/// Returns the range of `suspects`, if they are more than one op.
fn find_suspect_range(graph: &Graph, suspects: &[NodeId]) -> Option<SuspectRange> {
    let mut nodes = suspects.iter().map(|&node_id| &graph.nodes[node_id]).filter(|node| !matches!(node.op, Op::Cache));
    let first = nodes.next()?.checkpoint;
    let last = nodes.next_back()?.checkpoint;
    Some(SuspectRange { first, last, layers: list_distinct_layers(graph, suspects) })
}
