//! Each checkpoint's difference by head, column and element, for the HTML report.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use rayon::prelude::*;
use serde::Serialize;

use super::logit_agreement::TOP_TOKEN_COUNT;
use super::{CheckpointSummary, ComparisonInput, SummarySubject};
use crate::llama_cpp::Tokenizer;
use crate::numerics::simd;
use crate::numerics::top_k::select_top_k;
use crate::trace::{Checkpoint, Position, Token};

/// Positions, and columns, are grouped into at most this many bins.
const MAX_BIN_COUNT: usize = 256;
const WORST_ELEMENT_COUNT: usize = 8;

#[derive(Clone, Debug, Default)]
pub struct DiffDetails {
    /// Every position that was diffed, in ascending order.
    pub positions: Vec<Position>,
    pub checkpoints: HashMap<Checkpoint, CheckpointDetail>,
    /// For each bin of positions, the top tokens at the position with the highest KL divergence.
    pub top_tokens: Vec<Option<TopTokens>>,
}

#[derive(Clone, Debug)]
pub struct CheckpointDetail {
    pub width: usize,
    /// The RMS difference in each head, relative to the RMS of the reference's rows.
    pub head_differences: Vec<f32>,
    /// The same in each bin of columns.
    pub column_differences: Vec<f32>,
    /// In descending order of difference.
    pub worst_elements: Vec<ElementDiff>,
}

#[derive(Clone, Copy, Debug)]
pub struct ElementDiff {
    pub position: Position,
    pub column: usize,
    /// The candidate's value and the reference's.
    pub values: [f32; 2],
    relative_difference: f32,
}

#[derive(Clone, Debug, Serialize)]
pub struct TopTokens {
    pub position: Position,
    /// The candidate's and the reference's tokens, each with its text and its logit.
    pub sides: [Vec<(Token, String, f32)>; 2],
}

impl DiffDetails {
    /// Reads the rows of `summaries` from the traces again.
    pub(super) fn new(
        input: &ComparisonInput,
        summaries: &[CheckpointSummary],
        tokenizer: Option<&mut Tokenizer>,
    ) -> Result<Self> {
        let positions: BTreeSet<_> =
            summaries.iter().flat_map(|summary| &summary.rows).map(|row| row.diff.position).collect();
        let checkpoints = summaries.par_iter().filter_map(|summary| {
            let SummarySubject::Checkpoint(checkpoint) = summary.subject else { return None };
            let rows = summary.rows.iter().filter(|row| !row.diff.is_sketch && !checkpoint.is_ragged());
            let detail = CheckpointDetail::new(input, checkpoint, rows.map(|row| row.diff.position)).transpose()?;
            Some(detail.map(|detail| (checkpoint, detail)))
        });
        let checkpoints = checkpoints.collect::<Result<_>>()?;
        let mut details = Self { positions: positions.into_iter().collect(), checkpoints, top_tokens: Vec::new() };
        details.top_tokens = details.list_top_tokens(input, summaries, tokenizer)?;
        Ok(details)
    }

    /// Returns the number of positions in one bin.
    pub fn get_bin_size(&self) -> usize {
        self.positions.len().div_ceil(MAX_BIN_COUNT).max(1)
    }

    fn list_top_tokens(
        &self,
        input: &ComparisonInput,
        summaries: &[CheckpointSummary],
        mut tokenizer: Option<&mut Tokenizer>,
    ) -> Result<Vec<Option<TopTokens>>> {
        let logit_rows =
            summaries.iter().filter(|summary| summary.agreement.is_some()).flat_map(|summary| &summary.rows);
        let kl_by_position: HashMap<_, _> =
            logit_rows.filter_map(|row| Some((row.diff.position, row.diff.agreement.as_ref()?.kl))).collect();
        let mut readers = input.get_traces().map(|trace| trace.rows(Checkpoint::Logits));
        let bins = self.positions.chunks(self.get_bin_size()).map(|bin| {
            let worst = bin
                .iter()
                .filter_map(|position| kl_by_position.get_key_value(position))
                .max_by(|a, b| a.1.total_cmp(b.1));
            let Some((&position, _)) = worst else { return Ok(None) };
            let mut sides = [Vec::new(), Vec::new()];
            for (tokens, reader) in sides.iter_mut().zip(&mut readers) {
                let logits = reader.get(position)?;
                for token in select_top_k(logits, TOP_TOKEN_COUNT) {
                    let text = tokenizer.as_mut().map(|tokenizer| tokenizer.decode(&[token as Token])).transpose()?;
                    tokens.push((token as Token, text.unwrap_or_default(), logits[token]));
                }
            }
            Ok(Some(TopTokens { position, sides }))
        });
        bins.collect()
    }
}

impl CheckpointDetail {
    /// Returns `None` if there are no `positions`.
    fn new(
        input: &ComparisonInput,
        checkpoint: Checkpoint,
        positions: impl Iterator<Item = Position>,
    ) -> Result<Option<Self>> {
        /// Keeps the quotient by the RMS of a row of zeros finite.
        const MIN_RMS: f64 = 1e-30;
        let [mut candidate_reader, mut reference_reader] = input.get_traces().map(|trace| trace.rows(checkpoint));
        let mut column_squares = Vec::<f32>::new();
        let mut worst_elements = Vec::<ElementDiff>::new();
        let mut differences = Vec::new();
        let mut row_count = 0;
        for position in positions {
            let candidate = candidate_reader.get(position)?;
            let reference = reference_reader.get(position)?;
            let width = input.selection.count_selected_values(candidate.len().min(reference.len()));
            let square_finite = |value: f32, _| ([if value.is_finite() { f64::from(value).powi(2) } else { 0.0 }], []);
            let ([reference_squares], []) = simd::reduce_pairs(&reference[..width], reference, square_finite);
            let rms = (reference_squares / width as f64).sqrt().max(MIN_RMS) as f32;
            differences.clear();
            differences.extend(candidate.iter().zip(&reference[..width]).map(|(&a, &b)| {
                let difference = if a == b { 0.0 } else { (a - b).abs() / rms };
                if difference.is_nan() { f32::INFINITY } else { difference }
            }));
            column_squares.resize(column_squares.len().max(width), 0.0);
            column_squares.iter_mut().zip(&differences).for_each(|(sum, difference)| *sum += difference * difference);
            let cutoff = worst_elements.get(WORST_ELEMENT_COUNT - 1).map_or(0.0, |element| element.relative_difference);
            if differences.iter().fold(false, |exceeds, &difference| exceeds | (difference > cutoff)) {
                let columns = select_top_k(&differences, WORST_ELEMENT_COUNT).into_iter();
                worst_elements.extend(columns.filter(|&column| differences[column] > cutoff).map(|column| {
                    ElementDiff {
                        position,
                        column,
                        values: [candidate[column], reference[column]],
                        relative_difference: differences[column],
                    }
                }));
                worst_elements.sort_by(|a, b| b.relative_difference.total_cmp(&a.relative_difference));
                worst_elements.truncate(WORST_ELEMENT_COUNT);
            }
            row_count += 1;
        }
        let compute_bin_rms = |bin_size: usize| {
            column_squares
                .chunks(bin_size)
                .map(|bin| (bin.iter().sum::<f32>() / (bin.len() * row_count) as f32).sqrt())
                .collect()
        };
        let head_size = input.get_graph().and_then(|graph| graph.get_head_size(graph.find_node(checkpoint)?));
        Ok((row_count > 0).then(|| Self {
            width: column_squares.len(),
            head_differences: head_size.map(compute_bin_rms).unwrap_or_default(),
            column_differences: compute_bin_rms(column_squares.len().div_ceil(MAX_BIN_COUNT)),
            worst_elements,
        }))
    }
}
