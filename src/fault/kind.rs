//! The fault kinds: each way of computing an op incorrectly, and its cause id.

use std::ops::Range;

use serde::Serialize;

use super::{CallBoundaries, Cause, DequantizationFault, HeadLayout, KeySelectionFault};
use crate::graph::Activation;
use crate::trace::{Dtype, Stage};

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", content = "value", rename_all = "kebab-case")]
pub enum FaultKind {
    RopePairing,
    RopeBase(f64),
    /// Positions are divided by this.
    RopeScale(f64),
    /// The model's frequency scaling is not applied.
    RopeFactorsIgnored,
    /// LongRoPE's short factors are used in a context that needs the long ones.
    RopeShortFactors,
    /// Llama 3's frequency scaling is applied, with this factor.
    RopeLlama3Scaling(f64),
    RopePositions(PositionFault),
    /// RoPE uses this `n_rot`.
    RopeDimensions(usize),
    /// Only this many leading pairs are rotated, at their correct frequencies.
    RopePairLimit(usize),
    RopeAnglePrecision(Dtype, RoundedAngleTerm),
    /// The output of the Q or K projection is permuted into this layout.
    HeadPermutation {
        layout: HeadLayout,
        head_size: usize,
    },
    BiasMissing,
    SoftCapMissing,
    PositionEmbeddingMissing,
    /// RMS norm instead of LayerNorm, or the reverse.
    NormCentering,
    /// The weight is read with the wrong leading dimension.
    WeightTransposed,
    WrongWeight {
        source: WeightSource,
        includes_bias: bool,
    },
    Dequantization(DequantizationFault),
    /// A sum includes only this many leading terms.
    TruncatedSum(usize),
    /// A sum includes only complete tiles of this many terms.
    PartialTileDropped(usize),
    /// These output columns are zero.
    UnwrittenColumns(Range<usize>),
    NormEpsilon(f64),
    EpsilonOutsideRoot,
    /// This is added to the norm's weights.
    NormWeightOffset(f64),
    NormWeightMissing,
    /// The norm multiplies by its weights without normalizing.
    NormalizationMissing,
    NormSkipped,
    OutputScale(f64),
    KvHeadsTiled,
    KvHeadZero,
    /// The scores are multiplied by this.
    AttentionScale(f64),
    KeySelection(KeySelectionFault),
    /// Attention uses this sliding window, or none.
    SlidingWindow(Option<usize>),
    KeysCachedBeforeRope,
    KeysAndValuesSwapped,
    /// The softmax divides by the sum of this many leading terms, or does not divide if it is 0.
    SoftmaxSumLimit(usize),
    GateUpSwapped,
    Activation(Activation),
    /// The skip connection is multiplied by this.
    ResidualScale(f64),
    ResidualAfterNorm,
    /// Each token selects this many experts.
    FewerExperts(usize),
    /// The selected routing weights are not scaled to sum to 1.
    RenormalizationMissing,
    /// The output is rounded to this many significant bits.
    OutputRounding(u32),
}

/// A fault in the position that RoPE uses for a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum PositionFault {
    Offset(isize),
    /// Positions restart from 0 in each forward call.
    RestartPerCall,
    /// Every token takes the position of the first token of its call.
    CallStart,
    /// Positions stop advancing this many tokens after the last token of the prefill.
    FrozenAfterPrefill(usize),
    /// Positions are taken modulo this.
    Modulo(usize),
}

/// The term of `position × frequency` that is rounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum RoundedAngleTerm {
    Product,
    Frequency,
    /// The position, the frequency and their product.
    All,
}

/// The node whose weight is used instead of the correct one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum WeightSource {
    /// The same stage in this layer.
    Layer(u32),
    /// The same stage, this many layers later, modulo the layer count.
    LayerOffset(i32),
    /// This stage in the same layer.
    Stage(Stage),
    Embedding,
}

impl PositionFault {
    /// Returns the position that RoPE uses for the token at `position`.
    pub fn map_position(self, position: usize, calls: CallBoundaries) -> f64 {
        match self {
            Self::Offset(offset) => position as f64 + offset as f64,
            Self::RestartPerCall => (position - calls.find_call(position).start) as f64,
            Self::CallStart => calls.find_call(position).start as f64,
            Self::FrozenAfterPrefill(offset) => position.min(calls.find_prefill_end() - 1 + offset) as f64,
            Self::Modulo(modulus) => (position % modulus) as f64,
        }
    }
}

impl FaultKind {
    pub fn get_cause(&self) -> Cause {
        use KeySelectionFault as Keys;
        match self {
            Self::RopePairing => Cause::RopePairing,
            Self::RopeBase(_) => Cause::RopeBase,
            Self::RopeScale(_) | Self::RopeFactorsIgnored | Self::RopeShortFactors | Self::RopeLlama3Scaling(_) => {
                Cause::RopeScale
            }
            Self::RopePositions(_) => Cause::RopePosition,
            Self::RopeDimensions(_) | Self::RopePairLimit(_) => Cause::RopeMissing,
            Self::RopeAnglePrecision(..) | Self::OutputRounding(_) => Cause::Precision,
            Self::HeadPermutation { .. } => Cause::QkPermutation,
            Self::BiasMissing => Cause::BiasMissing,
            Self::WeightTransposed => Cause::WeightTransposed,
            Self::WrongWeight { .. } | Self::NormWeightMissing => Cause::WrongWeight,
            Self::Dequantization(_) => Cause::Dequantization,
            Self::TruncatedSum(_) | Self::PartialTileDropped(_) => Cause::TailDropped,
            Self::UnwrittenColumns(_) => Cause::UnwrittenOutput,
            Self::NormEpsilon(_) | Self::EpsilonOutsideRoot => Cause::NormEpsilon,
            Self::NormWeightOffset(_) => Cause::NormOffset,
            Self::NormCentering => Cause::NormKind,
            Self::NormalizationMissing | Self::NormSkipped | Self::SoftCapMissing | Self::PositionEmbeddingMissing => {
                Cause::OpSkipped
            }
            Self::OutputScale(_) => Cause::OutputScale,
            Self::KvHeadsTiled | Self::KvHeadZero => Cause::GqaMapping,
            Self::AttentionScale(_) => Cause::AttentionScale,
            Self::KeySelection(Keys::NoCausalMask | Keys::MaskOffset(_) | Keys::MaskIgnoresCache)
            | Self::SlidingWindow(_) => Cause::AttentionMask,
            Self::KeySelection(Keys::KeyLimit(_) | Keys::PartialTileDropped(_)) | Self::SoftmaxSumLimit(_) => {
                Cause::Softmax
            }
            Self::KeySelection(_) | Self::KeysCachedBeforeRope | Self::KeysAndValuesSwapped => Cause::KvCache,
            Self::GateUpSwapped => Cause::GateUpSwapped,
            Self::Activation(_) => Cause::Activation,
            Self::FewerExperts(_) | Self::RenormalizationMissing => Cause::Routing,
            Self::ResidualScale(_) | Self::ResidualAfterNorm => Cause::Residual,
        }
    }

    /// Returns whether it has a continuous parameter, which a fit can tune to imitate another fault.
    pub fn has_free_parameter(&self) -> bool {
        matches!(
            self,
            Self::RopeBase(_)
                | Self::RopeScale(_)
                | Self::NormEpsilon(_)
                | Self::OutputScale(_)
                | Self::AttentionScale(_)
                | Self::Dequantization(DequantizationFault::ZeroPoint(_))
        )
    }

    /// Returns whether its main effect is to rescale each row, as one rounded factor also does.
    pub fn is_rescaling(&self) -> bool {
        matches!(self, Self::OutputScale(_) | Self::AttentionScale(_) | Self::NormEpsilon(_) | Self::EpsilonOutsideRoot)
    }
}
