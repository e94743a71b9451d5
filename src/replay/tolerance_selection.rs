//! Gives each row its tolerance, from its inferred format, the formats that may be assumed, and those of its peers.

use anyhow::Result;

use super::target::{CallGroup, InferredFormat, ReplayTarget};
use super::{EvaluatorSet, FormatProfile, LocalError, RowError};
use crate::numerics::format::NumericFormat;
use crate::numerics::tolerance::format::{MAX_ERROR_TO_NOISE_RATIO, MAX_PEER_TOLERANCE_RATIO};
use crate::numerics::tolerance::local_error::SegmentDepth;
use crate::trace::Dtype;

/// Returns the local error of the checkpoint that `targets` cover, whose formats have been inferred.
pub fn measure_local_error(
    profile: &FormatProfile,
    evaluators: &mut EvaluatorSet,
    targets: &mut [ReplayTarget],
) -> Result<LocalError> {
    let mut rows = Vec::new();
    for target in targets.iter_mut() {
        for group in &target.groups.clone() {
            rows.extend(ToleranceSelector { profile, evaluators, target, group, best: None }.select_tolerances()?);
        }
        target.unload_values();
    }
    rows.sort_by_key(|row| row.position);
    Ok(LocalError::new(targets[0].node_id, targets[0].depth, rows))
}

/// Tries formats on one group of rows.
struct ToleranceSelector<'s, 'a> {
    profile: &'s FormatProfile,
    evaluators: &'s mut EvaluatorSet<'a>,
    target: &'s mut ReplayTarget,
    group: &'s CallGroup,
    /// The rows in the format that leaves them least far beyond their tolerances.
    best: Option<Vec<RowError>>,
}

impl ToleranceSelector<'_, '_> {
    fn select_tolerances(mut self) -> Result<Vec<RowError>> {
        let (profile, call_length) = (self.profile, self.group.call_length);
        let is_allowed = |format: &NumericFormat| profile.allows_accumulator(*format, call_length);
        if let Some(inferred) = self.group.inferred {
            if is_allowed(&inferred.format) {
                self.best = Some(self.apply_inferred_format(inferred)?);
            }
            if inferred.is_reproduced && inferred.format.is_int8() && self.target.depth == SegmentDepth::SingleLayer {
                self.try_other_int8_schemes(inferred.format)?;
            }
        }
        // A segment of several ops may mix formats, so that its median row fits the finer one.
        let is_reproduced = self.group.inferred.is_some_and(|inferred| inferred.is_reproduced);
        let is_final = self.best.as_ref().is_some_and(|rows| {
            is_within_tolerance(rows)
                || is_reproduced && (self.target.depth == SegmentDepth::SingleOp || rows[0].format.is_int8())
        });
        if !is_final {
            self.try_assumed_formats()?;
        }
        if let Some(rows) = self.best {
            return Ok(rows);
        }
        let fine_formats = NumericFormat::list_fine_formats(self.evaluators.sequence.storage).into_iter();
        let mut rows =
            self.compute_tolerances(fine_formats.filter(is_allowed).max().expect("plain storage is allowed"))?;
        self.limit_to_peer_format(&mut rows)?;
        Ok(rows)
    }

    fn compute_tolerances(&mut self, format: NumericFormat) -> Result<Vec<RowError>> {
        self.target.compute_tolerances(self.evaluators, format, &self.group.rows, 1.0)
    }

    fn apply_inferred_format(
        &mut self,
        InferredFormat { format, is_reproduced }: InferredFormat,
    ) -> Result<Vec<RowError>> {
        let mut rows = self.compute_tolerances(format)?;
        if is_reproduced {
            rows.iter_mut().for_each(|row| row.is_reproduced = true);
            return Ok(rows);
        }
        // The errors of adjacent fine formats overlap, so a row slightly beyond one may have the next.
        if format.storage == Dtype::F32 && rows.iter().any(RowError::exceeds_tolerance) {
            let next_format = NumericFormat::list_fine_formats(Dtype::F32).into_iter().find(|&next| next > format);
            for (row, coarser) in rows.iter_mut().zip(self.compute_tolerances(next_format.unwrap_or(format))?) {
                row.tolerance = coarser.tolerance.max(row.tolerance).min(MAX_PEER_TOLERANCE_RATIO * row.tolerance);
            }
        }
        self.limit_to_peer_format(&mut rows)?;
        Ok(rows)
    }

    /// Across a layer, int8 schemes that differ in one matmul all reproduce the values in part. So if a row exceeds its
    /// tolerance in the `inferred` scheme, another scheme that reproduces the values may be the engine's.
    fn try_other_int8_schemes(&mut self, inferred: NumericFormat) -> Result<()> {
        for format in NumericFormat::list_coarse_formats(self.evaluators.sequence.storage, &self.target.weight_types) {
            if format.is_int8()
                && !format.is_rare()
                && format != inferred
                && self.best.as_ref().is_some_and(|rows| !is_within_tolerance(rows))
                && self.target.test_format(self.evaluators, format, &self.group.rows)?.get_match_cosine().is_some()
            {
                let mut rows = self.compute_tolerances(format)?;
                rows.iter_mut().for_each(|row| row.is_reproduced = true);
                self.update_best(rows);
            }
        }
        Ok(())
    }

    /// Tries each assumed format that fits, until no row exceeds its tolerance. If none fits, it tries the nearest.
    fn try_assumed_formats(&mut self) -> Result<()> {
        let mut noise_ratios = Vec::new();
        for format in self.profile.list_assumed_formats(self.evaluators.sequence.storage, self.target, self.group) {
            let test = self.target.test_format(self.evaluators, format, &self.group.rows)?;
            noise_ratios.push((test.noise_ratio, format));
            if test.is_fit() {
                let rows = self.compute_tolerances(format)?;
                if self.update_best(rows) == 0.0 {
                    break;
                }
            }
        }
        if let Some(&(noise_ratio, nearest)) = noise_ratios.iter().min_by(|a, b| a.0.total_cmp(&b.0))
            && noise_ratio > MAX_ERROR_TO_NOISE_RATIO
        {
            let rows = self.compute_tolerances(nearest)?;
            self.update_best(rows);
        }
        Ok(())
    }

    /// Keeps `rows` if their excess is below that of the best rows so far. Returns the smaller excess.
    fn update_best(&mut self, rows: Vec<RowError>) -> f64 {
        let best = self.best.take().filter(|best| compute_excess(best) <= compute_excess(&rows)).unwrap_or(rows);
        compute_excess(self.best.insert(best))
    }

    /// Lowers the tolerances of a format that was accepted on its RMS, if the peers of these rows have a finer one.
    fn limit_to_peer_format(&mut self, rows: &mut [RowError]) -> Result<()> {
        if let Some(peer_format) =
            self.profile.find_peer_format(self.evaluators.sequence, self.target, self.group.call_length)
            && peer_format < rows[0].format
            && !peer_format.is_coarse()
        {
            let peer_rows = self.target.compute_tolerances(
                self.evaluators,
                peer_format,
                &self.group.rows,
                MAX_PEER_TOLERANCE_RATIO,
            )?;
            for (row, peer_row) in rows.iter_mut().zip(peer_rows) {
                row.tolerance = row.tolerance.min(MAX_PEER_TOLERANCE_RATIO * peer_row.tolerance);
            }
        }
        Ok(())
    }
}

fn is_within_tolerance(rows: &[RowError]) -> bool {
    rows.iter().all(|row| row.error <= row.tolerance)
}

/// Returns the sum of ln(error / tolerance) over the rows that exceed their tolerance.
fn compute_excess(rows: &[RowError]) -> f64 {
    rows.iter().map(|row| (row.error / row.tolerance).max(1.0).ln()).sum()
}
