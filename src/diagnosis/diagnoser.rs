//! Goes through a sequence's checkpoints in graph order, and assigns each local error to a new or a known fault.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::catalog::transfer_fault;
use super::evaluator::HypothesisEvaluator;
use super::fault_group::{FaultGroup, GroupEvidence};
use super::hypothesis_set::SearchResult;
use super::patterns::ErrorPatternDetector;
use super::search::{search_all_faults, search_subtle_faults};
use super::search_target::SearchTarget;
use super::{DiagnosedFault, FaultDescription, FaultExplanation};
use crate::fault::{Cause, Fault, PositionScope};
use crate::graph::NodeId;
use crate::numerics::statistics::compute_median;
use crate::numerics::tolerance::hypothesis::{
    DETECTION_RESIDUAL_RATIO, MIN_DETECTION_ELEMENT_COUNT, MIN_ERROR_TO_FLOOR_RATIO, MIN_FIT_ROW_COUNT,
};
use crate::numerics::tolerance::local_error::SegmentDepth;
use crate::replay::{FormatProfile, LocalError, RecordedSequence, RowError, find_segment};
use crate::system::progress;

/// After this many unexplained errors, a further search is unlikely to succeed, and is skipped to bound the time.
const MAX_UNEXPLAINED_SEARCH_COUNT: usize = 4;

/// A known fault is tested on a multi-layer segment only up to this many nodes before it, about four layers, since each test
/// evaluates the entire segment.
const MAX_MULTI_LAYER_LOOKBACK: usize = 72;

pub struct SequenceDiagnosis {
    /// In graph order.
    pub faults: Vec<DiagnosedFault>,
    /// The failing checkpoints whose error is propagated from one of `faults`.
    pub propagated_checkpoints: BTreeSet<NodeId>,
}

/// Diagnoses the `local_errors` of a sequence, which are in graph order.
pub fn diagnose_sequence(
    sequence: &RecordedSequence,
    local_errors: &[LocalError],
    profile: &FormatProfile,
) -> Result<SequenceDiagnosis> {
    let _spinner = progress::start_spinner("testing fault hypotheses");
    let mut diagnoser =
        FaultDiagnoser { sequence, profile, local_errors, groups: Vec::new(), propagated_checkpoints: BTreeSet::new() };
    let subtle_suspects = diagnoser.select_subtle_suspects();
    for local_error in local_errors {
        if local_error.is_failing() || subtle_suspects.contains(&local_error.node_id) {
            diagnoser.diagnose_checkpoint(local_error)?;
        }
    }
    let mut faults = Vec::new();
    for mut group in std::mem::take(&mut diagnoser.groups) {
        diagnoser.test_on_passing_checkpoints(&mut group)?;
        let first_target = diagnoser.find_target(group.affected_checkpoints[0]);
        faults.push(group.into_diagnosed_fault(first_target)?);
    }
    faults.sort_by_key(|fault| fault.local_error.node_id);
    Ok(SequenceDiagnosis { faults, propagated_checkpoints: diagnoser.propagated_checkpoints })
}

struct FaultDiagnoser<'a> {
    sequence: &'a RecordedSequence<'a>,
    profile: &'a FormatProfile,
    local_errors: &'a [LocalError],
    groups: Vec<FaultGroup>,
    propagated_checkpoints: BTreeSet<NodeId>,
}

impl<'a> FaultDiagnoser<'a> {
    fn create_target(&self, local_error: &'a LocalError) -> SearchTarget<'a> {
        SearchTarget { sequence: self.sequence, profile: self.profile, local_error }
    }

    fn find_target(&self, node_id: NodeId) -> SearchTarget<'a> {
        self.create_target(&self.local_errors[self.local_errors.partition_point(|error| error.node_id < node_id)])
    }

    fn is_same_kind(&self, a: NodeId, b: NodeId) -> bool {
        self.sequence.graph.get_kind(a) == self.sequence.graph.get_kind(b)
    }

    fn count_groups(&self, cause: Cause) -> usize {
        self.groups.iter().filter(|group| group.get_cause() == cause).count()
    }

    /// Selects the passing checkpoints to search: of each kind, the first, which shows a fault in every layer, and the one
    /// with the highest error for its noise, which shows a fault in one layer.
    fn select_subtle_suspects(&self) -> BTreeSet<NodeId> {
        let mut errors_by_kind = BTreeMap::<_, Vec<&LocalError>>::new();
        for error in self.local_errors {
            if error.depth != SegmentDepth::MultiLayer
                && !error.is_failing()
                && error.list_suspect_positions().len() >= MIN_FIT_ROW_COUNT
            {
                errors_by_kind.entry(self.sequence.graph.get_kind(error.node_id)).or_default().push(error);
            }
        }
        let compute_ratio = |error: &LocalError| compute_median(error.rows.iter().map(RowError::compute_noise_ratio));
        let selected = errors_by_kind.values().flat_map(|errors| {
            [errors.first(), errors.iter().max_by(|a, b| compute_ratio(a).total_cmp(&compute_ratio(b)))]
        });
        selected.flatten().map(|error| error.node_id).collect()
    }

    fn diagnose_checkpoint(&mut self, local_error: &'a LocalError) -> Result<()> {
        let node_id = local_error.node_id;
        let target = self.create_target(local_error);
        let non_finite_row = local_error.iter_failing_rows().next().filter(|row| row.error.is_infinite());
        let positions = non_finite_row.map_or_else(|| target.sample_positions(), |row| vec![row.position]);
        if positions.is_empty() {
            return Ok(());
        }
        let Some(segment) = find_segment(self.sequence, node_id, &positions) else { return Ok(()) };
        if self.is_propagated(node_id, &segment) {
            if local_error.is_failing() {
                self.propagated_checkpoints.insert(node_id);
            }
        } else if !local_error.is_failing() {
            self.diagnose_passing_checkpoint(target)?;
        } else {
            let detector = ErrorPatternDetector::new(self.sequence, local_error, positions)?;
            match non_finite_row {
                Some(_) => self.add_pattern(node_id, detector.explain_non_finite(&segment)?),
                None => self.diagnose_failing_checkpoint(target, &detector)?,
            }
        }
        Ok(())
    }

    fn diagnose_passing_checkpoint(&mut self, target: SearchTarget) -> Result<()> {
        // A known fault is left to `test_on_passing_checkpoints`.
        if let Some(SearchResult::Explained { faults, equivalents }) = search_subtle_faults(target)?
            && faults.iter().all(|fault| self.count_groups(fault.kind.get_cause()) == 0)
        {
            self.add_faults(target.local_error.node_id, &faults, equivalents);
        }
        Ok(())
    }

    fn diagnose_failing_checkpoint(&mut self, target: SearchTarget, detector: &ErrorPatternDetector) -> Result<()> {
        let node_id = target.local_error.node_id;
        let evident_pattern = match detector.find_wrong_embedding() {
            None if self.count_groups(Cause::StaleBuffer) > 0 => detector.find_duplicate_checkpoint()?,
            None => detector.find_zero_output()?,
            explanation => explanation,
        };
        if let Some(explanation) = evident_pattern {
            self.add_pattern(node_id, explanation);
            return Ok(());
        }
        let Some(known_faults) = self.apply_known_faults(target)? else { return Ok(()) };
        let has_pattern_of_same_kind = |group: &FaultGroup| {
            group.get_fault().is_none()
                && group.affected_checkpoints.iter().any(|&other| self.is_same_kind(other, node_id))
        };
        if let Some(index) = self.groups.iter().position(has_pattern_of_same_kind) {
            self.groups[index].affected_checkpoints.push(node_id);
            return Ok(());
        }
        let is_searched = self.count_groups(Cause::Unknown) < MAX_UNEXPLAINED_SEARCH_COUNT;
        let tied_faults = match if is_searched { search_all_faults(target, &known_faults)? } else { None } {
            Some(SearchResult::Explained { faults, equivalents }) => {
                self.add_faults(node_id, &faults[known_faults.len()..], equivalents);
                return Ok(());
            }
            Some(SearchResult::Tied(faults)) => faults,
            None => Vec::new(),
        };
        // A multi-layer segment is hard to match exactly, so the residual of a known fault there is no sign of another.
        if target.local_error.depth == SegmentDepth::MultiLayer && !known_faults.is_empty() {
            return Ok(());
        }
        let explanation = if tied_faults.is_empty()
            && let Some(duplicate) = detector.find_duplicate_checkpoint()?
        {
            duplicate
        } else if tied_faults.is_empty()
            && let Some(stale) = detector.find_stale_output()?
        {
            stale
        } else {
            let tied_hypotheses = FaultDescription::from_faults(self.sequence.graph, &tied_faults);
            FaultExplanation::Unexplained { tied_hypotheses, pattern: detector.measure_error_pattern() }
        };
        self.add_pattern(node_id, explanation);
        Ok(())
    }

    /// Returns whether the `segment` of a checkpoint contains a faulty checkpoint that was not recorded completely, or reads
    /// one that was recorded from the wrong buffer.
    fn is_propagated(&self, node_id: NodeId, segment: &[NodeId]) -> bool {
        let nodes = &self.sequence.graph.nodes;
        let is_input = |other: &NodeId| segment.iter().any(|&reader| nodes[reader].inputs.contains(other));
        let is_in_segment = |other: &NodeId| *other != node_id && segment.contains(other);
        self.groups.iter().any(|group| {
            group.affected_checkpoints.iter().any(is_in_segment)
                || group.get_cause() == Cause::StaleBuffer
                    && group.affected_checkpoints.iter().chain(&self.propagated_checkpoints).any(is_input)
        })
    }

    /// Adds `target` to each group whose fault is detected in it. Returns those faults, or `None` if they explain it entirely.
    fn apply_known_faults(&mut self, target: SearchTarget) -> Result<Option<Vec<Fault>>> {
        let suspects = target.list_suspect_nodes();
        let mut known_faults = Vec::new();
        for group in &mut self.groups {
            let Some(mut fault) =
                group.get_fault().and_then(|fault| transfer_fault(fault, target.get_graph(), &suspects))
            else {
                continue;
            };
            if target.local_error.depth == SegmentDepth::SingleOp {
                fault.positions = PositionScope::All;
            }
            let result = HypothesisEvaluator::new(
                target.sequence,
                &known_faults,
                target.local_error,
                target.sample_positions(),
            )?
            .evaluate_fault(fault)?;
            if result.compute_mean_residual() < DETECTION_RESIDUAL_RATIO {
                group.add_checkpoint(target.local_error.node_id, &result.fault);
                known_faults.push(result.fault);
                if !target.replay_sample(&known_faults)?.is_failing() {
                    return Ok(None);
                }
            }
        }
        Ok(Some(known_faults))
    }

    /// `equivalents` belong to the last of `faults`.
    fn add_faults(&mut self, node_id: NodeId, faults: &[Fault], mut equivalents: Vec<Fault>) {
        for fault in faults.iter().rev() {
            // The same fault kind may have been found first at other positions or in other ops.
            let has_same_kind =
                |group: &&mut FaultGroup| group.get_fault().is_some_and(|known| known.kind == fault.kind);
            if let Some(group) = self.groups.iter_mut().find(has_same_kind) {
                group.add_checkpoint(node_id, fault);
                continue;
            }
            let evidence = GroupEvidence::Hypothesis {
                fault: fault.clone(),
                other_faults: faults.iter().filter(|other| other.nodes != fault.nodes).cloned().collect(),
                equivalents: std::mem::take(&mut equivalents),
            };
            self.groups.push(FaultGroup::new(evidence, node_id));
        }
    }

    /// Non-finite values and stale buffers are one fault wherever they occur. Any other pattern is one fault per kind.
    fn add_pattern(&mut self, node_id: NodeId, explanation: FaultExplanation) {
        let cause = explanation.get_cause();
        let is_same_fault = |group: &FaultGroup| {
            group.get_cause() == cause
                && (matches!(cause, Cause::NonFinite | Cause::StaleBuffer)
                    || self.is_same_kind(group.affected_checkpoints[0], node_id))
        };
        match self.groups.iter().position(is_same_fault) {
            Some(index) => self.groups[index].affected_checkpoints.push(node_id),
            None => self.groups.push(FaultGroup::new(GroupEvidence::Pattern(explanation), node_id)),
        }
    }

    /// Completes the scope of `group`. Its fault has no parameter left to fit, so a small reduction of error detects it.
    fn test_on_passing_checkpoints(&self, group: &mut FaultGroup) -> Result<()> {
        let first_id = group.affected_checkpoints[0];
        let passing_errors = self.local_errors.iter().filter(|error| !error.is_failing());
        let Some(fault) = group.get_fault().cloned() else {
            let peers = passing_errors.filter(|error| self.is_same_kind(error.node_id, first_id));
            group
                .unaffected_checkpoints
                .extend(peers.filter(|error| error.depth != SegmentDepth::MultiLayer).map(|error| error.node_id));
            return Ok(());
        };
        let sample = self.find_target(first_id).sample_positions();
        for local_error in passing_errors {
            let node_id = local_error.node_id;
            let target = self.create_target(local_error);
            let is_within_lookback = local_error.depth != SegmentDepth::MultiLayer
                || (node_id < first_id && node_id + MAX_MULTI_LAYER_LOOKBACK > first_id);
            let rows = local_error.rows.iter().filter(|row| row.error.is_finite() && sample.contains(&row.position));
            let positions: Vec<_> = rows.map(|row| row.position).collect();
            // A segment that contains an affected checkpoint has the error whether or not its own nodes have the fault.
            if positions.is_empty()
                || !is_within_lookback
                || target.list_segment_nodes().iter().any(|other| group.affected_checkpoints.contains(other))
            {
                continue;
            }
            let Some(transferred) = transfer_fault(&fault, self.sequence.graph, &target.list_suspect_nodes()) else {
                continue;
            };
            let is_same_kind = transferred.nodes.iter().any(|&a| fault.nodes.iter().any(|&b| self.is_same_kind(a, b)));
            let element_count = self.sequence.get_tensor_info(node_id).column_count.saturating_mul(positions.len());
            let floor_ratio = compute_median(local_error.rows.iter().map(|row| row.error / row.error_floor));
            let is_detectable = element_count >= MIN_DETECTION_ELEMENT_COUNT && floor_ratio > MIN_ERROR_TO_FLOOR_RATIO;
            let result =
                HypothesisEvaluator::new(self.sequence, &[], local_error, positions)?.evaluate_fault(transferred)?;
            let residual = result.compute_mean_residual();
            if residual < DETECTION_RESIDUAL_RATIO && is_detectable {
                group.add_checkpoint(node_id, &result.fault);
            } else if residual > 1.0 / DETECTION_RESIDUAL_RATIO && is_same_kind {
                group.unaffected_checkpoints.push(node_id);
            }
        }
        group.affected_checkpoints.sort_unstable();
        Ok(())
    }
}
