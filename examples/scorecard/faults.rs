//! The test engine's faults, each with its expected cause id.

/// A fault's label is its variant name, or the string after `as`. Labels are seeds: see `Runner::create_rng`.
macro_rules! define_faults {
    ($($cause:literal: $($fault:ident $(as $label:literal)?),*;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
        pub enum Fault { $($($(#[strum(to_string = $label)])? $fault,)*)* }

        pub const FAULTS: &[(Fault, &str)] = &[$($((Fault::$fault, $cause),)*)*];
    };
}

define_faults! {
    "rope-pairing": WrongRopePairing as "OtherPairing";
    "rope-base": HardCodedRopeBase as "BaseHardCoded", PerturbedRopeBase as "BaseSlightlyOff";
    "rope-scale": PositionsScaled, MissingRopeFactors as "FactorsForgotten";
    "rope-position": MissingPositionOffset as "PositionFromZero", QueryPositionPlusOne;
    "rope-missing": MissingKeyRope as "KeysNotTurned", HalvedRotationCount as "HalfTheHeadTurned";
    "qk-permutation": WrongQkLayout as "OtherLayout";
    "bias-missing": MissingBiases as "BiasesForgotten", MissingValueBias as "ValueBiasForgotten";
    "weight-transposed": SquareTransposed, LeadingDimension;
    "wrong-weight":
        ConstantLayerIndex as "LayerIndexStuck",
        KeyWeightForValues,
        SharedNormWeight as "OneNormWeightForBoth",
        WronglyTiedOutput as "HeadTiedByMistake";
    "dequantization": InterleavedNibbles as "NibblesSideBySide", ZeroPointSeven;
    "tail-dropped": MissingLastTile as "LastTileForgotten", MissingLastTerm as "LoopOneShort";
    "unwritten-output": GridTooSmall, LastRowSkipped, LastHeadSkipped;
    "norm-epsilon": EpsilonTooSmall, EpsilonTooLarge;
    "norm-offset": OnePlusWeight;
    "op-skipped": MissingQkNorm as "QkNormForgotten", MissingFinalNorm as "FinalNormForgotten";
    "output-scale":
        AlphaNotOne,
        GateScaledOnePercent as "OnePercent",
        NormCountOffByOne as "NormOverOneFewer",
        EmbeddingScaled;
    "gqa-mapping": HeadsModulo;
    "attention-scale": ScaleByWidth, PerturbedAttentionScale as "ScaleSlightlyOff", OneHeadUnscaled;
    "attention-mask": NoMask, MaskIgnoresCache, MaskOneTooWide, SpuriousSlidingWindow as "Window";
    "kv-cache": WritesAtSlotZero, WritesOneSlotEarly, CacheClearedEachCall;
    "softmax": UnnormalizedSoftmax as "SumForgotten", OneWarpOfKeys;
    "gate-up-swapped": GateAndUpSwapped;
    "activation": Gelu, Relu;
    "residual": MissingResidual as "ResidualForgotten", ResidualTwice, ResidualFromNormed;
    "precision": AnglesInBf16;
    "non-finite": Overflow;
    // llama-parity has no fault hypothesis for the remaining faults.
    "norm-kind": LayerNormForRms;
    "unknown":
        MeanAbsoluteNorm,
        BiasTwice,
        OutputOffByOne,
        NegatedRopeAngle as "TurnsBackwards",
        ScoresCapped,
        DistancePenalty,
        SigmoidSignFlipped,
        ActivationClamped,
        FourBitActivations;
}

/// The forward calls that a fault affects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallScope {
    All,
    Decode,
    Prefill,
}

#[derive(Clone, Copy, Debug)]
pub struct InjectedFault {
    pub fault: Fault,
    /// The first and last affected layer. `None` affects all layers, and the ops outside them.
    pub layers: Option<(usize, usize)>,
    pub calls: CallScope,
}

impl InjectedFault {
    /// Returns whether the fault affects `layer` in a forward call of `token_count` tokens.
    pub fn is_active(&self, layer: Option<usize>, token_count: usize) -> bool {
        let affects_layer =
            self.layers.is_none_or(|(first, last)| layer.is_some_and(|layer| (first..=last).contains(&layer)));
        let affects_call = match self.calls {
            CallScope::All => true,
            CallScope::Decode => token_count == 1,
            CallScope::Prefill => token_count != 1,
        };
        affects_layer && affects_call
    }
}
