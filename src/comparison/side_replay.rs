//! Replays and diagnoses every sequence of one side.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::original_weights::explain_as_file_fault;
use super::{Attribution, Divergence, Explanation, Side};
use crate::diagnosis::{DiagnosedFault, SequenceDiagnosis, diagnose_sequence};
use crate::fault::{Cause, HeadLayout};
use crate::graph::{CheckpointOrder, Graph, OpClass};
use crate::numerics::statistics::compute_rms_difference;
use crate::numerics::tolerance::format::MAX_OTHER_LAYOUT_ERROR_RATIO;
use crate::replay::{
    GraphEvaluator, LocalError, RecordedSequence, ReplayContext, RowError, find_segment, replay_checkpoints,
    replay_rows,
};
use crate::system::progress;
use crate::trace::{Checkpoint, Position, Token, Trace};

/// A divergence of one side, with every checkpoint that has its fault.
pub struct SideFault {
    pub divergence: Divergence,
    pub affected_checkpoints: BTreeSet<Checkpoint>,
}

#[derive(Default)]
pub struct ReplayResult {
    /// Each checkpoint's local error in each sequence.
    pub local_errors: BTreeMap<Checkpoint, Vec<(u32, LocalError)>>,
    pub faults: Vec<SideFault>,
    /// The failing checkpoints whose error is propagated from an earlier fault.
    pub propagated_checkpoints: BTreeSet<Checkpoint>,
    /// The side's layout of Q and K, if it is not the graph's.
    pub head_layout: Option<HeadLayout>,
    /// Whether the side uses LongRoPE's long factors in a context that does not require them.
    pub has_optional_long_factors: bool,
}

impl ReplayResult {
    pub fn iter_rows(&self, checkpoint: Checkpoint) -> impl Iterator<Item = &RowError> {
        self.local_errors.get(&checkpoint).into_iter().flatten().flat_map(|(_, local_error)| &local_error.rows)
    }

    pub fn find_row(&self, checkpoint: Checkpoint, position: Position) -> Option<&RowError> {
        let (_, local_error) = self.local_errors.get(&checkpoint)?.iter().find(|(seq, _)| *seq == position.seq)?;
        local_error.find_row(position.pos)
    }

    /// Adds a fault, unless it is known already, as it may be from another sequence.
    fn merge_fault(&mut self, fault: SideFault) {
        let new = &fault.divergence;
        let is_same_fault = |known: &&mut SideFault| {
            let has_same_cause = known.divergence.get_cause() == new.get_cause();
            has_same_cause && known.divergence.checkpoint == new.checkpoint
                || known.divergence.position.seq != new.position.seq
                    && known.affected_checkpoints.contains(&new.checkpoint)
                    && (has_same_cause || new.get_cause() == Cause::Unknown)
        };
        match self.faults.iter_mut().find(is_same_fault) {
            Some(known) => known.affected_checkpoints.extend(fault.affected_checkpoints),
            None => self.faults.push(fault),
        }
    }
}

#[derive(Clone, Copy)]
pub struct ReplayInput<'a> {
    pub context: ReplayContext<'a>,
    pub trace: &'a Trace,
    pub side: Side,
    pub tokens: &'a BTreeMap<Position, Token>,
}

impl<'a> ReplayInput<'a> {
    /// Lists the sequences, that with the most distinct tokens first. A warm-up with one repeated token shows a cause poorly.
    fn list_sequences(&self) -> Result<Vec<RecordedSequence<'a>>> {
        let seqs: BTreeSet<u32> = self.trace.iter_records().map(|record| record.start.seq).collect();
        let sequences = seqs.into_iter().map(|seq| RecordedSequence::new(self.context, self.trace, seq, self.tokens));
        let mut sequences = sequences.collect::<Result<Vec<_>>>()?;
        sequences.sort_by_cached_key(|sequence| Reverse(BTreeSet::from_iter(&sequence.tokens).len()));
        Ok(sequences)
    }

    /// Replays on this input's graph, or on `long_context_graph`, and returns the input that was used with its result.
    ///
    /// LongRoPE's long factors are required beyond the original context, and allowed within it: an engine may select them by
    /// its context capacity, as llama.cpp does.
    pub fn replay_with_best_graph(
        self,
        long_context_graph: &'a Graph,
        order: &CheckpointOrder,
    ) -> Result<(Self, ReplayResult)> {
        let Some(&(original_context, _)) =
            long_context_graph.find_first_rope().and_then(|rope| rope.long_factors.as_ref())
        else {
            return Ok((self, self.replay_side()?));
        };
        let long_input = Self { context: ReplayContext { graph: long_context_graph, ..self.context }, ..self };
        if self.trace.list_record_ends().iter().any(|end| end.pos > original_context) {
            return Ok((long_input, long_input.replay_side()?));
        }
        let short_result = self.replay_side()?;
        if short_result.faults.is_empty() {
            return Ok((self, short_result));
        }
        let long_result = long_input.replay_side()?;
        // The wrong factors fail from the first layer on, and can absorb a later fault. So the result with the
        // later first fault is selected.
        let rank_result = |result: &ReplayResult| {
            let first_fault = result.faults.iter().map(|fault| fault.divergence.get_sort_key(order)).min();
            (first_fault.is_none(), first_fault, Reverse(result.faults.len()))
        };
        Ok(if rank_result(&long_result) > rank_result(&short_result) {
            (long_input, ReplayResult { has_optional_long_factors: true, ..long_result })
        } else {
            (self, short_result)
        })
    }

    pub fn replay_side(&self) -> Result<ReplayResult> {
        let get_checkpoint = |node_id: usize| self.context.graph.nodes[node_id].checkpoint;
        let mut result = ReplayResult::default();
        for mut sequence in self.list_sequences()? {
            let (mut local_errors, diagnosis) = self.replay_with_best_layout(&mut sequence)?;
            result.head_layout = result.head_layout.or(sequence.head_layout);
            result.propagated_checkpoints.extend(diagnosis.propagated_checkpoints.into_iter().map(get_checkpoint));
            for fault in diagnosis.faults {
                let affected_checkpoints = fault.affected_checkpoints.iter().copied().map(get_checkpoint).collect();
                result.merge_fault(SideFault { divergence: self.create_divergence(&fault), affected_checkpoints });
                let index = local_errors.partition_point(|error| error.node_id < fault.local_error.node_id);
                local_errors[index] = fault.local_error;
            }
            for local_error in local_errors {
                result
                    .local_errors
                    .entry(get_checkpoint(local_error.node_id))
                    .or_default()
                    .push((sequence.seq, local_error));
            }
        }
        Ok(result)
    }

    /// Sets the head layout of `sequence`, and replays it. The other layout is correct only with the matching RoPE pairing.
    /// Without that, the layout itself is the fault.
    fn replay_with_best_layout(&self, sequence: &mut RecordedSequence) -> Result<(Vec<LocalError>, SequenceDiagnosis)> {
        let other_layout = detect_other_layout(sequence)?;
        sequence.head_layout = other_layout;
        let (local_errors, diagnosis) = self.replay_sequence(sequence)?;
        if other_layout.is_some()
            && let Some(first_fault) = diagnosis.faults.first()
            && matches!(first_fault.explanation.get_cause(), Cause::RopePairing | Cause::Unknown)
        {
            sequence.head_layout = None;
            let in_graph_layout = self.replay_sequence(sequence)?;
            let is_explained = in_graph_layout.1.faults.iter().all(|fault| {
                fault.explanation.get_cause() == Cause::QkPermutation
                    || !fault.affected_checkpoints.contains(&first_fault.local_error.node_id)
            });
            if is_explained {
                return Ok(in_graph_layout);
            }
            sequence.head_layout = other_layout;
        }
        Ok((local_errors, diagnosis))
    }

    fn replay_sequence(&self, sequence: &RecordedSequence) -> Result<(Vec<LocalError>, SequenceDiagnosis)> {
        let bar = progress::start_bar(&format!("replaying the {}", self.side), sequence.iter_recorded_nodes().count());
        let (local_errors, profile) = replay_checkpoints(sequence, || bar.inc(1))?;
        drop(bar);
        let diagnosis = diagnose_sequence(sequence, &local_errors, &profile)?;
        Ok((local_errors, diagnosis))
    }

    fn create_divergence(&self, fault: &DiagnosedFault) -> Divergence {
        let checkpoint = self.context.graph.nodes[fault.local_error.node_id].checkpoint;
        let (attribution, explanation) = match explain_as_file_fault(fault, self.trace, self.context.graph) {
            Some(explanation) => (Attribution::Model, explanation),
            None => (self.side.into(), Explanation::Replay(fault.explanation.clone())),
        };
        Divergence {
            scope: Some(fault.scope.clone()),
            evidence: fault.evidence.clone(),
            suspect_range: fault.suspect_range.clone(),
            origin: self.trace.rows(checkpoint).find_record(fault.position).and_then(|record| record.origin.clone()),
            ..Divergence::new(checkpoint, fault.position, attribution, explanation)
        }
    }

    /// Returns whether `checkpoint` is within the tolerance of a replay that starts from the tokens.
    pub fn passes_end_to_end(&self, checkpoint: Checkpoint) -> Result<bool> {
        let Some(node_id) = self.context.graph.find_node(checkpoint) else { return Ok(true) };
        for sequence in self.list_sequences()? {
            let (_, profile) = replay_checkpoints(&sequence, || ())?;
            let sequence = sequence.into_end_to_end();
            let positions = sequence.get_positions(node_id);
            let is_replayable = !positions.is_empty() && find_segment(&sequence, node_id, positions).is_some();
            if is_replayable && replay_rows(&sequence, &[], &profile, node_id, positions)?.is_failing() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Returns the layout opposite to the graph's, if the first recorded Q and the first recorded K are both much closer to it.
fn detect_other_layout(sequence: &mut RecordedSequence) -> Result<Option<HeadLayout>> {
    let graph = sequence.graph;
    let Some(rope) = graph.find_first_rope() else { return Ok(None) };
    let other_layout = HeadLayout::from_pairing(rope.pairing).get_opposite();
    let mut votes = Vec::new();
    for class in [OpClass::Query, OpClass::Key] {
        let Some(node_id) = sequence.iter_recorded_nodes().find(|&node_id| graph.nodes[node_id].class == class) else {
            continue;
        };
        let positions = [sequence.get_positions(node_id)[0]];
        if find_segment(sequence, node_id, &positions).is_none() {
            continue;
        }
        let mut measure_error = |layout| {
            sequence.head_layout = layout;
            let replayed = GraphEvaluator::new_exact(sequence, &[]).evaluate_rows(node_id, &positions)?;
            let recorded = sequence.read_comparable_rows(node_id, &positions, &replayed)?;
            anyhow::Ok(compute_rms_difference(&recorded.values, &replayed.values))
        };
        votes.push(measure_error(Some(other_layout))? < MAX_OTHER_LAYOUT_ERROR_RATIO * measure_error(None)?);
    }
    Ok((!votes.is_empty() && !votes.contains(&false)).then_some(other_layout))
}
