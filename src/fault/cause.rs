//! The cause ids of reports and of `--inject`.

use schemars::JsonSchema;
use serde::Serialize;
use strum::{Display, EnumString, VariantArray};

/// `docs/causes.md` describes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema, Display, EnumString, VariantArray)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Cause {
    Tokens,
    Sampling,
    Detokenizer,
    RopePairing,
    RopeBase,
    RopeScale,
    RopePosition,
    RopeMissing,
    QkPermutation,
    BiasMissing,
    WeightTransposed,
    WrongWeight,
    Dequantization,
    TailDropped,
    UnwrittenOutput,
    NormEpsilon,
    NormOffset,
    NormKind,
    OpSkipped,
    OutputScale,
    GqaMapping,
    AttentionScale,
    AttentionMask,
    KvCache,
    Softmax,
    GateUpSwapped,
    Activation,
    Residual,
    Routing,
    Precision,
    NonFinite,
    StaleBuffer,
    Unknown,
}
