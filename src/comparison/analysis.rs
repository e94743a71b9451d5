//! Combines the text checks, the replays, the weight checks and the diff into one list of divergences.

use std::collections::BTreeSet;

use anyhow::Result;

use super::diff::CheckpointDiff;
use super::diff_analysis::analyze_diffs;
use super::diff_thresholds::DiffThresholds;
use super::divergence::merge_divergence;
use super::replay_analysis::{ReplayAnalysis, ReplayRequest};
use super::text_checks::check_text;
use super::validation::InputValidation;
use super::weight_checks::{CheckedWeight, check_weights};
use super::{ComparisonInput, Diagnostics, Divergence, Note, Side, Warning};
use crate::fault::Cause;
use crate::graph::{CheckpointOrder, Rank};
use crate::llama_cpp::Tokenizer;
use crate::trace::Checkpoint;

/// A comparison's input, and what has been derived from it before any replay.
#[derive(Clone, Copy)]
pub struct AnalysisInput<'a> {
    pub input: &'a ComparisonInput<'a>,
    pub order: &'a CheckpointOrder,
    pub thresholds: &'a DiffThresholds<'a>,
    pub validation: &'a InputValidation,
}

#[derive(Default)]
pub struct DivergenceAnalysis {
    /// In graph order.
    pub divergences: Vec<Divergence>,
    pub replay: ReplayAnalysis,
    /// Every checkpoint that has one of the faults.
    pub faulty_checkpoints: BTreeSet<Checkpoint>,
    /// The checkpoint at which the sides may have selected different experts.
    pub expert_tie: Option<Checkpoint>,
    pub checked_weights: Vec<CheckedWeight>,
}

/// Analyzes `diffs`, which are in graph order. It replays both sides if `can_replay` and the model has a graph.
pub fn analyze_divergences(
    context: AnalysisInput,
    diffs: &[CheckpointDiff],
    can_replay: bool,
    tokenizer: Option<&mut Tokenizer>,
    diagnostics: &mut Diagnostics,
) -> Result<DivergenceAnalysis> {
    let AnalysisInput { input, order, validation, .. } = context;
    let mut analysis = DivergenceAnalysis::default();
    if let Some(model) = input.model {
        analysis.divergences = check_text(input, model, tokenizer, diagnostics)?;
    }
    if !analysis.divergences.iter().any(|divergence| divergence.get_cause() == Cause::Tokens) {
        analysis.divergences.extend(validation.token_divergence.clone());
    }
    if can_replay && let (Some(model), Some(graph)) = (input.model, input.get_graph()) {
        let is_pass_ruled_out = !analysis.divergences.is_empty() || !diagnostics.warnings.is_empty();
        let request = ReplayRequest { model, graph, order, validation, diffs, is_pass_ruled_out };
        analysis.replay = ReplayAnalysis::new(input, &request, diagnostics)?;
        for fault in analysis.replay.iter_faults() {
            analysis.faulty_checkpoints.extend(&fault.affected_checkpoints);
            merge_divergence(&mut analysis.divergences, fault.divergence.clone());
        }
        if let Some(checkpoint) = analysis.replay.end_to_end_failure {
            diagnostics.add_warning(Warning::EndToEndErrorExceeded { checkpoint });
        }
        analysis.checked_weights = check_weights(input, model, graph, &mut analysis.divergences)?;
    }
    analysis.add_diff_divergence(context, diffs, diagnostics);
    analysis.divergences.sort_by_cached_key(|divergence| divergence.get_sort_key(order));
    Ok(analysis)
}

impl DivergenceAnalysis {
    pub fn find_first_faulty_rank(&self, order: &CheckpointOrder) -> Option<Rank> {
        self.faulty_checkpoints.iter().map(|&checkpoint| order.get_rank(checkpoint)).min()
    }

    /// Adds the first failing checkpoint that only the diff covers, unless a known fault precedes it.
    fn add_diff_divergence(&mut self, context: AnalysisInput, diffs: &[CheckpointDiff], diagnostics: &mut Diagnostics) {
        let AnalysisInput { input, order, thresholds, validation } = context;
        let [candidate, reference] = &self.replay.results;
        let has_different_layouts = |checkpoint| {
            candidate.head_layout != reference.head_layout && order.get_class(checkpoint).is_query_or_key()
        };
        let is_undecided = |diff: &&CheckpointDiff| {
            validation.is_comparable(diff.checkpoint)
                && !self.replay.covers_diff(diff)
                && !has_different_layouts(diff.checkpoint)
        };
        let diff_analysis = analyze_diffs(input, &Vec::from_iter(diffs.iter().filter(is_undecided)), thresholds, order);
        self.expert_tie = diff_analysis.expert_tie;
        if let Some(checkpoint) = self.expert_tie {
            let mut replayed = self.replay.results[Side::Candidate].local_errors.keys();
            if replayed.any(|&replayed| order.get_rank(replayed) >= order.get_rank(checkpoint)) {
                diagnostics.add_note(Note::PossibleExpertTie { checkpoint });
            } else {
                diagnostics.add_warning(Warning::PossibleExpertTie { checkpoint });
            }
        }
        if let Some(divergence) = diff_analysis.divergence
            && self.find_first_faulty_rank(order).is_none_or(|first| order.get_rank(divergence.checkpoint) < first)
        {
            self.faulty_checkpoints.insert(divergence.checkpoint);
            self.divergences.push(divergence);
        }
    }
}
