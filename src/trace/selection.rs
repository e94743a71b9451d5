//! Filters on the checkpoints and columns to record.

use serde::{Deserialize, Serialize};

use super::{Checkpoint, Stage};

/// The granularity at which a layer is recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "harness", derive(clap::ValueEnum))]
pub enum Detail {
    /// Every op
    #[default]
    Ops,
    /// The embedding, each layer's output, the final norm and the logits
    Layers,
}

/// The subset of a forward pass to record. The default is complete rows of every op in every layer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Selection {
    pub detail: Detail,
    /// The indices of the layers to record, or `None` for all layers.
    pub layers: Option<Vec<u32>>,
    /// The number of leading values to record per row, or `None` for complete rows.
    pub max_value_count: Option<usize>,
    /// Stages to record regardless of `detail`. The opt-in stages are recorded only if listed here.
    pub extra_stages: Vec<Stage>,
}

impl Selection {
    pub fn includes_checkpoint(&self, checkpoint: Checkpoint) -> bool {
        let Checkpoint::Layer(layer, stage) = checkpoint else { return true };
        self.includes_stage(stage) && self.includes_layer(layer)
    }

    /// Returns whether `stage` is recorded in the selected layers.
    pub fn includes_stage(&self, stage: Stage) -> bool {
        let is_included_by_detail = match self.detail {
            Detail::Ops => !Stage::OPT_IN.contains(&stage),
            Detail::Layers => stage == Stage::Out,
        };
        is_included_by_detail || self.extra_stages.contains(&stage)
    }

    /// Returns whether to use `checkpoint` if an engine provides it. Unlike [`Self::includes_checkpoint`], this also
    /// accepts the opt-in stages at [`Detail::Ops`].
    pub fn covers_checkpoint(&self, checkpoint: Checkpoint) -> bool {
        let Checkpoint::Layer(layer, stage) = checkpoint else { return true };
        (self.detail == Detail::Ops || self.includes_stage(stage)) && self.includes_layer(layer)
    }

    fn includes_layer(&self, layer: u32) -> bool {
        self.layers.as_ref().is_none_or(|layers| layers.contains(&layer))
    }

    /// Returns the number of values recorded from a row of `width` values.
    pub fn count_selected_values(&self, width: usize) -> usize {
        self.max_value_count.map_or(width, |first| first.min(width))
    }
}
