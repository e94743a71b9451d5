//! Evaluates fault hypotheses on a few rows of one checkpoint.

use anyhow::Result;
use itertools::Itertools;

use crate::fault::Fault;
use crate::graph::NodeId;
use crate::numerics::Matrix;
use crate::numerics::statistics::compute_rms_difference;
use crate::numerics::tolerance::hypothesis::RESIDUAL_RATIO_CAP;
use crate::numerics::tolerance::local_error::SegmentDepth;
use crate::replay::{EvaluatorSet, GraphEvaluator, LocalError, RecordedSequence};

/// A fault, and the values that the replay gives with it.
pub struct HypothesisResult {
    pub fault: Fault,
    pub values: Matrix<f64>,
    /// For each row, the local error with the fault applied, divided by that without.
    pub residual_ratios: Vec<f64>,
    /// The relative change of a constant, if the fault is only that.
    pub relative_change: Option<f64>,
}

impl HypothesisResult {
    pub fn compute_mean_residual(&self) -> f64 {
        compute_capped_mean(self.residual_ratios.iter().copied())
    }

    /// Returns the mean residual ratio of the held-out rows.
    pub fn compute_held_out_residual(&self) -> f64 {
        compute_capped_mean(iter_held_out_rows(&self.residual_ratios).copied())
    }
}

/// Iterates over the odd `rows`, which no parameter is fitted to, or over the only row.
pub fn iter_held_out_rows<Row>(rows: &[Row]) -> impl ExactSizeIterator<Item = &Row> {
    rows.iter().skip(usize::from(rows.len() > 1)).step_by(2)
}

fn compute_capped_mean(ratios: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = ratios.len();
    ratios.map(|ratio| ratio.min(RESIDUAL_RATIO_CAP)).sum::<f64>() / count as f64
}

/// A difference of two matrices: the first minus the second.
pub type Difference<'m> = [&'m Matrix<f64>; 2];

pub struct HypothesisEvaluator<'a> {
    node_id: NodeId,
    pub positions: Vec<usize>,
    graph_evaluator: GraphEvaluator<'a>,
    /// The recorded values, minus any rounding error that an emulation reproduces.
    pub observed: Matrix<f64>,
    /// The replay with no hypothesis.
    pub baseline: Matrix<f64>,
    /// The RMS of `observed - baseline` in each row.
    baseline_errors: Vec<f64>,
}

impl<'a> HypothesisEvaluator<'a> {
    /// An evaluator for `positions` of a checkpoint, on the graph with `known_faults` applied.
    pub fn new(
        sequence: &'a RecordedSequence<'a>,
        known_faults: &'a [Fault],
        local_error: &LocalError,
        positions: Vec<usize>,
    ) -> Result<Self> {
        let node_id = local_error.node_id;
        let mut graph_evaluator = GraphEvaluator::new_exact(sequence, known_faults);
        let baseline = graph_evaluator.evaluate_rows(node_id, &positions)?;
        let mut observed = sequence.read_comparable_rows(node_id, &positions, &baseline)?;
        if local_error.depth == SegmentDepth::SingleOp {
            let mut emulations = EvaluatorSet::new(sequence, known_faults);
            let reproduced_rows = positions.iter().enumerate().filter_map(|(index, &position)| {
                let row = local_error.find_row(position)?;
                (row.is_reproduced && !row.is_failing).then_some((row.format, index))
            });
            for (format, indices) in reproduced_rows.into_group_map() {
                let rounding_error = emulations.compute_rounding_error(format, node_id, &positions, &baseline)?;
                for index in indices {
                    let row = observed.get_row_mut(index);
                    row.iter_mut().zip(rounding_error.get_row(index)).for_each(|(value, error)| *value -= error);
                }
            }
        }
        let rows = observed.iter_rows().zip(baseline.iter_rows());
        let baseline_errors = rows.map(|(a, b)| compute_rms_difference(a, b).max(f64::MIN_POSITIVE)).collect();
        Ok(Self { node_id, positions, graph_evaluator, observed, baseline, baseline_errors })
    }

    pub fn evaluate_fault(&self, fault: Fault) -> Result<HypothesisResult> {
        let values = self.graph_evaluator.clone_with_fault(&fault).evaluate_rows(self.node_id, &self.positions)?;
        let residual_ratios = self.baseline_errors.iter().enumerate().map(|(row, baseline_error)| {
            let ratio = compute_rms_difference(self.observed.get_row(row), values.get_row(row)) / baseline_error;
            if ratio.is_nan() { f64::INFINITY } else { ratio }
        });
        Ok(HypothesisResult { residual_ratios: residual_ratios.collect(), fault, values, relative_change: None })
    }

    /// Returns the inner product of two differences over the even rows, which parameters are fitted to. Each row is divided
    /// by its baseline error, so that all have the same weight.
    pub fn compute_inner_product(&self, [a, b]: Difference, [c, d]: Difference) -> f64 {
        let row_products = (0..self.positions.len()).step_by(2).map(|row| {
            let [a, b, c, d] = [a, b, c, d].map(|matrix| matrix.get_row(row));
            let product: f64 = (0..self.observed.width).map(|i| (a[i] - b[i]) * (c[i] - d[i])).sum();
            product / self.baseline_errors[row].powi(2)
        });
        row_products.sum()
    }

    /// Returns the squared residual of `result` over the even rows.
    pub fn compute_loss(&self, result: &HypothesisResult) -> f64 {
        let residual = [&self.observed, &result.values];
        let loss = self.compute_inner_product(residual, residual);
        if loss.is_nan() { f64::INFINITY } else { loss }
    }

    /// Returns the cosine similarity between the observed error and the change that a hypothesis makes. It is well above 0
    /// for the correct fault kind with too wide a scope.
    pub fn compute_cosine(&self, result: &HypothesisResult) -> f64 {
        let error = [&self.observed, &self.baseline];
        let change = [&result.values, &self.baseline];
        self.compute_inner_product(error, change)
            / (self.compute_inner_product(error, error) * self.compute_inner_product(change, change)).sqrt()
    }
}
