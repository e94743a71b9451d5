//! Replays both sides, and reconciles their faults.

use std::collections::BTreeSet;

use anyhow::Result;

use super::diff::CheckpointDiff;
use super::side_replay::{ReplayInput, ReplayResult, SideFault};
use super::validation::InputValidation;
use super::{Attribution, ComparisonInput, Diagnostics, Divergence, Explanation, Note, Side};
use crate::fault::Cause;
use crate::graph::{CheckpointOrder, Graph, Model};
use crate::replay::ReplayContext;
use crate::trace::{Checkpoint, Trace};

/// The default is the analysis of a comparison that has no replay.
#[derive(Default)]
pub struct ReplayAnalysis {
    /// The candidate's replay and the reference's.
    pub results: [ReplayResult; 2],
    /// The checkpoints at which the replay is not trusted, so that the diff decides.
    pub deferred_to_diff: BTreeSet<Checkpoint>,
    /// The last checkpoint of the main path, if no replay found a fault, yet the sides differ there and one of them fails a
    /// replay from the tokens. Local errors that are each within tolerance can add up to more than rounding does.
    pub end_to_end_failure: Option<Checkpoint>,
}

/// What the replay of both sides reads, beside the comparison's input.
pub struct ReplayRequest<'a> {
    pub model: &'a Model,
    pub graph: &'a Graph,
    pub order: &'a CheckpointOrder,
    pub validation: &'a InputValidation,
    /// In graph order.
    pub diffs: &'a [CheckpointDiff],
    /// Whether an earlier check has ruled out a pass, so that the end-to-end replay could not change the verdict.
    pub is_pass_ruled_out: bool,
}

impl ReplayAnalysis {
    pub fn new(input: &ComparisonInput, request: &ReplayRequest, diagnostics: &mut Diagnostics) -> Result<Self> {
        let traces = input.get_traces();
        let unused_tokens = request.model.list_unused_tokens();
        let context =
            ReplayContext { graph: request.graph, selection: input.selection, unused_tokens: &unused_tokens, traces };
        // Where a side lists no token, it is assumed to have been fed the other side's.
        let tokens = Side::BOTH.map(|side| {
            let mut tokens = traces[side.get_opposite()].get_tokens().clone();
            tokens.extend(traces[side].get_tokens());
            tokens
        });
        let long_context_graph = request.graph.specialize_for_context(usize::MAX);
        let replay_side = |side: Side| {
            ReplayInput { context, trace: traces[side], side, tokens: &tokens[side] }
                .replay_with_best_graph(&long_context_graph, request.order)
        };
        // Each replay has phases that use only one core.
        let (candidate, reference) = rayon::join(|| replay_side(Side::Candidate), || replay_side(Side::Reference));
        let (candidate_input, candidate_result) = candidate?;
        let (reference_input, reference_result) = reference?;
        let replay_inputs = [candidate_input, reference_input];
        let mut analysis = Self { results: [candidate_result, reference_result], ..Self::default() };
        for side in Side::BOTH {
            let result = &mut analysis.results[side];
            if result.faults.is_empty()
                && let Some(fused_trace) = input.sides[side].fused_trace
            {
                result.faults = find_fused_only_faults(&replay_inputs[side], fused_trace)?;
            }
            result.faults.extend(find_missing_logits(&replay_inputs[side]));
            if result.has_optional_long_factors {
                diagnostics.add_note(Note::LongRopeFactors { side });
            }
            if let Some(layout) = result.head_layout {
                diagnostics.add_note(Note::OtherHeadLayout { side, layout });
            }
        }
        analysis.results[Side::Reference]
            .faults
            .retain(|fault| request.validation.is_comparable(fault.divergence.checkpoint));
        analysis.defer_shared_errors(request.diffs, diagnostics);
        for side in
            Side::BOTH.into_iter().filter(|&side| traces[side].get_header().is_some_and(|header| header.is_pinned))
        {
            for SideFault { divergence, .. } in &mut analysis.results[side].faults {
                if divergence.get_cause() == Cause::Unknown {
                    divergence.attribution = Attribution::Unknown;
                    divergence.is_graph_suspect = true;
                }
            }
        }
        if !request.is_pass_ruled_out && analysis.iter_faults().next().is_none() {
            analysis.end_to_end_failure = analysis.find_end_to_end_failure(&replay_inputs, request.diffs)?;
        }
        Ok(analysis)
    }

    /// Iterates over the candidate's faults, and then the reference's.
    pub fn iter_faults(&self) -> impl Iterator<Item = &SideFault> {
        self.results.iter().flat_map(|result| &result.faults)
    }

    /// Returns whether both replays have a local error for every row of `diff`. A row whose inputs are not finite has none.
    pub fn covers_diff(&self, diff: &CheckpointDiff) -> bool {
        let covers_rows = |result: &ReplayResult| {
            diff.rows
                .iter()
                .all(|row| result.find_row(diff.checkpoint, row.position).is_some_and(|row| !row.error.is_nan()))
        };
        !self.deferred_to_diff.contains(&diff.checkpoint) && self.results.iter().all(covers_rows)
    }

    /// Where both sides differ from the graph with no known cause, and agree with each other, the graph is suspect. So it drops
    /// those faults, and leaves their checkpoints to the diff.
    fn defer_shared_errors(&mut self, diffs: &[CheckpointDiff], diagnostics: &mut Diagnostics) {
        for diff in diffs.iter().filter(|diff| !diff.rows.is_empty() && diff.find_first_failure().is_none()) {
            let is_at_checkpoint = |fault: &SideFault| fault.divergence.checkpoint == diff.checkpoint;
            let is_unexplained =
                |fault: &SideFault| is_at_checkpoint(fault) && fault.divergence.get_cause() == Cause::Unknown;
            if !self.results.iter().all(|result| result.faults.iter().any(is_unexplained)) {
                continue;
            }
            diagnostics.add_note(Note::BothSidesDifferFromGraph { checkpoint: diff.checkpoint });
            for result in &mut self.results {
                let dropped_faults = result.faults.extract_if(.., |fault| is_at_checkpoint(fault));
                self.deferred_to_diff.extend(dropped_faults.flat_map(|fault| fault.affected_checkpoints));
                self.deferred_to_diff.extend(&result.propagated_checkpoints);
            }
        }
    }

    fn find_end_to_end_failure(
        &self,
        replay_inputs: &[ReplayInput; 2],
        diffs: &[CheckpointDiff],
    ) -> Result<Option<Checkpoint>> {
        let is_layer_boundary = |diff: &&CheckpointDiff| diff.checkpoint.is_layer_boundary();
        if let Some(last) = diffs.iter().filter(is_layer_boundary).rfind(|diff| !diff.rows.is_empty())
            && last.find_first_failure().is_some()
            && self.covers_diff(last)
        {
            for replay_input in replay_inputs {
                if !replay_input.passes_end_to_end(last.checkpoint)? {
                    return Ok(Some(last.checkpoint));
                }
            }
        }
        Ok(None)
    }
}

/// Returns the faults of `fused_trace`, for a side whose run with every op recorded has none.
fn find_fused_only_faults(input: &ReplayInput, fused_trace: &Trace) -> Result<Vec<SideFault>> {
    let [mut unfused_logits, mut fused_logits] = [input.trace, fused_trace].map(|trace| trace.rows(Checkpoint::Logits));
    for position in fused_logits.iter_positions() {
        if unfused_logits.get(position)? == fused_logits.get(position)? {
            continue;
        }
        let mut faults = ReplayInput { trace: fused_trace, ..*input }.replay_side()?.faults;
        faults.iter_mut().for_each(|fault| fault.divergence.is_fused_only = true);
        return Ok(faults);
    }
    Ok(Vec::new())
}

/// Detects logits that end before a token that the model uses.
fn find_missing_logits(input: &ReplayInput) -> Option<SideFault> {
    let ReplayContext { graph, unused_tokens, .. } = input.context;
    let (record, logit_count) =
        input.trace.get_records(Checkpoint::Logits).iter().find_map(|record| Some((record, record.width?)))?;
    let vocabulary_size = graph.get_vocabulary_size();
    let missing_count =
        (logit_count..vocabulary_size).filter(|&token| unused_tokens.binary_search(&(token as u32)).is_err()).count();
    let explanation = Explanation::MissingLogits { logit_count, vocabulary_size, missing_count };
    (missing_count > 0).then(|| SideFault {
        divergence: Divergence::new(Checkpoint::Logits, record.start, input.side, explanation),
        affected_checkpoints: [Checkpoint::Logits].into(),
    })
}
