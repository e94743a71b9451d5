//! Format inference: selects the numeric format of each op from its error.
//!
//! The error of a coarse format (int8 activations or bf16 operands) is as large as that of many faults. So one is accepted
//! where its emulation reproduces the engine's values, and not because the error has its RMS. A fine format is accepted on
//! its RMS, but only as far as the same op needs it in the other layers.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::Result;

use super::target::{CallGroup, InferredFormat, ReplayTarget};
use super::{EvaluatorSet, RecordedSequence};
use crate::gguf::WeightType;
use crate::numerics::format::{Accumulator, NumericFormat, OperandFormat};
use crate::numerics::statistics::compute_median;
use crate::numerics::tolerance::format::{
    CLOSE_FIT_ERROR_TO_NOISE_RATIO, FORMAT_MATCH_COSINE, MIN_PEER_COUNT, NEGLIGIBLE_ERROR_RATIO,
    PER_TERM_ACCUMULATOR_VOTE_WEIGHT,
};
use crate::numerics::tolerance::local_error::SegmentDepth;
use crate::trace::{Checkpoint, CheckpointKind, Dtype};

/// Checkpoints that run the same kernels: one kind and the same weight types, in calls of one length. They are peers.
#[derive(Clone, PartialEq, Eq, Hash)]
struct KernelClass {
    kind: CheckpointKind,
    weight_types: Vec<WeightType>,
    depth: SegmentDepth,
    call_length: usize,
}

impl KernelClass {
    fn new(sequence: &RecordedSequence, target: &ReplayTarget, call_length: usize) -> Self {
        let kind = sequence.graph.get_kind(target.node_id);
        Self { kind, weight_types: target.weight_types.clone(), depth: target.depth, call_length }
    }

    fn is_logits(&self) -> bool {
        self.kind == Checkpoint::Logits.get_kind()
    }
}

/// What the replayed checkpoints show of an engine's numeric formats.
#[derive(Clone, Default)]
pub struct FormatProfile {
    /// The coarse formats that have been reproduced, each with the call length.
    reproduced_formats: BTreeSet<(NumericFormat, usize)>,
    /// The weight types of the segments in which they were reproduced.
    reproduced_weight_types: BTreeSet<WeightType>,
    /// The call lengths at which matmuls by quantized weights were shown not to use int8 activations.
    call_lengths_without_int8: BTreeSet<usize>,
    /// For each call length, the net vote of the single matmuls for an f16 accumulator that rounds after every term.
    per_term_accumulator_votes: HashMap<usize, isize>,
    /// The call lengths at which multi-layer segments were shown to run in plain f32.
    f32_call_lengths: BTreeSet<usize>,
    /// The classes that have a member whose error rules out f16.
    f32_classes: HashSet<KernelClass>,
    /// The format of each member of a class that is not plain f32.
    peer_formats: HashMap<KernelClass, Vec<NumericFormat>>,
    /// The latest format of each class, which is tested first.
    latest_formats: HashMap<KernelClass, NumericFormat>,
    /// For each call length, the latest format that a single matmul reproduced.
    latest_matmul_formats: HashMap<usize, NumericFormat>,
}

impl FormatProfile {
    pub(super) fn clone_without_peers(&self) -> Self {
        Self { peer_formats: HashMap::new(), f32_classes: HashSet::new(), ..self.clone() }
    }

    /// Infers the format of each group of `target`, and adds it to this profile.
    pub(super) fn infer_formats(&mut self, evaluators: &mut EvaluatorSet, target: &mut ReplayTarget) -> Result<()> {
        target.load_values(evaluators)?;
        let is_quantized = target.weight_types.iter().any(|weight_type| weight_type.is_quantized());
        // The noise of a quantized KV cache exceeds that of int8 activations, so plain f32 fits with or without those.
        let has_quantized_cache =
            target.has_attention && evaluators.sequence.cache_type.is_some_and(WeightType::is_quantized);
        for (index, CallGroup { call_length, rows, .. }) in target.groups.clone().into_iter().enumerate() {
            let class = KernelClass::new(evaluators.sequence, target, call_length);
            let inferred = self.find_format(evaluators, target, &class, &rows)?;
            target.groups[index].inferred = inferred;
            let Some(InferredFormat { format, is_reproduced }) = inferred else { continue };
            if !target.has_mostly_finite_inputs(&rows) {
                continue;
            }
            if is_reproduced && format.is_coarse() {
                self.reproduced_formats.insert((format, call_length));
                self.reproduced_weight_types.extend(&target.weight_types);
            } else if is_quantized
                && (target.can_detect_int8(rows.len()) || format == NumericFormat::F32 && !has_quantized_cache)
            {
                self.call_lengths_without_int8.insert(call_length);
            }
            if target.is_single_matmul() {
                let is_per_term = format.accumulator == Accumulator::F16PerTerm;
                let vote = if is_per_term { PER_TERM_ACCUMULATOR_VOTE_WEIGHT } else { -1 };
                *self.per_term_accumulator_votes.entry(call_length).or_default() += vote;
                if is_reproduced {
                    self.latest_matmul_formats.insert(call_length, format);
                }
            }
            self.latest_formats.insert(class.clone(), format);
            if format != NumericFormat::F32 {
                self.peer_formats.entry(class).or_default().push(format);
            } else if !self.f32_classes.contains(&class) && rules_out_f16(evaluators, target, &rows)? {
                if target.depth == SegmentDepth::MultiLayer {
                    self.f32_call_lengths.insert(call_length);
                }
                self.f32_classes.insert(class);
            }
        }
        target.unload_values();
        Ok(())
    }

    fn find_format(
        &self,
        evaluators: &mut EvaluatorSet,
        target: &mut ReplayTarget,
        class: &KernelClass,
        rows: &[usize],
    ) -> Result<Option<InferredFormat>> {
        let storage = evaluators.sequence.storage;
        let plain = NumericFormat::from_storage(storage);
        let create_reproduced = |format| Some(InferredFormat { format, is_reproduced: true });
        if target.is_within_error_floor(rows) {
            return Ok(Some(InferredFormat { format: plain, is_reproduced: false }));
        }
        // After several layers the error no longer identifies a format, so the formats found earlier are assumed.
        if target.depth == SegmentDepth::MultiLayer && !self.reproduced_formats.is_empty() {
            return Ok(None);
        }
        if let Some(&latest) = self.latest_formats.get(class)
            && latest != plain
            && target.test_format(evaluators, latest, rows)?.get_match_cosine().is_some()
        {
            return Ok(create_reproduced(latest));
        }
        // The output head is the largest matrix and has no peers, so this avoids testing every format on it.
        if class.is_logits()
            && target.depth == SegmentDepth::SingleOp
            && let Some(&latest) = self.latest_matmul_formats.get(&class.call_length)
            && latest != plain
            && target.test_format(evaluators, latest, rows)?.get_match_cosine() >= Some(FORMAT_MATCH_COSINE)
        {
            return Ok(create_reproduced(latest));
        }
        let mut fine_fit = None;
        for format in NumericFormat::list_fine_formats(storage) {
            let test = target.test_format(evaluators, format, rows)?;
            if !test.is_fit() {
                continue;
            }
            let is_reproduced = test.reproducing_cosine.is_some();
            // The error of f32 storage and sums, or a closely reproduced one, hides no coarse format.
            let has_f32_storage_and_sums = format.storage == Dtype::F32 && format.accumulator == Accumulator::F32;
            if has_f32_storage_and_sums || (is_reproduced && test.noise_ratio < CLOSE_FIT_ERROR_TO_NOISE_RATIO) {
                return Ok(Some(InferredFormat { format, is_reproduced }));
            }
            fine_fit = Some(InferredFormat { format, is_reproduced: false });
            break;
        }
        let coarse_match = find_coarse_match(evaluators, target, rows, fine_fit.is_some())?;
        Ok(coarse_match.and_then(create_reproduced).or(fine_fit))
    }

    /// Lists the coarse formats that a group may have without reproducing them, the most likely first.
    pub(super) fn list_assumed_formats(
        &self,
        storage: Dtype,
        target: &ReplayTarget,
        group: &CallGroup,
    ) -> Vec<NumericFormat> {
        let coarse_formats = NumericFormat::list_coarse_formats(storage, &target.weight_types).into_iter();
        let (int8_formats, bf16_formats): (Vec<_>, Vec<_>) =
            coarse_formats.filter(|format| !format.is_rare()).partition(|format| format.is_int8());
        let reproduced = self.reproduced_formats.iter().rev();
        let mut formats = Vec::new();
        if !target.can_detect_int8(group.rows.len()) && !int8_formats.is_empty() {
            let is_applicable =
                |call_length| call_length == group.call_length || target.depth == SegmentDepth::MultiLayer;
            let reproduced_int8 =
                reproduced.clone().filter(|(format, length)| format.is_int8() && is_applicable(*length));
            formats.extend(reproduced_int8.map(|(format, _)| format));
            let needs_all_schemes = if formats.is_empty() {
                !self.call_lengths_without_int8.contains(&group.call_length)
            } else {
                // Other weight types may have other kernels.
                target.weight_types.iter().any(|weight_type| !self.reproduced_weight_types.contains(weight_type))
            };
            if needs_all_schemes {
                formats.extend(int8_formats);
            }
        }
        let reproduced_bf16 = reproduced.map(|&(format, _)| format).filter(|format| !format.is_int8());
        formats.extend(
            reproduced_bf16.filter(|format| target.depth > SegmentDepth::SingleOp || format.storage == storage),
        );
        if target.weight_types.contains(&WeightType::BF16) {
            formats.extend(bf16_formats.first());
        }
        formats
    }

    /// Returns whether the engine's other matmuls allow the accumulator of `format` in calls of `call_length` tokens.
    pub(super) fn allows_accumulator(&self, format: NumericFormat, call_length: usize) -> bool {
        format.accumulator != Accumulator::F16PerTerm
            || self.per_term_accumulator_votes.get(&call_length).is_none_or(|&votes| votes > 0)
    }

    /// Returns the format that the peers of a group have: plain f32 if one rules out f16, and otherwise their median.
    pub(super) fn find_peer_format(
        &self,
        sequence: &RecordedSequence,
        target: &ReplayTarget,
        call_length: usize,
    ) -> Option<NumericFormat> {
        let class = KernelClass::new(sequence, target, call_length);
        // A fault in a multi-layer segment is in all of its later peers too, so the earlier ones decide.
        let follows_f32_layers = class.depth == SegmentDepth::MultiLayer
            && !class.is_logits()
            && self.f32_call_lengths.contains(&call_length);
        if follows_f32_layers || self.f32_classes.contains(&class) {
            return Some(NumericFormat::F32);
        }
        let mut formats = self.peer_formats.get(&class)?.clone();
        formats.sort_by_key(|&format| (format.is_coarse(), format));
        (formats.len() >= MIN_PEER_COUNT).then(|| formats[formats.len() / 2])
    }
}

/// Returns the coarse format that reproduces `rows` best, if any does. Where a fine format fits, only the common int8
/// schemes are tested.
fn find_coarse_match(
    evaluators: &mut EvaluatorSet,
    target: &mut ReplayTarget,
    rows: &[usize],
    has_fine_fit: bool,
) -> Result<Option<NumericFormat>> {
    let storage = evaluators.sequence.storage;
    // Schemes with different block sizes agree in part, so the first match may not be the best.
    let mut best: Option<(f64, NumericFormat)> = None;
    for format in NumericFormat::list_coarse_formats(storage, &target.weight_types) {
        let is_testable = match target.depth {
            // With bf16 storage, the output of a single op would lie on bf16's grid.
            SegmentDepth::SingleOp => format.storage == storage,
            SegmentDepth::SingleLayer => true,
            SegmentDepth::MultiLayer => false,
        };
        let is_decided = best.is_some_and(|(cosine, _)| cosine > FORMAT_MATCH_COSINE || format.is_rare());
        if is_testable
            && !is_decided
            && (!has_fine_fit || (format.is_int8() && !format.is_rare()))
            && let Some(cosine) = target.test_format(evaluators, format, rows)?.get_match_cosine()
            && best.is_none_or(|(best_cosine, _)| cosine > best_cosine)
        {
            best = Some((cosine, format));
        }
    }
    Ok(best.map(|(_, format)| format))
}

/// Returns whether the error of `rows` is negligible beside that of the least use of f16. An error within the error floor
/// does not show this by itself: printing may be coarse, or the segment may add little to its input.
fn rules_out_f16(evaluators: &mut EvaluatorSet, target: &mut ReplayTarget, rows: &[usize]) -> Result<bool> {
    if evaluators.sequence.trace.has_original_weights() {
        return Ok(false);
    }
    let finest_f16 = if target.has_attention {
        NumericFormat::from_operands(Dtype::F32, OperandFormat::F16Cache)
    } else if target.weight_types.is_empty() {
        NumericFormat::from_storage(Dtype::F16)
    } else {
        NumericFormat::from_operands(Dtype::F32, OperandFormat::F16)
    };
    target.test_format(evaluators, finest_f16, rows)?;
    // Position 0 attends only to itself, and so can be exact in an engine that rounds.
    let later_rows = target.list_row_errors(finest_f16, rows).into_iter().filter(|row| row.position > 0);
    Ok(compute_median(later_rows.map(|row| row.noise / row.exact_error.max(row.error_floor))) > NEGLIGIBLE_ERROR_RATIO)
}
