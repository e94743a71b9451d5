//! One checkpoint under replay: the error of each row, and the rounding samples of each format that has been tested.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;

use super::emulation::Emulation;
use super::{EvaluatorSet, RecordedSequence, RowError, find_segment};
use crate::gguf::WeightType;
use crate::graph::{NodeId, Op};
use crate::numerics::Matrix;
use crate::numerics::format::NumericFormat;
use crate::numerics::statistics::{compute_median, compute_quantile, compute_rms, compute_rms_difference, is_majority};
use crate::numerics::tolerance::format::{
    F32_FIT_QUANTILE, MAX_ERROR_TO_NOISE_RATIO, MIN_INT8_DETECTION_ELEMENT_COUNT, NEGLIGIBLE_ERROR_RATIO,
    compute_mean_lower_bound, is_reproduced,
};
use crate::numerics::tolerance::local_error::{
    MIN_REPRESENTATIVE_COUNT, SegmentDepth, compute_error_floor, compute_rounding_noise, compute_tolerance,
    needs_another_sample,
};
use crate::trace::Dtype;

/// A checkpoint with more values than this is replayed in parts, which bounds each f64 matrix to 128 MiB.
const MAX_ELEMENT_COUNT: usize = 1 << 24;

/// The rounding samples of one format.
#[derive(Default)]
struct RoundingSamples {
    /// For each sample, the RMS of its error in each row.
    error_rms: Vec<Vec<f64>>,
    /// For each row, the RMS of the recorded values minus sample 0.
    residuals: Vec<f64>,
    /// For each row, the cosine similarity between the engine's error and that of sample 0.
    cosines: Vec<f64>,
}

/// One row against the f64 replay. See [`RowError`] for the fields.
#[derive(Clone, Copy)]
struct ExactRow {
    rms: f64,
    error: f64,
    error_floor: f64,
}

/// The rows of a target that come from forward calls of one length, and so from the same kernels.
#[derive(Clone)]
pub struct CallGroup {
    pub call_length: usize,
    /// Indices into the target's rows.
    pub rows: Vec<usize>,
    pub inferred: Option<InferredFormat>,
}

/// The format that the median row of a group fits.
#[derive(Clone, Copy)]
pub struct InferredFormat {
    pub format: NumericFormat,
    /// Whether its emulation matches the recorded values, and not only the RMS of their error.
    pub is_reproduced: bool,
}

/// How well a format describes the error of some rows.
#[derive(Clone, Copy)]
pub struct FormatTest {
    /// The typical row's error as a multiple of the format's noise.
    pub noise_ratio: f64,
    /// The cosine similarity between the engine's error and the emulation's, if that amounts to reproducing it.
    pub reproducing_cosine: Option<f64>,
}

impl FormatTest {
    pub fn is_fit(self) -> bool {
        self.noise_ratio <= MAX_ERROR_TO_NOISE_RATIO
    }

    /// Returns the cosine similarity, if the format both fits and reproduces the values.
    pub fn get_match_cosine(self) -> Option<f64> {
        if self.is_fit() { self.reproducing_cosine } else { None }
    }
}

pub struct ReplayTarget {
    pub node_id: NodeId,
    pub depth: SegmentDepth,
    /// The distinct types of the matrices in the segment.
    pub weight_types: Vec<WeightType>,
    pub has_attention: bool,
    has_routing: bool,
    pub groups: Vec<CallGroup>,
    column_count: usize,
    /// Whether printing is coarse enough to move inputs across the steps of int8 rounding.
    is_coarsely_printed: bool,
    positions: Vec<usize>,
    /// The recorded values and the f64 replay, while they are loaded.
    values: Option<[Matrix<f64>; 2]>,
    exact_rows: Vec<ExactRow>,
    samples: HashMap<NumericFormat, RoundingSamples>,
}

impl ReplayTarget {
    /// Returns the targets that cover `positions` of a node: none if it cannot be replayed, and several if it is large.
    pub fn split_checkpoint(sequence: &RecordedSequence, node_id: NodeId, positions: &[usize]) -> Vec<Self> {
        let nodes = &sequence.graph.nodes;
        let info = sequence.get_tensor_info(node_id);
        let calls = sequence.get_calls();
        // Most routing weights are exactly 0 in any format, so a part of the row would make every engine appear exact.
        if matches!(nodes[node_id].op, Op::Route(_)) && info.column_count < nodes[node_id].width {
            return Vec::new();
        }
        let positions_with_tokens: Vec<_> = positions
            .iter()
            .copied()
            .filter(|&position| calls.find_call(position).end <= sequence.tokens.len())
            .collect();
        let Some((positions, segment)) = [positions, &positions_with_tokens]
            .into_iter()
            .filter(|positions| !positions.is_empty())
            .find_map(|positions| Some((positions, find_segment(sequence, node_id, positions)?)))
        else {
            return Vec::new();
        };
        let ops = segment.iter().map(|&segment_id| &nodes[segment_id].op);
        let mut weight_types: Vec<_> = ops.clone().filter_map(|op| Some(op.get_matrix()?.weight_type)).collect();
        let attention_count = ops.clone().filter(|op| matches!(op, Op::Attention(_))).count();
        let depth = match (weight_types.len(), attention_count) {
            (0, 0 | 1) | (1, 0) => SegmentDepth::SingleOp,
            (_, 0 | 1) => SegmentDepth::SingleLayer,
            _ => SegmentDepth::MultiLayer,
        };
        weight_types.sort();
        weight_types.dedup();
        let targets = positions.chunks((MAX_ELEMENT_COUNT / nodes[node_id].width).max(1)).map(|positions| {
            let mut rows_by_call_length = BTreeMap::<usize, Vec<usize>>::new();
            for (row, &position) in positions.iter().enumerate() {
                rows_by_call_length.entry(calls.find_call(position).len()).or_default().push(row);
            }
            let groups = rows_by_call_length.into_iter().rev();
            Self {
                node_id,
                depth,
                weight_types: weight_types.clone(),
                has_attention: ops.clone().any(|op| matches!(op, Op::Cache | Op::Attention(_) | Op::Probs(_))),
                has_routing: ops.clone().any(|op| matches!(op, Op::Route(_))),
                groups: groups.map(|(call_length, rows)| CallGroup { call_length, rows, inferred: None }).collect(),
                column_count: info.column_count,
                is_coarsely_printed: info.print_precision.get_max_error(1.0)
                    > Dtype::F16.get_unit_roundoff() / NEGLIGIBLE_ERROR_RATIO,
                positions: positions.into(),
                values: None,
                exact_rows: Vec::new(),
                samples: HashMap::new(),
            }
        });
        targets.collect()
    }

    /// Reads the recorded values and computes the f64 replay, unless they are loaded.
    pub fn load_values(&mut self, evaluators: &mut EvaluatorSet) -> Result<()> {
        if self.values.is_some() {
            return Ok(());
        }
        let sequence = evaluators.sequence;
        let info = sequence.get_tensor_info(self.node_id);
        let exact = evaluators.evaluate_rows(None, self.node_id, &self.positions)?;
        let recorded = sequence.read_comparable_rows(self.node_id, &self.positions, &exact)?;
        // A record can be narrower than the rest of its engine, as a cache is.
        let narrower_dtype = info.dtype.filter(|&dtype| dtype > sequence.storage);
        let exact_rows = recorded.iter_rows().zip(exact.iter_rows()).map(|(recorded, exact)| {
            let full_row_rms = compute_rms(exact);
            let rms = compute_rms(&exact[..recorded.len()]).max(f64::MIN_POSITIVE);
            let error = match compute_rms_difference(recorded, exact) {
                _ if !full_row_rms.is_finite() => f64::NAN,
                error if error.is_nan() => f64::INFINITY,
                error => error,
            };
            let error_floor =
                compute_error_floor(rms, full_row_rms, narrower_dtype, info.print_precision.get_max_error(rms));
            ExactRow { rms, error, error_floor }
        });
        self.exact_rows = exact_rows.collect();
        self.column_count = recorded.width;
        self.values = Some([recorded, exact]);
        Ok(())
    }

    pub fn unload_values(&mut self) {
        self.values = None;
    }

    pub fn is_single_matmul(&self) -> bool {
        self.depth == SegmentDepth::SingleOp && !self.weight_types.is_empty()
    }

    /// Returns whether `row_count` rows suffice to detect int8 activations: the segment is a single op, its print
    /// precision is adequate, and the rows have at least [`MIN_INT8_DETECTION_ELEMENT_COUNT`] values.
    pub fn can_detect_int8(&self, row_count: usize) -> bool {
        self.depth == SegmentDepth::SingleOp
            && !self.is_coarsely_printed
            && row_count * self.column_count >= MIN_INT8_DETECTION_ELEMENT_COUNT
    }

    /// Returns whether no error in `rows` exceeds its error floor, so that no format needs testing.
    pub fn is_within_error_floor(&self, rows: &[usize]) -> bool {
        !rows.iter().any(|&row| self.exact_rows[row].error > self.exact_rows[row].error_floor)
    }

    pub fn has_mostly_finite_inputs(&self, rows: &[usize]) -> bool {
        is_majority(rows.iter().filter(|&&row| !self.exact_rows[row].error.is_nan()).count(), rows.len())
    }

    /// Computes the next rounding sample of `format`.
    fn add_sample(&mut self, evaluators: &mut EvaluatorSet, format: NumericFormat) -> Result<()> {
        self.load_values(evaluators)?;
        let [recorded, exact] = self.values.as_ref().expect("the values have been loaded");
        let samples = self.samples.entry(format).or_default();
        let sample_index = samples.error_rms.len() as u64;
        let emulated =
            evaluators.evaluate_rows(Some(Emulation { format, sample_index }), self.node_id, &self.positions)?;
        let mut error_rms = Vec::new();
        for (row, (exact, emulated)) in exact.iter_rows().zip(emulated.iter_rows()).enumerate() {
            let sample_error = compute_rms_difference(&emulated[..self.column_count], exact);
            // A few columns give a poor estimate of their own noise, so that of the complete row is a lower bound.
            error_rms.push(sample_error.max(compute_rms_difference(emulated, exact)));
            if sample_index == 0 {
                let error = self.exact_rows[row].error;
                let residual = compute_rms_difference(recorded.get_row(row), emulated);
                samples.residuals.push(residual);
                // The law of cosines.
                let dot = error * error + sample_error * sample_error - residual * residual;
                samples.cosines.push(dot / (2.0 * error * sample_error));
            }
        }
        samples.error_rms.push(error_rms);
        Ok(())
    }

    fn count_samples(&self, format: NumericFormat) -> usize {
        self.samples.get(&format).map_or(0, |samples| samples.error_rms.len())
    }

    /// Returns `rows` with their noise and tolerance in `format`, from the samples computed so far.
    pub fn list_row_errors(&self, format: NumericFormat, rows: &[usize]) -> Vec<RowError> {
        let samples = self.samples.get(&format);
        let iter_sample_rms =
            |row: usize| samples.into_iter().flat_map(move |samples| samples.error_rms.iter().map(move |rms| rms[row]));
        let compute_mean = |row: usize| iter_sample_rms(row).sum::<f64>() / self.count_samples(format).max(1) as f64;
        let relative_noises = self.exact_rows.iter().enumerate().map(|(row, exact)| compute_mean(row) / exact.rms);
        let median_relative_noise = compute_median(relative_noises);
        let row_errors = rows.iter().map(|&row| {
            let ExactRow { rms, error: exact_error, error_floor } = self.exact_rows[row];
            let noise = compute_rounding_noise(compute_mean(row), median_relative_noise * rms, self.column_count);
            let sample_rms: Vec<_> = iter_sample_rms(row).collect();
            RowError {
                position: self.positions[row],
                rms,
                exact_error,
                error: match samples {
                    Some(samples) if exact_error.is_finite() => exact_error.min(samples.residuals[row]),
                    _ => exact_error,
                },
                noise,
                tolerance: compute_tolerance(&sample_rms, noise, error_floor, self.column_count),
                error_floor,
                format,
                is_reproduced: false,
                is_failing: false,
            }
        });
        row_errors.collect()
    }

    pub fn test_format(
        &mut self,
        evaluators: &mut EvaluatorSet,
        format: NumericFormat,
        rows: &[usize],
    ) -> Result<FormatTest> {
        if self.count_samples(format) == 0 {
            self.add_sample(evaluators, format)?;
        }
        let noise_ratios = self.list_row_errors(format, rows).into_iter().map(|row| row.compute_noise_ratio());
        let noise_ratio = if format == NumericFormat::F32 {
            compute_quantile(noise_ratios, F32_FIT_QUANTILE)
        } else {
            compute_median(noise_ratios)
        };
        let cosines = rows.iter().map(|&row| self.samples[&format].cosines[row]).filter(|cosine| cosine.is_finite());
        let cosine = if self.is_single_matmul() && self.column_count >= MIN_REPRESENTATIVE_COUNT {
            compute_median(cosines)
        } else {
            compute_mean_lower_bound(&cosines.collect::<Vec<_>>())
        };
        let reproducing_cosine = is_reproduced(self.depth, cosine, rows.len() * self.column_count).then_some(cosine);
        Ok(FormatTest { noise_ratio, reproducing_cosine })
    }

    /// Returns `rows` with their tolerances in `format`. It adds samples while one could bring a row within
    /// `tolerance_factor` times its tolerance.
    pub fn compute_tolerances(
        &mut self,
        evaluators: &mut EvaluatorSet,
        format: NumericFormat,
        rows: &[usize],
        tolerance_factor: f64,
    ) -> Result<Vec<RowError>> {
        loop {
            let row_errors = self.list_row_errors(format, rows);
            let count_exceeding = |factor: f64| {
                row_errors.iter().filter(|row| row.error > factor * tolerance_factor * row.tolerance).count()
            };
            if !needs_another_sample(self.count_samples(format), rows.len(), self.has_routing, count_exceeding) {
                return Ok(row_errors);
            }
            self.add_sample(evaluators, format)?;
        }
    }
}
