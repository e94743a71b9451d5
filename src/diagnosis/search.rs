//! The order in which regions and tiers of the catalog are searched.

use anyhow::Result;
use itertools::Itertools;

use super::catalog::Tier;
use super::fault_group::list_distinct_layers;
use super::hypothesis_set::{HypothesisSet, SearchResult};
use super::search_target::SearchTarget;
use crate::fault::{Fault, FaultKind};
use crate::graph::{NodeId, Op};
use crate::numerics::tolerance::hypothesis::{MAX_SECOND_FAULT_RESIDUAL_RATIO, MIN_FIT_ROW_COUNT};
use crate::numerics::tolerance::local_error::SegmentDepth;

const FREQUENT_TIERS: [Tier; 2] = [Tier::Subtle, Tier::Common];

/// Searches a checkpoint that is within tolerance for the faults that can be that small.
pub fn search_subtle_faults(target: SearchTarget) -> Result<Option<SearchResult>> {
    if target.sample_positions().len() < MIN_FIT_ROW_COUNT {
        return Ok(None);
    }
    let suspects = target.list_suspect_nodes();
    match HypothesisSet::new(target, &[])?.search_region(&suspects, &[Tier::Subtle])? {
        None if target.local_error.rows.iter().any(|row| row.is_reproduced && row.format.is_coarse()) => {
            search_common_epsilons(target, &suspects)
        }
        result => Ok(result),
    }
}

/// Through int8 rounding, a small change of a parameter has no gradient to fit. But only the engine's epsilon reproduces its
/// roundings, so the two common values are tested directly.
fn search_common_epsilons(target: SearchTarget, suspects: &[NodeId]) -> Result<Option<SearchResult>> {
    const COMMON_EPSILONS: [f32; 2] = [1e-5, 1e-6];
    let nodes = &target.get_graph().nodes;
    let norms: Vec<_> =
        suspects.iter().copied().filter(|&node_id| matches!(nodes[node_id].op, Op::Norm { .. })).collect();
    let Some(&Op::Norm { epsilon: correct, .. }) = norms.first().map(|&node_id| &nodes[node_id].op) else {
        return Ok(None);
    };
    let create_faults = |epsilon: f32| vec![Fault::new(FaultKind::NormEpsilon(epsilon.into()), norms.clone())];
    for epsilon in COMMON_EPSILONS.into_iter().filter(|&epsilon| epsilon != correct) {
        // Format inference on the sample alone can find a better format, and then the correct epsilon verifies too.
        if target.verify_faults(&create_faults(epsilon), None)?
            && !target.verify_faults(&create_faults(correct), None)?
        {
            return Ok(Some(SearchResult::Explained { faults: create_faults(epsilon), equivalents: Vec::new() }));
        }
    }
    Ok(None)
}

/// Searches a failing checkpoint for any fault, on the graph with `known_faults` applied.
pub fn search_all_faults(target: SearchTarget, known_faults: &[Fault]) -> Result<Option<SearchResult>> {
    /// The rare tier is large, and each test evaluates the entire segment.
    const MAX_RARE_TIER_LAYER_COUNT: usize = 4;
    let graph = target.get_graph();
    let segment = target.list_segment_nodes();
    let mut hypotheses = HypothesisSet::new(target, known_faults)?;
    if target.is_expensive() {
        return hypotheses.search_likely_faults(&segment);
    }
    let regions = list_regions(target, &segment);
    for region in &regions {
        if let Some(result) = hypotheses.search_region(region, &FREQUENT_TIERS)? {
            return Ok(Some(result));
        }
    }
    // The larger region within one layer, so that faults before and after a partly recorded checkpoint can tie.
    let rare_region = regions
        .iter()
        .take(2)
        .filter(|region| list_distinct_layers(graph, region).len() <= 1)
        .max_by_key(|region| region.len());
    if list_distinct_layers(graph, &segment).len() <= MAX_RARE_TIER_LAYER_COUNT
        && let Some(region) = rare_region
        && let Some(result) = hypotheses.search_region(region, &[Tier::Rare])?
    {
        return Ok(Some(result));
    }
    match hypotheses.search_narrower_scopes()? {
        None if known_faults.is_empty() && target.local_error.depth != SegmentDepth::MultiLayer => {
            search_fault_pair(target, &hypotheses)
        }
        result => Ok(result),
    }
}

/// Lists the parts of `segment` that one fault may span, the most likely first.
fn list_regions(target: SearchTarget, segment: &[NodeId]) -> Vec<Vec<NodeId>> {
    /// Testing one layer evaluates all of them, so the time is quadratic in this.
    const MAX_SEPARATE_LAYER_COUNT: usize = 6;
    let graph = target.get_graph();
    let suspects = target.list_suspect_nodes();
    let suspect_layers = list_distinct_layers(graph, &suspects);
    let select_layer = |layer| segment.iter().copied().filter(|&node_id| graph.get_layer(node_id) == layer).collect();
    let mut regions = vec![suspects, select_layer(graph.get_layer(target.local_error.node_id)), segment.to_vec()];
    if (2..=MAX_SEPARATE_LAYER_COUNT).contains(&suspect_layers.len()) {
        regions.extend(suspect_layers.into_iter().map(|layer| select_layer(Some(layer as u32))));
    }
    regions.into_iter().unique().collect()
}

/// Searches for two faults in different nodes of one segment: the best partial match in `tested`, and one for the remainder.
fn search_fault_pair(target: SearchTarget, tested: &HypothesisSet) -> Result<Option<SearchResult>> {
    let Some(first) = tested.find_best_fixed_fault() else { return Ok(None) };
    let mut hypotheses = HypothesisSet::new(target, std::slice::from_ref(first))?;
    let result = hypotheses.search_region(&target.list_suspect_nodes(), &FREQUENT_TIERS)?;
    let Some(SearchResult::Explained { faults, .. }) = &result else { return Ok(None) };
    let is_disjoint = faults[1].nodes.iter().all(|node_id| !first.nodes.contains(node_id));
    let is_residual_small = hypotheses.compute_min_held_out_residual() <= MAX_SECOND_FAULT_RESIDUAL_RATIO;
    Ok(if is_disjoint && is_residual_small { result } else { None })
}
