//! Recovers token ids from recorded embeddings.

use std::collections::BTreeMap;

use anyhow::Result;
use rayon::prelude::*;

use crate::gguf::Weight;
use crate::graph::{Graph, Model};
use crate::numerics::Matrix;
use crate::numerics::tolerance::tokens::{MAX_EMBEDDING_VALUE_COUNT, MIN_EMBEDDING_COSINE, MIN_EMBEDDING_VALUE_COUNT};
use crate::trace::{Checkpoint, Position, Token, Trace};

/// Returns the token of each embedding for which `trace` lists no id, where one matches.
pub fn recover_tokens(trace: &Trace, model: &Model) -> Result<BTreeMap<Position, Token>> {
    let token_table = model.get_embedding_table()?;
    let Some(width) = trace.get_records(Checkpoint::Embedding).iter().map(|record| record.value_count).min() else {
        return Ok(BTreeMap::new());
    };
    let mut reader = trace.rows(Checkpoint::Embedding);
    let needs_recovery = |position: &Position| {
        !trace.get_tokens().contains_key(position)
            && reader.find_record(*position).is_some_and(|record| !record.is_sketch)
    };
    let positions: Vec<_> = reader.iter_positions().filter(needs_recovery).collect();
    let mut embeddings = Matrix { width, values: Vec::new() };
    for &position in &positions {
        embeddings.values.extend(reader.get(position)?[..width].iter().map(|&value| f64::from(value)));
    }
    let position_table = model.get_graph().ok().and_then(Graph::find_position_table);
    let tokens =
        match_embeddings(embeddings, positions.iter().map(|position| position.pos), token_table, position_table);
    Ok(positions.into_iter().zip(tokens).filter_map(|(position, token)| Some((position, token?))).collect())
}

/// Returns, for each row of `embeddings`, the token whose row of `token_table` equals it up to rounding and a factor, after
/// subtracting its row of `position_table`.
pub fn match_embeddings(
    mut embeddings: Matrix<f64>,
    positions: impl Iterator<Item = usize>,
    token_table: &Weight,
    position_table: Option<&Weight>,
) -> Vec<Option<Token>> {
    let width = embeddings.width.min(token_table.width).min(MAX_EMBEDDING_VALUE_COUNT);
    if width < MIN_EMBEDDING_VALUE_COUNT || embeddings.values.is_empty() || !token_table.weight_type.can_dequantize() {
        return vec![None; embeddings.count_rows()];
    }
    for (row, position) in embeddings.iter_rows_mut().zip(positions) {
        if let Some(table) = position_table.filter(|table| position < table.row_count) {
            row.iter_mut()
                .zip(table.dequantize_rows(position..position + 1))
                .for_each(|(value, x)| *value -= f64::from(x));
        }
    }
    let weight_type = token_table.weight_type;
    let stride = width.next_multiple_of(weight_type.get_block_size());
    let mut prefixes = vec![0.0; token_table.row_count * stride];
    prefixes.par_chunks_mut(stride).enumerate().for_each(|(token, prefix)| {
        weight_type
            .dequantize_values(&token_table.get_row_bytes(token..token + 1)[..weight_type.count_bytes(stride)], prefix);
        normalize_l2(&mut prefix[..width]);
    });
    let tokens = embeddings.values.par_chunks(embeddings.width).map(|row| {
        let mut row: Vec<f32> = row[..width].iter().map(|&value| value as f32).collect();
        normalize_l2(&mut row);
        let cosines = prefixes.chunks(stride).map(|prefix| row.iter().zip(prefix).map(|(a, b)| a * b).sum::<f32>());
        let matches = cosines.zip(0..).filter(|&(cosine, _)| cosine >= MIN_EMBEDDING_COSINE);
        matches.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, token)| token)
    });
    tokens.collect()
}

fn normalize_l2(values: &mut [f32]) {
    let norm = values.iter().map(|value| value * value).sum::<f32>().sqrt();
    values.iter_mut().for_each(|value| *value /= norm);
}
