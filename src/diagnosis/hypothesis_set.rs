//! The hypotheses that have been tested on one checkpoint, and the selection among them.

use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;

use super::catalog::{Hypothesis, HypothesisKind, Tier, list_hypotheses};
use super::evaluator::{HypothesisEvaluator, HypothesisResult};
use super::patterns::find_failing_heads;
use super::search_target::SearchTarget;
use crate::fault::{Cause, Fault, FaultKind, PositionScope};
use crate::graph::{NodeId, Op};
use crate::numerics::statistics::compute_rms_difference;
use crate::numerics::tolerance::hypothesis::{
    DETECTION_RESIDUAL_RATIO, EQUIVALENCE_RELATIVE_DIFFERENCE, MAX_RESIDUAL_RATIO, MIN_OUTPUT_SCALE,
    MIN_PARTIAL_MATCH_COSINE, TIE_RESIDUAL_EPSILON, TIE_RESIDUAL_FACTOR,
};

/// A conclusive result of a search.
pub enum SearchResult {
    /// `faults` together explain the error. `equivalents` give the same values as the last of them.
    Explained { faults: Vec<Fault>, equivalents: Vec<Fault> },
    /// Faults with different causes fit about equally well.
    Tied(Vec<Fault>),
}

/// The positions and heads to apply a hypothesis to.
#[derive(Clone, PartialEq)]
struct TestScope {
    positions: PositionScope,
    heads: Option<Vec<usize>>,
}

impl TestScope {
    const ALL: Self = Self::from_positions(PositionScope::All);

    const fn from_positions(positions: PositionScope) -> Self {
        Self { positions, heads: None }
    }

    fn from_heads(heads: Vec<usize>) -> Self {
        Self { positions: PositionScope::All, heads: Some(heads) }
    }
}

pub struct HypothesisSet<'a> {
    target: SearchTarget<'a>,
    known_faults: &'a [Fault],
    evaluator: HypothesisEvaluator<'a>,
    /// The hypotheses that reduced the error, or correlate with it.
    partial_matches: Vec<(Arc<Hypothesis>, HypothesisResult)>,
    /// The parametric hypotheses on attention. A fit over all heads fails if only one head has the fault.
    parametric_attention_hypotheses: Vec<Arc<Hypothesis>>,
}

impl<'a> HypothesisSet<'a> {
    pub fn new(target: SearchTarget<'a>, known_faults: &'a [Fault]) -> Result<Self> {
        let evaluator =
            HypothesisEvaluator::new(target.sequence, known_faults, target.local_error, target.sample_positions())?;
        Ok(Self {
            target,
            known_faults,
            evaluator,
            partial_matches: Vec::new(),
            parametric_attention_hypotheses: Vec::new(),
        })
    }

    fn list_hypotheses(&self, region: &[NodeId], tiers: &[Tier]) -> Vec<Arc<Hypothesis>> {
        let list_tier = |&tier| list_hypotheses(self.target.get_graph(), self.target.local_error, region, tier);
        tiers.iter().flat_map(list_tier).map(Arc::new).collect()
    }

    /// Tests `tiers` on `region`: at all positions and heads, and then only where the error is.
    pub fn search_region(&mut self, region: &[NodeId], tiers: &[Tier]) -> Result<Option<SearchResult>> {
        let SearchTarget { sequence, local_error, .. } = self.target;
        let hypotheses = self.list_hypotheses(region, tiers);
        let is_parametric_attention = |hypothesis: &&Arc<Hypothesis>| {
            matches!(hypothesis.kind, HypothesisKind::Fitted(_))
                && matches!(sequence.graph.nodes[hypothesis.nodes[0]].op, Op::Attention(_))
        };
        self.parametric_attention_hypotheses.extend(hypotheses.iter().filter(is_parametric_attention).cloned());
        let mut scopes = vec![TestScope::ALL];
        // In a single op a fault affects only its own row, so the test at all positions covers any subset.
        if region.len() > 1 {
            let suspect_scope =
                PositionScope::find_enclosing(&local_error.list_suspect_positions(), sequence.get_calls());
            scopes.push(TestScope::from_positions(suspect_scope));
            if local_error.is_failing() {
                scopes.push(TestScope::from_positions(self.target.find_failing_scope()));
            }
        }
        let failing_heads =
            find_failing_heads(sequence, local_error, &self.evaluator.positions, &self.evaluator.baseline)?;
        scopes.extend(failing_heads.map(TestScope::from_heads));
        for (index, scope) in scopes.iter().enumerate() {
            if !scopes[..index].contains(scope)
                && let Some(result) = self.test_in_scope(&hypotheses, scope)?
            {
                return Ok(Some(result));
            }
        }
        Ok(None)
    }

    /// Tests only the most likely hypotheses on `region`, and only at all positions and heads.
    pub fn search_likely_faults(&mut self, region: &[NodeId]) -> Result<Option<SearchResult>> {
        self.test_in_scope(&self.list_hypotheses(region, &[Tier::Likely]), &TestScope::ALL)
    }

    /// Tests the best partial matches in single heads, and in types of forward call. Attention spreads such a fault to every
    /// column and to later rows, but its error still correlates with that of the same fault at full scope.
    pub fn search_narrower_scopes(&mut self) -> Result<Option<SearchResult>> {
        /// Each is tested once per head, so this bounds the time.
        const RETESTED_COUNT: usize = 4;
        let graph = self.target.get_graph();
        let select_best = |compute_score: &dyn Fn(&HypothesisResult) -> f64| {
            let scored = self.partial_matches.iter().map(|(hypothesis, result)| (compute_score(result), hypothesis));
            let mut scored: Vec<_> = scored.filter(|(score, _)| score.is_finite()).collect();
            scored.sort_by(|a, b| b.0.total_cmp(&a.0));
            scored.into_iter().take(RETESTED_COUNT).map(|(_, hypothesis)| hypothesis)
        };
        let best_by_cosine = select_best(&|result| self.evaluator.compute_cosine(result));
        let best_by_row = select_best(&|result| -result.residual_ratios.iter().copied().fold(f64::INFINITY, f64::min));
        let mut tests = Vec::new();
        for hypothesis in best_by_cosine.chain(best_by_row).chain(&self.parametric_attention_hypotheses) {
            let count_heads = |&node_id: &NodeId| Some(graph.nodes[node_id].width / graph.get_head_size(node_id)?);
            let head_count = hypothesis.nodes.iter().map(count_heads).min().flatten().unwrap_or(0);
            let call_scopes = [PositionScope::PREFILLS, PositionScope::FirstCall, PositionScope::LaterPrefills];
            let head_scopes = (0..head_count).map(|head| TestScope::from_heads(vec![head]));
            let scopes = call_scopes.map(TestScope::from_positions).into_iter().chain(head_scopes);
            tests.extend(scopes.map(|scope| (hypothesis.clone(), scope)));
        }
        self.run_tests(tests)
    }

    fn test_in_scope(&mut self, hypotheses: &[Arc<Hypothesis>], scope: &TestScope) -> Result<Option<SearchResult>> {
        self.run_tests(hypotheses.iter().map(|hypothesis| (hypothesis.clone(), scope.clone())).collect())
    }

    fn run_tests(&mut self, tests: Vec<(Arc<Hypothesis>, TestScope)>) -> Result<Option<SearchResult>> {
        let evaluator = &self.evaluator;
        let is_partial_match = |result: &HypothesisResult| {
            !matches!(result.fault.kind, FaultKind::OutputScale(scale) if scale.abs() < MIN_OUTPUT_SCALE)
                && (result.residual_ratios.iter().any(|&ratio| ratio < MAX_RESIDUAL_RATIO)
                    || result.compute_mean_residual() < DETECTION_RESIDUAL_RATIO
                    || evaluator.compute_cosine(result) > MIN_PARTIAL_MATCH_COSINE)
        };
        let results = tests.into_par_iter().map(|(hypothesis, TestScope { positions, heads })| {
            let create_fault = |kind| Fault { kind, nodes: hypothesis.nodes.clone(), positions, heads };
            let result = match &hypothesis.kind {
                HypothesisKind::Fixed(kind) => Some(evaluator.evaluate_fault(create_fault(kind.clone()))?),
                HypothesisKind::Fitted(parametric) => {
                    parametric.fit_parameter(evaluator, &create_fault(parametric.create_example()))?
                }
            };
            Ok(result.filter(is_partial_match).map(|result| (hypothesis, result)))
        });
        self.partial_matches.extend(results.collect::<Result<Vec<_>>>()?.into_iter().flatten());
        self.select_best_result()
    }

    fn iter_results(&self) -> impl Iterator<Item = &HypothesisResult> {
        self.partial_matches.iter().map(|(_, result)| result)
    }

    /// Returns the detected fault with no free parameter that leaves the least error.
    pub fn find_best_fixed_fault(&self) -> Option<&Fault> {
        let detected = self.iter_results().filter(|result| {
            !result.fault.kind.has_free_parameter() && result.compute_mean_residual() < DETECTION_RESIDUAL_RATIO
        });
        find_min_residual(detected).map(|result| &result.fault)
    }

    pub fn compute_min_held_out_residual(&self) -> f64 {
        self.iter_results().map(HypothesisResult::compute_held_out_residual).fold(1.0, f64::min)
    }

    /// Lists the results that are tied with the best, without those that have a simpler explanation among them.
    fn list_tied_results(&self) -> Vec<&HypothesisResult> {
        let min_residual =
            self.iter_results().map(HypothesisResult::compute_mean_residual).fold(f64::INFINITY, f64::min);
        let max_residual = TIE_RESIDUAL_FACTOR * min_residual + TIE_RESIDUAL_EPSILON;
        let mut tied: Vec<_> =
            self.iter_results().filter(|result| result.compute_mean_residual() <= max_residual).collect();
        // A wrong epsilon is far more frequent than one outside the root.
        if tied.iter().any(|result| matches!(result.fault.kind, FaultKind::NormEpsilon(_))) {
            tied.retain(|result| result.fault.kind != FaultKind::EpsilonOutsideRoot);
        }
        // A free parameter can imitate a fixed fault, so a fixed fault that fits as well is preferred.
        if tied.iter().any(|result| !result.fault.kind.has_free_parameter()) {
            tied.retain(|result| !result.fault.kind.has_free_parameter());
        }
        tied
    }

    /// Accepts the best result if it passes verification, and reports any other cause that fits as well.
    fn select_best_result(&self) -> Result<Option<SearchResult>> {
        let tied = self.list_tied_results();
        let Some(best) = find_min_residual(tied.iter().copied()) else { return Ok(None) };
        let change = compute_rms_difference(&best.values.values, &self.evaluator.baseline.values);
        let is_equivalent = |result: &HypothesisResult| {
            compute_rms_difference(&result.values.values, &best.values.values)
                <= EQUIVALENCE_RELATIVE_DIFFERENCE * change
        };
        let selected = tied.iter().copied().find(|result| is_equivalent(result)).unwrap_or(best);
        let faults: Vec<_> = self.known_faults.iter().chain([&selected.fault]).cloned().collect();
        if selected.compute_held_out_residual() > MAX_RESIDUAL_RATIO
            || !self.target.verify_faults(&faults, selected.relative_change)?
        {
            return Ok(None);
        }
        let get_cause = |result: &HypothesisResult| result.fault.kind.get_cause();
        let mut alternatives: Vec<&HypothesisResult> = Vec::new();
        for result in tied {
            if alternatives.iter().chain([&selected]).all(|listed| get_cause(listed) != get_cause(result)) {
                alternatives.push(result);
            }
        }
        // No rotation equals a rotation by position 0. If the prefill was recorded, the catalog's order decides between them.
        let has_prefill = self.target.local_error.find_row(1).is_some();
        let is_rope = |result| matches!(get_cause(result), Cause::RopeMissing | Cause::RopePosition);
        let are_equivalent = alternatives
            .iter()
            .all(|result| has_prefill && is_equivalent(result) && is_rope(result) && is_rope(selected));
        let alternatives = alternatives.into_iter().map(|result| result.fault.clone());
        Ok(Some(if are_equivalent {
            SearchResult::Explained { faults, equivalents: alternatives.collect() }
        } else {
            SearchResult::Tied([selected.fault.clone()].into_iter().chain(alternatives).collect())
        }))
    }
}

fn find_min_residual<'r>(results: impl Iterator<Item = &'r HypothesisResult>) -> Option<&'r HypothesisResult> {
    results.min_by(|a, b| a.compute_mean_residual().total_cmp(&b.compute_mean_residual()))
}
