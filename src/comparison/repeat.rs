//! Compares repeated runs of one engine on the same tokens. They differ if it has a race.

use anyhow::Result;
use itertools::Itertools;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::Serialize;

use super::diff_metrics::RowMeasures;
use crate::graph::CheckpointOrder;
use crate::numerics::logits::find_shared_mask;
use crate::trace::{Checkpoint, Position, Trace};

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct RepeatResult {
    #[serde(rename = "runs")]
    pub run_count: usize,
    /// The first row in which any run differs from the first run by at least one bit.
    #[serde(rename = "not_reproducible")]
    pub first_difference: Option<RunDifference>,
}

#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct RunDifference {
    pub checkpoint: Checkpoint,
    #[serde(flatten)]
    pub position: Position,
    /// The largest relative L2 difference of any row. It is infinite if a row is missing or not finite.
    #[serde(rename = "largest")]
    pub max_relative_l2: f64,
}

impl RunDifference {
    pub(super) fn from_traces(first: &Trace, second: &Trace, order: &CheckpointOrder) -> Result<Option<Self>> {
        let checkpoints: Vec<_> = first.iter_checkpoints().merge(second.iter_checkpoints()).dedup().collect();
        let differences = checkpoints.par_iter().map(|&checkpoint| {
            let [mut first_reader, mut second_reader] = [first, second].map(|trace| trace.rows(checkpoint));
            let mut difference = None::<Self>;
            for position in first_reader.iter_positions().merge(second_reader.iter_positions()).dedup() {
                if let Some(max_relative_l2) =
                    compare_rows(checkpoint, first_reader.get(position)?, second_reader.get(position)?)
                {
                    let difference = difference.get_or_insert(Self { checkpoint, position, max_relative_l2 });
                    difference.max_relative_l2 = difference.max_relative_l2.max(max_relative_l2);
                }
            }
            Ok(difference)
        });
        Ok(differences.collect::<Result<Vec<_>>>()?.into_iter().flatten().reduce(|a, b| a.merge_with(b, order)))
    }

    /// Keeps the earlier row in graph order, and the larger difference.
    pub(super) fn merge_with(self, other: Self, order: &CheckpointOrder) -> Self {
        let earlier = std::cmp::min_by_key(self, other, |difference| {
            (order.get_rank(difference.checkpoint), difference.position)
        });
        Self { max_relative_l2: self.max_relative_l2.max(other.max_relative_l2), ..earlier }
    }
}

/// Returns the relative L2 difference of two rows, unless they are bitwise equal.
fn compare_rows(checkpoint: Checkpoint, first: &[f32], second: &[f32]) -> Option<f64> {
    if first.len() != second.len() {
        return Some(f64::INFINITY);
    }
    if first.iter().zip(second).all(|(a, b)| a.to_bits() == b.to_bits()) {
        return None;
    }
    let masked_columns = if checkpoint == Checkpoint::Logits { find_shared_mask(second, first) } else { Vec::new() };
    let metrics = RowMeasures::new(second, first, &masked_columns).metrics;
    Some(if metrics.is_finite() { metrics.relative_l2 } else { f64::INFINITY })
}
