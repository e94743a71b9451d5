//! Describes each fault kind.

use crate::diagnosis::FaultDescription;
use crate::fault::{
    CacheSlot, DequantizationFault, FaultKind, HeadLayout, KeySelectionFault, PositionFault, ScaleSource, WeightSource,
};
use crate::graph::{Activation, Op, Pairing};
use crate::report::text::format_list;

/// Formats a fitted parameter with three significant digits.
fn format_parameter(value: f64) -> String {
    let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    if rounded != 0.0 && !(1e-3..1e9).contains(&rounded.abs()) { format!("{rounded:e}") } else { rounded.to_string() }
}

/// Formats a factor with enough digits to show how it differs from 1.
fn format_factor(value: f64) -> String {
    /// Closer to 1 than this, three significant digits would show only one digit of the difference.
    const MIN_ROUNDED_DIFFERENCE: f64 = 0.05;
    if (value - 1.0).abs() < MIN_ROUNDED_DIFFERENCE { format!("{value:.5}") } else { format_parameter(value) }
}

/// Returns a sentence without its full stop.
pub fn describe_fault(fault: &FaultDescription) -> String {
    use FaultKind::*;
    let subject = format_list(&fault.checkpoint_kinds);
    let node = &fault.correct_node;
    let term_count = node.op.get_weight().map_or(0, |weight| weight.width);
    match (&fault.kind, &node.op) {
        (RopePairing, Op::Rope(rope)) => {
            let adjacent = "adjacent dimensions (2i with 2i+1)".to_owned();
            let halves = format!("halves (i with i+{})", rope.n_rot / 2);
            let [found, expected] =
                if rope.pairing == Pairing::Adjacent { [halves, adjacent] } else { [adjacent, halves] };
            format!("RoPE pairs {found}; this model pairs {expected}")
        }
        (RopeBase(base), Op::Rope(rope)) => {
            format!("RoPE's base is {}; the model's is {}", format_parameter(*base), rope.base)
        }
        (RopeDimensions(n_rot), Op::Rope(rope)) => {
            format!("RoPE rotates {n_rot} dimensions of each head; the model's n_rot is {}", rope.n_rot)
        }
        (NormEpsilon(found), Op::Norm { epsilon, .. }) => {
            format!("The norm's epsilon is {}; the model's is {epsilon:e}", format_parameter(*found))
        }
        (AttentionScale(scale), Op::Attention(attention) | Op::Probs(attention)) => format!(
            "Attention scores are scaled by {}, which is {} times the expected {}",
            format_parameter(*scale),
            format_factor(scale / attention.scale),
            format_parameter(attention.scale)
        ),
        (Activation(found), Op::Activation(expected)) => {
            format!("The activation is {}; this model uses {}", name_activation(*found), name_activation(*expected))
        }
        (SlidingWindow(window), Op::Attention(attention) | Op::Probs(attention)) => {
            let [found, expected] = [*window, attention.window]
                .map(|window| window.map_or("all earlier tokens".into(), |size| format!("the last {size} tokens")));
            format!("Attention covers {found}; in this layer the model's covers {expected}")
        }
        // These kinds apply only to the ops above.
        (
            RopePairing | RopeBase(_) | RopeDimensions(_) | NormEpsilon(_) | AttentionScale(_) | Activation(_)
            | SlidingWindow(_),
            _,
        ) => fault.kind.get_cause().to_string(),
        (RopeScale(divisor), _) => {
            format!("RoPE divides positions by {}, which this model does not", format_factor(*divisor))
        }
        (RopeFactorsIgnored, _) => "RoPE omits the model's frequency scaling".into(),
        (RopeShortFactors, _) => "RoPE uses rope_factors_short; a context this long requires rope_factors_long".into(),
        (RopeLlama3Scaling(factor), _) => {
            format!("RoPE applies Llama 3's scaling by {factor}, which this model does not")
        }
        (RopePositions(fault), _) => describe_position_fault(*fault),
        (RopePairLimit(0), _) => format!("RoPE is not applied to {subject}"),
        (RopePairLimit(pair_count), _) => format!("RoPE rotates only the first {pair_count} pairs of each head"),
        (RopeAnglePrecision(dtype, _), _) => format!("RoPE's angles are computed in {dtype}; they require f32"),
        (HeadPermutation { layout, .. }, _) => format!(
            "Each head of {subject} is {}, and RoPE's pairing does not compensate",
            if *layout == HeadLayout::Halves { "split into halves" } else { "interleaved" }
        ),
        (BiasMissing, _) => format!("The bias of {subject} is not added"),
        (SoftCapMissing, _) => format!("The soft cap of {subject} is not applied"),
        (PositionEmbeddingMissing, _) => "The learned position embeddings are not added".into(),
        (NormCentering, Op::Norm { is_centered: true, .. }) => {
            format!("The norm {subject} does not subtract the mean; this model uses LayerNorm")
        }
        (NormCentering, _) => format!("The norm {subject} subtracts the mean; this model uses RMS norm"),
        (WeightTransposed, _) => {
            format!("The weight of {subject} is read transposed, with the wrong leading dimension")
        }
        (WrongWeight { source, .. }, _) => match source {
            WeightSource::Layer(layer) => format!("Layer {layer}'s weight is used for {subject}"),
            WeightSource::LayerOffset(offset) => format!("The weight of layer L{offset:+} is used for {subject}"),
            WeightSource::Stage(stage) => format!("The weight of {} is used for {subject}", stage.get_name()),
            WeightSource::Embedding => {
                "The embedding table is used as the output head, though the model has output.weight".into()
            }
        },
        (Dequantization(fault), op) => {
            let weight_type = op.get_weight().map(|weight| weight.weight_type.to_string()).unwrap_or_default();
            format!("The {weight_type} weight of {subject} is read {}", describe_dequantization(*fault))
        }
        (PartialTileDropped(tile_size), _) => format!(
            "The sum in {subject} stops at the last complete tile of {tile_size}, after {} of its {term_count} terms",
            term_count / tile_size * tile_size
        ),
        (TruncatedSum(summed_count), _) => {
            format!("The sum in {subject} stops after {summed_count} of its {term_count} terms")
        }
        (UnwrittenColumns(columns), _) if columns.len() == node.width => format!("The output of {subject} is zero"),
        (UnwrittenColumns(columns), _) => {
            format!("Columns {} to {} of {subject} are zero", columns.start, columns.end - 1)
        }
        (EpsilonOutsideRoot, _) => "The norm's epsilon is added after the square root, instead of before".into(),
        (NormWeightOffset(offset), _) => {
            format!(
                "The norm multiplies by (w {} {}); this model uses w",
                if *offset < 0.0 { '-' } else { '+' },
                offset.abs()
            )
        }
        (NormWeightMissing, _) => format!("The weight of {subject} is all ones: it is not loaded, or not applied"),
        (NormalizationMissing, _) => format!("The weight of {subject} is applied, but the input is not normalized"),
        (NormSkipped, _) => format!("The norm {subject} is skipped"),
        (OutputScale(scale), _) => {
            format!("The output of {subject} is correct except for a factor of {}", format_factor(*scale))
        }
        (KvHeadsTiled, _) => "Query head h reads KV head h % kv_heads; expected h / (heads / kv_heads)".into(),
        (KvHeadZero, _) => "Every query head reads KV head 0".into(),
        (KeySelection(fault), _) => describe_key_selection(*fault),
        (KeysCachedBeforeRope, _) => "The cache contains the keys from before RoPE".into(),
        (KeysAndValuesSwapped, _) => "The key cache and the value cache are swapped".into(),
        (SoftmaxSumLimit(0), _) => "The softmax weights are not divided by their sum".into(),
        (SoftmaxSumLimit(count), _) => format!("The softmax sums only the first {count} weights"),
        (GateUpSwapped, _) => "The activation is applied to ffn_up, instead of ffn_gate".into(),
        (FewerExperts(count), _) => format!("Each token is routed to only {count} of its experts"),
        (RenormalizationMissing, _) => "The routing weights of the selected experts are not scaled to sum to 1".into(),
        (ResidualScale(0.0), _) => format!("The residual is not added in {subject}"),
        (ResidualScale(scale), _) => format!("The residual is added {scale} times in {subject}"),
        (ResidualAfterNorm, _) => format!("The residual of {subject} is taken after the norm, instead of before"),
        (OutputRounding(bit_count), _) => format!("The output of {subject} has only {bit_count} significant bits"),
    }
}

fn name_activation(activation: Activation) -> &'static str {
    match activation {
        Activation::Silu => "SiLU",
        Activation::Gelu => "GELU",
        Activation::QuickGelu => "quick GELU",
        Activation::Relu => "ReLU",
        Activation::Sigmoid => "sigmoid",
        Activation::Identity => "the identity",
    }
}

fn describe_position_fault(fault: PositionFault) -> String {
    match fault {
        PositionFault::Offset(offset) => format!("RoPE's positions are offset by {offset:+}"),
        PositionFault::RestartPerCall => "RoPE's positions restart from 0 in each forward call".into(),
        PositionFault::CallStart => {
            "RoPE rotates every token of a forward call by the position of its first token".into()
        }
        PositionFault::FrozenAfterPrefill(_) => "RoPE's position stops advancing after the prefill".into(),
        PositionFault::Modulo(modulus) => format!("RoPE's positions wrap around at {modulus}"),
    }
}

/// Returns a phrase that follows "is read".
pub fn describe_dequantization(fault: DequantizationFault) -> String {
    match fault {
        DequantizationFault::NibblesInterleaved => {
            "with the two nibbles of each byte as adjacent values; they belong half a block apart".into()
        }
        DequantizationFault::NibblesSwapped => "with the low and high nibbles swapped".into(),
        DequantizationFault::ZeroPoint(offset) => format!("with its zero point offset by {}", format_parameter(offset)),
        DequantizationFault::Unsigned => "as unsigned bytes".into(),
        DequantizationFault::MinimumIgnored => "without the minimum of each block".into(),
        DequantizationFault::MinimumNegated => "with the minimum of each block negated".into(),
        DequantizationFault::WrongScale(ScaleSource::FirstBlock) => {
            "with the first block's scale for the entire row".into()
        }
        DequantizationFault::WrongScale(ScaleSource::PreviousBlock) => {
            "with the previous block's scale for each block".into()
        }
        DequantizationFault::WrongScale(ScaleSource::NextBlock) => "with the next block's scale for each block".into(),
        DequantizationFault::F16Bf16Swapped => "with f16 and bf16 swapped".into(),
    }
}

fn describe_key_selection(fault: KeySelectionFault) -> String {
    match fault {
        KeySelectionFault::NoCausalMask => "There is no causal mask: tokens attend to later tokens".into(),
        KeySelectionFault::MaskOffset(offset) => format!("The causal mask is offset by {offset:+}"),
        KeySelectionFault::MaskIgnoresCache => {
            "The causal mask ignores the number of tokens already in the cache".into()
        }
        KeySelectionFault::KeyLimit(key_count) => format!("The softmax includes only the first {key_count} keys"),
        KeySelectionFault::PartialTileDropped(tile_size) => {
            format!("The softmax omits the keys after the last complete tile of {tile_size}")
        }
        KeySelectionFault::HistoryIgnored => "Attention ignores the keys of earlier forward calls".into(),
        KeySelectionFault::HistoryZeroed => "The cache contains zeros for earlier forward calls".into(),
        KeySelectionFault::WrongCacheSlot { slot, is_decode_only } => {
            let calls = if is_decode_only { "decode steps" } else { "forward calls after the first" };
            let destination = match slot {
                CacheSlot::Offset(offset) => format!("are written at a cache offset of {offset:+}"),
                CacheSlot::FromZero => "are written from cache slot 0".into(),
                CacheSlot::NotWritten => "are not written to the cache".into(),
            };
            format!("The keys and values of {calls} {destination}")
        }
    }
}
