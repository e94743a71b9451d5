//! The code paths that the candidate's run did not exercise, in which a fault would not be detected.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{ComparisonInput, Side};
use crate::graph::ContextBoundary;
use crate::trace::{Checkpoint, Position, Record};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "id", rename_all = "kebab-case")]
pub enum CoverageGap {
    /// No forward call had a token count in this range.
    CallLength {
        min: usize,
        max: Option<usize>,
    },
    /// No call of several tokens followed another call.
    LaterPrefill,
    PositionsBeyond {
        position: usize,
    },
    ContextBoundary {
        boundary: ContextBoundary,
        length: usize,
    },
    SecondSequence,
    UnrecordedLayers {
        layers: Vec<usize>,
    },
}

/// Engines select different kernels for these ranges of call length.
const CALL_LENGTH_RANGES: [(usize, Option<usize>); 4] = [(1, Some(1)), (2, Some(8)), (9, Some(64)), (65, None)];

/// llama.cpp's default micro-batch size. It is a gap of its own only if the last of [`CALL_LENGTH_RANGES`] is covered.
const FULL_BATCH_LENGTH: usize = 512;

/// Caches are padded, and attention is tiled, to these lengths.
const TILE_BOUNDARIES: [usize; 2] = [256, 512];

pub fn list_coverage_gaps(input: &ComparisonInput) -> Vec<CoverageGap> {
    let trace = input.sides[Side::Candidate].trace;
    let checkpoints: Vec<_> =
        trace.iter_checkpoints().filter(|&checkpoint| input.selection.covers_checkpoint(checkpoint)).collect();
    let records: Vec<&Record> = checkpoints.iter().flat_map(|&checkpoint| trace.get_records(checkpoint)).collect();
    let boundaries = trace.list_call_boundaries();
    let calls = records.iter().map(|record| {
        let start = boundaries.range(Position { pos: 0, ..record.start }..record.get_end()).next_back();
        (start.map_or(0, |start| start.pos), record.get_end().pos)
    });
    let calls: BTreeSet<_> = calls.collect();
    let position_count = calls.iter().map(|&(_, end)| end).max().unwrap_or(0);
    let has_call_length = |(min, max): (usize, Option<usize>)| {
        calls.iter().any(|(start, end)| (min..=max.unwrap_or(usize::MAX)).contains(&(end - start)))
    };

    let mut length_ranges = CALL_LENGTH_RANGES.to_vec();
    if CALL_LENGTH_RANGES.last().is_some_and(|&range| has_call_length(range)) {
        length_ranges.push((FULL_BATCH_LENGTH, None));
    }
    length_ranges.retain(|&range| !has_call_length(range));
    let mut gaps: Vec<_> = length_ranges.into_iter().map(|(min, max)| CoverageGap::CallLength { min, max }).collect();
    if !calls.iter().any(|&(start, end)| start > 0 && end - start > 1) {
        gaps.push(CoverageGap::LaterPrefill);
    }
    if let Some(position) = TILE_BOUNDARIES.into_iter().find(|&position| position_count <= position + 1) {
        gaps.push(CoverageGap::PositionsBeyond { position });
    }
    for (boundary, length) in input.model.iter().flat_map(|model| model.list_context_boundaries()) {
        if position_count <= length {
            gaps.push(CoverageGap::ContextBoundary { boundary, length });
        }
    }
    if records.iter().all(|record| record.start.seq == records[0].start.seq) {
        gaps.push(CoverageGap::SecondSequence);
    }
    let layer_count = input.model.and_then(|model| model.get_count("block_count")).unwrap_or(0);
    let recorded_layers: BTreeSet<_> = checkpoints.iter().copied().filter_map(Checkpoint::get_layer).collect();
    let layers: Vec<_> = (0..layer_count).filter(|&layer| !recorded_layers.contains(&(layer as u32))).collect();
    if !layers.is_empty() {
        gaps.push(CoverageGap::UnrecordedLayers { layers });
    }
    gaps
}
