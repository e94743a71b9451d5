//! Reads traces, and writes them with minimal metadata at each density, as a third-party engine would.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::Result;
use llama_parity::trace::{Trace, get_side_file_path};
use serde_json::json;

pub type Rows = Vec<Vec<f32>>;

/// The name and rows of each checkpoint, by its index in the forward pass.
pub type Checkpoints = BTreeMap<usize, (String, Rows)>;

/// The contents of a trace.
pub struct Recording {
    pub checkpoints: Checkpoints,
    /// The tokens of each forward call.
    pub calls: Vec<Vec<u32>>,
}

/// The subset of a run that a trace contains. Each includes the checkpoints outside the layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Density {
    /// The output of every op.
    Ops,
    /// The output of every layer.
    Layers,
    /// The outputs of four layers.
    FourLayers,
    /// The first 16 columns of every op, printed with `%.6f`.
    First16,
    /// Every op, in single-token calls only.
    DecodeOnly,
}

/// The rows and columns of each checkpoint that a trace contains.
#[derive(Clone, Copy)]
pub struct Window {
    first_row: usize,
    max_column_count: usize,
}

impl Density {
    pub const ALL: [Self; 5] = [Self::Ops, Self::Layers, Self::FourLayers, Self::First16, Self::DecodeOnly];
    pub const SPARSE: [Self; 3] = [Self::FourLayers, Self::First16, Self::DecodeOnly];

    /// Yields the checkpoints that this density includes, in forward-pass order.
    pub fn select_checkpoints(self, checkpoints: &Checkpoints) -> impl Iterator<Item = &(String, Rows)> {
        let layer_count = checkpoints.values().filter(|(name, _)| name.ends_with(".out")).count();
        let four_layers = [0, layer_count / 6, layer_count / 3, layer_count * 4 / 5];
        checkpoints.values().filter(move |(name, _)| match self {
            _ if !name.starts_with("blk.") => true,
            Self::Layers => name.ends_with(".out"),
            Self::FourLayers => four_layers.iter().any(|layer| *name == format!("blk.{layer}.out")),
            Self::Ops | Self::First16 | Self::DecodeOnly => true,
        })
    }

    pub fn get_window(self, calls: &[Vec<u32>]) -> Window {
        let prefill_length = calls.iter().filter(|tokens| tokens.len() > 1).map(Vec::len).sum();
        Window {
            first_row: if self == Self::DecodeOnly { prefill_length } else { 0 },
            max_column_count: if self == Self::First16 { 16 } else { usize::MAX },
        }
    }
}

impl Window {
    /// Returns this window of the checkpoint `name`, or no rows if `checkpoints` does not contain it.
    pub fn select_rows<'a>(self, checkpoints: &'a Checkpoints, name: &str) -> Vec<&'a [f32]> {
        let Some((_, rows)) = checkpoints.values().find(|(other_name, _)| other_name == name) else {
            return Vec::new();
        };
        rows.iter().skip(self.first_row).map(|row| &row[..self.max_column_count.min(row.len())]).collect()
    }
}

/// Writes a trace whose only optional metadata are the tokens in the header and the dtype of each record.
pub fn write_trace(
    path: &Path,
    checkpoints: &Checkpoints,
    calls: &[Vec<u32>],
    dtype: &str,
    density: Density,
) -> Result<()> {
    let mut text = format!("{}\n", json!({"parity": 1, "tokens": calls.concat()}));
    let mut side_file = Vec::new();
    let first_row = density.get_window(calls).first_row;
    let mut end_position = 0;
    for tokens in calls {
        let position = end_position;
        end_position += tokens.len();
        if position < first_row {
            continue;
        }
        for (name, rows) in density.select_checkpoints(checkpoints) {
            let rows = &rows[position..end_position];
            write!(
                text,
                r#"{{"checkpoint":"{name}","pos":{position},"shape":[{},{}],"dtype":"{dtype}","#,
                rows.len(),
                rows[0].len()
            )?;
            if density == Density::First16 {
                let values: Vec<_> =
                    rows.iter().flat_map(|row| &row[..16]).map(|value| format!("{value:.6}")).collect();
                writeln!(text, r#""first":16,"values":[{}]}}"#, values.join(","))?;
                continue;
            }
            writeln!(text, r#""offset":{}}}"#, side_file.len())?;
            for &value in rows.iter().flatten() {
                match dtype {
                    "f16" => side_file.extend(half::f16::from_f32(value).to_le_bytes()),
                    "bf16" => side_file.extend(half::bf16::from_f32(value).to_le_bytes()),
                    _ => side_file.extend(value.to_le_bytes()),
                }
            }
        }
    }
    fs::write(get_side_file_path(path), side_file)?;
    Ok(fs::write(path, text)?)
}

/// Reads a trace written by `llama-parity record`.
pub fn read_trace(path: &Path) -> Result<Recording> {
    let trace = Trace::open(path)?;
    let mut checkpoints = Checkpoints::new();
    for (index, checkpoint) in trace.iter_checkpoints().enumerate() {
        let mut rows = trace.rows(checkpoint);
        let values = rows.iter_positions().map(|position| Ok(rows.get(position)?.to_vec())).collect::<Result<_>>()?;
        checkpoints.insert(index, (checkpoint.to_string(), values));
    }
    let calls = trace
        .get_records("embedding".parse().map_err(anyhow::Error::msg)?)
        .iter()
        .map(|record| record.iter_positions().map(|position| trace.get_tokens()[&position]).collect())
        .collect();
    Ok(Recording { checkpoints, calls })
}
