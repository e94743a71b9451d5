//! Evaluates nodes of the graph. It takes a value from the trace where that has it completely, and computes the rest.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::RecordedSequence;
use super::emulation::Emulation;
use crate::engine::cpu::{OpArguments, evaluate_with_fault};
use crate::fault::{Fault, FaultKind, RewrittenNode, rewrite_node};
use crate::graph::{Node, NodeId, Op};
use crate::numerics::Matrix;
use crate::numerics::format::NumericFormat;
use crate::numerics::kernels::NoRounding;

/// A dead value that covers only some positions stays cached for this many nodes, about three layers, because a request
/// for further rows of the same checkpoint can reuse it. This affects speed only.
const DEAD_VALUE_NODE_DISTANCE: usize = 48;

/// A node's values at some positions.
struct ComputedRows {
    positions: Vec<usize>,
    values: Matrix<f64>,
}

/// The rows of a node that an evaluation needs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum RowRange {
    Requested,
    /// Every position in the KV cache.
    History,
}

/// Evaluates the graph with one set of faults and one emulation, and caches the values that later nodes need.
#[derive(Clone)]
pub struct GraphEvaluator<'a> {
    sequence: &'a RecordedSequence<'a>,
    emulation: Option<Emulation>,
    faulty_nodes: HashMap<NodeId, Arc<(RewrittenNode, Fault)>>,
    computed: BTreeMap<NodeId, Arc<ComputedRows>>,
    /// Whether dead values are kept, for [`Self::clone_with_fault`] to start from.
    keeps_dead_values: bool,
}

/// Returns the segment of a checkpoint: the nodes between the trace's complete rows and `positions` of `node_id`, itself
/// included, in graph order. Returns `None` if the segment needs a token that is not known.
pub fn find_segment(sequence: &RecordedSequence, node_id: NodeId, positions: &[usize]) -> Option<Vec<NodeId>> {
    let history: Vec<_> = (0..sequence.count_cached_keys(positions)).collect();
    let plan = GraphEvaluator::new(sequence, &[], None).plan_evaluation(node_id, positions, &history);
    let embedding = plan.first().filter(|(first_id, _)| matches!(sequence.graph.nodes[*first_id].op, Op::Embed { .. }));
    let has_tokens =
        embedding.is_none_or(|(_, positions)| positions.last().is_some_and(|&last| last < sequence.tokens.len()));
    has_tokens.then(|| plan.into_iter().map(|(planned_id, _)| planned_id).collect())
}

impl<'a> GraphEvaluator<'a> {
    fn new(sequence: &'a RecordedSequence<'a>, faults: &[Fault], emulation: Option<Emulation>) -> Self {
        let correct = Self {
            sequence,
            emulation,
            faulty_nodes: HashMap::new(),
            computed: BTreeMap::new(),
            keeps_dead_values: false,
        };
        faults.iter().fold(correct, |evaluator, fault| evaluator.clone_with_fault(fault))
    }

    /// An f64 evaluator that keeps every value, as the base for testing fault hypotheses.
    pub fn new_exact(sequence: &'a RecordedSequence<'a>, faults: &[Fault]) -> Self {
        Self { keeps_dead_values: true, ..Self::new(sequence, faults, None) }
    }

    /// Returns this evaluator with one more fault. It reuses the values upstream of the fault.
    pub fn clone_with_fault(&self, fault: &Fault) -> Self {
        let graph = self.sequence.graph;
        let mut evaluator = Self { keeps_dead_values: false, ..self.clone() };
        for &node_id in &fault.nodes {
            if let Some(rewritten) = rewrite_node(&fault.kind, graph, node_id) {
                evaluator.faulty_nodes.insert(node_id, Arc::new((rewritten, fault.clone())));
            }
        }
        let node_count = graph.nodes.len();
        let mut is_stale = vec![false; node_count];
        for node_id in fault.nodes.iter().copied().min().unwrap_or(node_count)..node_count {
            is_stale[node_id] =
                fault.nodes.contains(&node_id) || evaluator.iter_inputs(node_id).any(|input| is_stale[input]);
        }
        evaluator.computed.retain(|&node_id, _| !is_stale[node_id]);
        evaluator
    }

    /// Iterates over the inputs of a node's correct form, and of its faulty form.
    fn iter_inputs(&self, node_id: NodeId) -> impl Iterator<Item = NodeId> {
        let faulty_inputs = self.faulty_nodes.get(&node_id).into_iter().flat_map(|faulty| &faulty.0.node.inputs);
        self.sequence.graph.nodes[node_id].inputs.iter().chain(faulty_inputs).copied()
    }

    /// Lists the nodes to compute for `positions` of `target_id`, in graph order, each with the positions that it needs.
    fn plan_evaluation<'p>(
        &self,
        target_id: NodeId,
        positions: &'p [usize],
        history: &'p [usize],
    ) -> Vec<(NodeId, &'p [usize])> {
        let mut pending = BTreeMap::from([(target_id, RowRange::Requested)]);
        let mut plan = Vec::new();
        while let Some((node_id, range)) = pending.pop_last() {
            let needed = if range == RowRange::History { history } else { positions };
            let is_recorded =
                node_id != target_id && needed.iter().all(|&position| self.sequence.is_complete(node_id, position));
            let has_needed_rows = |computed: &Arc<ComputedRows>| {
                needed.iter().all(|position| computed.positions.binary_search(position).is_ok())
            };
            if is_recorded || self.computed.get(&node_id).is_some_and(has_needed_rows) {
                continue;
            }
            plan.push((node_id, needed));
            for input in self.iter_inputs(node_id) {
                let range = if self.is_cache(input) { RowRange::History } else { range };
                pending
                    .entry(input)
                    .and_modify(|pending_range| *pending_range = range.max(*pending_range))
                    .or_insert(range);
            }
        }
        plan.reverse();
        plan
    }

    fn is_cache(&self, node_id: NodeId) -> bool {
        matches!(self.sequence.graph.nodes[node_id].op, Op::Cache)
    }

    /// Computes the values that the trace should have at `positions` of `target_id`, in the engine's head layout.
    pub fn evaluate_rows(&mut self, target_id: NodeId, positions: &[usize]) -> Result<Matrix<f64>> {
        let history: Vec<_> = (0..self.sequence.count_cached_keys(positions)).collect();
        for (node_id, needed) in self.plan_evaluation(target_id, positions, &history) {
            let values = self.compute_node(node_id, needed, &history)?;
            self.computed.insert(node_id, Arc::new(ComputedRows { positions: needed.into(), values }));
            if !self.keeps_dead_values {
                self.drop_dead_values(node_id, needed.len() == self.sequence.count_positions());
            }
        }
        let mut values = self.gather_computed_rows(target_id, positions, |_| false)?;
        // Later nodes read the recorded rows, or none. These values can be the largest of all.
        let is_recorded = positions.iter().all(|&position| self.sequence.is_complete(target_id, position));
        if is_recorded || matches!(self.sequence.graph.nodes[target_id].op, Op::Probs(_)) {
            self.computed.remove(&target_id);
        }
        self.sequence.convert_to_engine_layout(target_id, &mut values);
        Ok(values)
    }

    /// Returns `positions` of `node_id` as its readers receive them: recorded where complete, and otherwise computed.
    pub fn read_input(&self, node_id: NodeId, positions: &[usize]) -> Result<Matrix<f64>> {
        let is_recorded = |position| self.sequence.is_complete(node_id, position);
        let mut values = self.gather_computed_rows(node_id, positions, is_recorded)?;
        let recorded_indices = self.sequence.copy_complete_rows(node_id, positions, &mut values)?;
        if let Some(emulation) = self.emulation {
            emulation.add_recording_noise(node_id, self.sequence, &recorded_indices, &mut values);
        }
        Ok(values)
    }

    /// Drops values that no node after `current_id` reads. `has_all_positions` says whether that node has been computed
    /// for the entire sequence, so that no request can need its inputs again.
    fn drop_dead_values(&mut self, current_id: NodeId, has_all_positions: bool) {
        let is_live = |node_id: NodeId| {
            self.sequence.last_readers[node_id] > current_id
                || self
                    .faulty_nodes
                    .iter()
                    .any(|(&reader, faulty)| reader > current_id && faulty.0.node.inputs.contains(&node_id))
        };
        let is_reusable = |node_id: NodeId| {
            let is_consumed = has_all_positions && self.iter_inputs(current_id).any(|input| input == node_id);
            !is_consumed && node_id + DEAD_VALUE_NODE_DISTANCE > current_id
        };
        let dead_ids: Vec<_> = self.computed.keys().copied().filter(|&id| !is_reusable(id) && !is_live(id)).collect();
        for node_id in dead_ids {
            self.computed.remove(&node_id);
        }
    }

    /// Copies the computed rows at `positions`. A row that was not computed is an error, unless `is_optional(position)`.
    fn gather_computed_rows(
        &self,
        node_id: NodeId,
        positions: &[usize],
        is_optional: impl Fn(usize) -> bool,
    ) -> Result<Matrix<f64>> {
        let node = &self.sequence.graph.nodes[node_id];
        let computed = self.computed.get(&node_id);
        let width = computed.map_or(node.width, |computed| computed.values.width);
        let mut values = Matrix::new_zeroed(positions.len(), width);
        for (row, &position) in values.iter_rows_mut().zip(positions) {
            if let Some(computed) = computed
                && let Ok(index) = computed.positions.binary_search(&position)
            {
                row.copy_from_slice(computed.values.get_row(index));
            } else {
                ensure!(
                    is_optional(position),
                    "internal error: the replay has neither a recorded nor a computed value of {} at position {position}",
                    node.checkpoint
                );
            }
        }
        Ok(values)
    }

    fn compute_node(&self, node_id: NodeId, positions: &[usize], history: &[usize]) -> Result<Matrix<f64>> {
        let graph = self.sequence.graph;
        let correct_node = &graph.nodes[node_id];
        let Some((rewritten, fault)) = self.faulty_nodes.get(&node_id).map(Arc::as_ref) else {
            return self.run_op(node_id, correct_node, None, positions, history);
        };
        let faulty = self.run_op(node_id, &rewritten.node, rewritten.kernel_fault.as_ref(), positions, history)?;
        if !fault.is_partial() {
            return Ok(faulty);
        }
        let mut values = self.run_op(node_id, correct_node, None, positions, history)?;
        let head_width =
            graph.get_head_size(node_id).map_or(values.width, |size| size * values.width / correct_node.width);
        for ((row, faulty_row), &position) in values.iter_rows_mut().zip(faulty.iter_rows()).zip(positions) {
            if !fault.positions.contains(position, self.sequence.get_calls()) {
                continue;
            }
            for (index, (head, faulty_head)) in
                row.chunks_mut(head_width).zip(faulty_row.chunks(head_width)).enumerate()
            {
                if fault.heads.as_ref().is_none_or(|heads| heads.contains(&index)) {
                    head.copy_from_slice(faulty_head);
                }
            }
        }
        Ok(values)
    }

    fn run_op(
        &self,
        node_id: NodeId,
        node: &Node,
        fault: Option<&FaultKind>,
        positions: &[usize],
        history: &[usize],
    ) -> Result<Matrix<f64>> {
        let read_input =
            |&input: &NodeId| self.read_input(input, if self.is_cache(input) { history } else { positions });
        let inputs = node.inputs.iter().map(read_input).collect::<Result<Vec<_>>>()?;
        let inputs: Vec<_> = inputs.iter().collect();
        let tokens: Vec<_> =
            positions.iter().filter_map(|&position| self.sequence.tokens.get(position).copied()).collect();
        let calls = self.sequence.get_calls();
        let arguments = OpArguments { inputs: &inputs, tokens: &tokens, positions, calls, rounding: &NoRounding };
        Ok(match self.emulation {
            Some(emulation) => emulation.emulate_op(node_id, &node.op, fault, arguments, self.sequence),
            None => evaluate_with_fault(&node.op, fault, arguments),
        })
    }
}

/// The f64 evaluator of a sequence, and one evaluator for each emulation that has been requested.
pub struct EvaluatorSet<'a> {
    pub(super) sequence: &'a RecordedSequence<'a>,
    faults: &'a [Fault],
    evaluators: HashMap<Option<Emulation>, GraphEvaluator<'a>>,
}

impl<'a> EvaluatorSet<'a> {
    pub fn new(sequence: &'a RecordedSequence<'a>, faults: &'a [Fault]) -> Self {
        Self { sequence, faults, evaluators: HashMap::new() }
    }

    pub(super) fn evaluate_rows(
        &mut self,
        emulation: Option<Emulation>,
        node_id: NodeId,
        positions: &[usize],
    ) -> Result<Matrix<f64>> {
        let create_evaluator = || GraphEvaluator::new(self.sequence, self.faults, emulation);
        self.evaluators.entry(emulation).or_insert_with(create_evaluator).evaluate_rows(node_id, positions)
    }

    /// Returns the rounding error that `format` adds to the `exact` values of a checkpoint.
    pub fn compute_rounding_error(
        &mut self,
        format: NumericFormat,
        node_id: NodeId,
        positions: &[usize],
        exact: &Matrix<f64>,
    ) -> Result<Matrix<f64>> {
        let mut error = self.evaluate_rows(Some(Emulation { format, sample_index: 0 }), node_id, positions)?;
        error.values.iter_mut().zip(&exact.values).for_each(|(rounded, exact)| *rounded -= exact);
        Ok(error)
    }
}
