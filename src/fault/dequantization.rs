//! Faults in converting a weight's bytes to floats.

use std::ops::Range;

use half::f16;
use serde::Serialize;

use super::HeadLayout;
use crate::gguf::{Weight, WeightType};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum DequantizationFault {
    /// The two nibbles of a byte are read as adjacent values. They belong half a block apart.
    NibblesInterleaved,
    NibblesSwapped,
    /// This is added to every quantized value.
    ZeroPoint(f64),
    /// Signed bytes are read as unsigned.
    Unsigned,
    MinimumIgnored,
    MinimumNegated,
    /// Each block takes the scale of another block of its row.
    WrongScale(ScaleSource),
    /// F16 is read as BF16, or the reverse.
    F16Bf16Swapped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ScaleSource {
    FirstBlock,
    PreviousBlock,
    NextBlock,
}

/// The layout of a quantized block, according to ggml-common.h.
struct BlockLayout {
    /// The byte offset of the f16 scale.
    scale_offset: usize,
    /// Whether an f16 minimum follows the scale.
    has_minimum: bool,
    /// The number of consecutive values that are stored as low nibbles and then as high nibbles of the same bytes.
    nibble_group_size: Option<usize>,
}

fn get_block_layout(weight_type: WeightType) -> Option<BlockLayout> {
    let (scale_offset, has_minimum, nibble_group_size) = match weight_type.to_string().as_str() {
        "Q4_0" | "IQ4_NL" => (0, false, Some(32)),
        "Q4_1" => (0, true, Some(32)),
        "Q5_0" | "Q8_0" => (0, false, None),
        "Q5_1" | "Q5_K" => (0, true, None),
        "Q4_K" => (0, true, Some(64)),
        "Q6_K" => (208, false, None),
        _ => return None,
    };
    Some(BlockLayout { scale_offset, has_minimum, nibble_group_size })
}

impl DequantizationFault {
    pub const COMMON: [Self; 10] = [
        Self::NibblesInterleaved,
        Self::NibblesSwapped,
        Self::ZeroPoint(8.0),
        Self::Unsigned,
        Self::MinimumIgnored,
        Self::MinimumNegated,
        Self::WrongScale(ScaleSource::FirstBlock),
        Self::WrongScale(ScaleSource::PreviousBlock),
        Self::WrongScale(ScaleSource::NextBlock),
        Self::F16Bf16Swapped,
    ];

    pub fn applies_to(self, weight_type: WeightType) -> bool {
        match (self, get_block_layout(weight_type)) {
            (Self::F16Bf16Swapped, _) => matches!(weight_type, WeightType::F16 | WeightType::BF16),
            (_, None) => false,
            (Self::NibblesInterleaved | Self::NibblesSwapped, Some(layout)) => layout.nibble_group_size.is_some(),
            (Self::ZeroPoint(_), _) => weight_type.get_block_size() == 32,
            (Self::Unsigned, _) => weight_type.to_string() == "Q8_0",
            (Self::MinimumIgnored | Self::MinimumNegated, Some(layout)) => layout.has_minimum,
            (Self::WrongScale(_), _) => true,
        }
    }

    /// Dequantizes `rows` of `weight` into `output` with this fault, which must apply to the weight's type.
    pub fn read_rows(self, weight: &Weight, rows: Range<usize>, output: &mut [f32]) {
        let weight_type = weight.weight_type;
        let stored = weight.get_row_bytes(rows);
        let Some(layout) = get_block_layout(weight_type) else {
            let other_type = if weight_type == WeightType::F16 { WeightType::BF16 } else { WeightType::F16 };
            return other_type.dequantize_values(stored, output);
        };
        let block_bytes = weight_type.count_bytes(weight_type.get_block_size());
        let blocks_per_row = weight.width / weight_type.get_block_size();
        let read_scale = |block: usize| [0, 1].map(|byte| stored[block * block_bytes + layout.scale_offset + byte]);
        let mut bytes = stored.to_vec();
        for (index, block) in bytes.chunks_exact_mut(block_bytes).enumerate() {
            match self {
                Self::MinimumIgnored => block[2..4].fill(0),
                Self::MinimumNegated => block[3] ^= 0x80,
                Self::WrongScale(source) => {
                    let column = index % blocks_per_row;
                    let source_column = match source {
                        ScaleSource::FirstBlock => 0,
                        ScaleSource::PreviousBlock => column.saturating_sub(1),
                        ScaleSource::NextBlock => (column + 1).min(blocks_per_row - 1),
                    };
                    block[layout.scale_offset..][..2].copy_from_slice(&read_scale(index - column + source_column));
                }
                _ => {}
            }
        }
        weight_type.dequantize_values(&bytes, output);
        let group_size = layout.nibble_group_size.unwrap_or(weight_type.get_block_size());
        for (index, group) in output.chunks_exact_mut(group_size).enumerate() {
            let get_scale = || f16::from_le_bytes(read_scale(index)).to_f32();
            match self {
                Self::NibblesInterleaved => HeadLayout::Interleaved.permute_head(group),
                Self::NibblesSwapped => group.rotate_left(group_size / 2),
                Self::ZeroPoint(offset) => group.iter_mut().for_each(|value| *value += offset as f32 * get_scale()),
                Self::Unsigned => {
                    let negative_values = group.iter_mut().filter(|value| **value * get_scale() < 0.0);
                    negative_values.for_each(|value| *value += 256.0 * get_scale());
                }
                _ => {}
            }
        }
    }
}
