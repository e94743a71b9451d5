//! Checks that a trace fits on the disk before it is recorded.

use std::iter;
use std::path::absolute;

use anyhow::{Result, ensure};
use indicatif::DecimalBytes;

use super::{Probe, TraceOutput};
use crate::graph::{Model, Op};
use crate::trace::{Encoding, Selection};

/// The typical size in bytes of an inline value, with its comma.
const INLINE_VALUE_SIZE: usize = 11;
/// The typical size in bytes of a record's line, without its values.
const RECORD_LINE_SIZE: usize = 100;

/// The number of values in one row of a checkpoint.
#[derive(Clone, Copy)]
enum RowWidth {
    Fixed(usize),
    /// This many for each key in the KV cache.
    PerKey(usize),
}

pub fn check_disk_space(model: &Model, probe: &Probe, output: TraceOutput) -> Result<()> {
    let path = absolute(output.path)?;
    let directory = path.parent().unwrap_or(&path);
    let free_size = match rustix::fs::statvfs(directory) {
        // Some file systems, such as ramfs, report zero blocks.
        Ok(statistics) if statistics.f_blocks > 0 => statistics.f_bavail.saturating_mul(statistics.f_frsize),
        _ => u64::MAX,
    };
    let trace_size = estimate_trace_size(model, probe, output)?;
    ensure!(
        trace_size <= free_size,
        "the trace would require {}, but {} has {} free; reduce it with --detail layers, --layers, --first or fewer tokens",
        DecimalBytes(trace_size),
        directory.display(),
        DecimalBytes(free_size)
    );
    Ok(())
}

/// Returns the size in bytes of the trace and its side file.
fn estimate_trace_size(model: &Model, probe: &Probe, output: TraceOutput) -> Result<u64> {
    let row_widths = list_row_widths(model, output.selection)?;
    let value_size = if output.encoding == Encoding::Inline { INLINE_VALUE_SIZE } else { size_of::<f32>() };
    let mut trace_size = 0;
    for call in probe.iter_calls() {
        for &row_width in &row_widths {
            let value_count = output.selection.count_selected_values(match row_width {
                RowWidth::Fixed(width) => width,
                RowWidth::PerKey(width) => width * call.get_end().pos,
            });
            trace_size += (RECORD_LINE_SIZE + call.tokens.len() * value_count * value_size) as u64;
        }
    }
    Ok(trace_size)
}

/// Lists the row width of each selected checkpoint.
fn list_row_widths(model: &Model, selection: &Selection) -> Result<Vec<RowWidth>> {
    if let Ok(graph) = model.get_graph() {
        let selected_nodes = graph.nodes.iter().filter(|node| selection.includes_checkpoint(node.checkpoint));
        let row_widths = selected_nodes.map(|node| match node.op {
            Op::Probs(_) => RowWidth::PerKey(node.width),
            _ => RowWidth::Fixed(node.width),
        });
        return Ok(row_widths.collect());
    }
    // With no graph, llama.cpp records the embedding, each layer's output, the output norm and the logits.
    let embedding_table = model.get_embedding_table()?;
    let layer_count = match &selection.layers {
        Some(layers) => layers.len(),
        // The tensor count bounds a corrupt `block_count`.
        None => model.get_count("block_count").unwrap_or(0).min(model.iter_weights().count()),
    };
    let residual_widths = iter::repeat_n(RowWidth::Fixed(embedding_table.width), layer_count + 2);
    Ok(residual_widths.chain([RowWidth::Fixed(embedding_table.row_count)]).collect())
}
