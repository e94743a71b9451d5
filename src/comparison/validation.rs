//! Checks which rows of two traces are comparable, and whether those can support a pass.

use std::collections::{BTreeMap, BTreeSet};

use super::diff::CheckpointDiff;
use super::{Attribution, ComparisonInput, Diagnostics, Divergence, Explanation, Note, Side, TextFault, Warning};
use crate::numerics::tolerance::diff::UNCORRELATED_RELATIVE_L2;
use crate::numerics::tolerance::tokens::MAX_PLAUSIBLE_LOGIT;
use crate::trace::{Checkpoint, Position};

#[derive(Default)]
pub struct InputValidation {
    /// The first position at which the sides were fed different tokens.
    pub token_divergence: Option<Divergence>,
    /// That position in each sequence. From there on, correct rows differ.
    first_different_tokens: BTreeMap<u32, usize>,
    has_implausible_logits: bool,
    /// Whether the sides number their positions differently, so that no rows can be matched.
    pub is_misaligned: bool,
}

impl InputValidation {
    /// Makes the checks that read no values.
    pub fn new(input: &ComparisonInput, diagnostics: &mut Diagnostics) -> Self {
        let mut validation = Self::default();
        validation.check_tokens(input, diagnostics);
        for side in Side::BOTH {
            let trace = input.sides[side].trace;
            if trace.is_truncated() {
                diagnostics.add_warning(Warning::TruncatedTrace { side, path: trace.get_path().into() });
            }
            if trace.is_sketch() {
                diagnostics.add_note(Note::Sketch { side });
            }
            if trace.count_skipped_lines() > 0 {
                diagnostics.add_note(Note::SkippedLines { side, line_count: trace.count_skipped_lines() });
            }
        }
        validation
    }

    fn check_tokens(&mut self, input: &ComparisonInput, diagnostics: &mut Diagnostics) {
        let traces @ [candidate, reference] = input.get_traces();
        for (&position, &candidate_token) in candidate.get_tokens() {
            if let Some(&reference_token) = reference.get_tokens().get(&position)
                && reference_token != candidate_token
            {
                self.first_different_tokens.entry(position.seq).or_insert(position.pos);
                let explanation = Explanation::Text(TextFault::DifferentTokens { candidate_token, reference_token });
                self.token_divergence.get_or_insert_with(|| {
                    Divergence::new(Checkpoint::Embedding, position, Attribution::Unknown, explanation)
                });
            }
        }
        let without_tokens: Vec<_> = traces.into_iter().filter(|trace| trace.get_tokens().is_empty()).collect();
        let starts = traces.map(|trace| trace.iter_records().map(|record| record.start.pos).min());
        match (&without_tokens[..], starts) {
            ([a, b], [Some(candidate_start), Some(reference_start)])
                if candidate_start != reference_start && a.get_header().is_none() && b.get_header().is_none() =>
            {
                self.is_misaligned = true;
                diagnostics.add_warning(Warning::MisalignedPositions { candidate_start, reference_start });
            }
            ([_, _], _) => diagnostics.add_note(Note::TokensAssumed { name: None }),
            ([trace], _) if trace.iter_checkpoints().next().is_some() => {
                diagnostics.add_note(Note::TokensAssumed { name: Some(trace.get_name()) });
            }
            _ => {}
        }
    }

    /// Returns whether both sides were fed the same tokens up to and including `position`.
    pub fn has_same_tokens(&self, position: Position) -> bool {
        self.first_different_tokens.get(&position.seq).is_none_or(|&first_different| position.pos < first_different)
    }

    /// Returns whether a difference at `checkpoint` is evidence about the engines.
    pub fn is_comparable(&self, checkpoint: Checkpoint) -> bool {
        !self.is_misaligned && (checkpoint != Checkpoint::Logits || !self.has_implausible_logits)
    }

    /// Makes the checks that need the diffs.
    pub fn validate_diffs(&mut self, input: &ComparisonInput, diffs: &[CheckpointDiff], diagnostics: &mut Diagnostics) {
        let candidate = input.sides[Side::Candidate].trace;
        let logit_rows = diffs.iter().filter(|diff| diff.checkpoint == Checkpoint::Logits).flat_map(|diff| &diff.rows);
        // If the candidate has the same logits, they are the model's.
        let mut differing_rows =
            logit_rows.filter(|row| row.is_failing || row.metrics.relative_l2 > UNCORRELATED_RELATIVE_L2);
        if let Some(row) = differing_rows.find(|row| row.max_abs_reference > MAX_PLAUSIBLE_LOGIT) {
            self.has_implausible_logits = true;
            diagnostics.add_warning(Warning::ImplausibleReferenceLogit {
                magnitude: row.max_abs_reference,
                position: row.position,
            });
        }
        let compared: BTreeSet<Position> = diffs.iter().flat_map(|diff| &diff.rows).map(|row| row.position).collect();
        if compared.is_empty() {
            return diagnostics.add_warning(Warning::NoCommonRows);
        }
        let is_only_embedding =
            diffs.iter().all(|diff| diff.rows.is_empty() || diff.checkpoint == Checkpoint::Embedding);
        if is_only_embedding && candidate.iter_unknown_names().next().is_some() {
            diagnostics.add_warning(Warning::OnlyEmbeddingCompared);
        } else if compared.iter().all(|position| position.pos == 0) {
            diagnostics.add_warning(Warning::OnlyPositionZeroCompared);
        }
        let recorded: BTreeSet<Position> =
            candidate.iter_records().flat_map(|record| record.iter_positions()).collect();
        let missing_count = recorded.difference(&compared).filter(|&&position| self.has_same_tokens(position)).count();
        if missing_count > 0 {
            diagnostics.add_note(Note::PositionsMissingFromReference { missing_count, position_count: recorded.len() });
        }
    }
}
