//! Describes the layers, positions and heads that have a fault.

use crate::diagnosis::{FaultScope, LayerScope};
use crate::fault::PositionScope;
use crate::report::text::format_indices;

/// Returns `None` for a fault outside the layers at every position.
pub fn describe_scope(scope: &FaultScope) -> Option<String> {
    let parts = [
        scope.layers.as_ref().map(describe_layers),
        describe_positions(&scope.positions),
        scope.heads.as_ref().map(|heads| format_indices("head", heads)),
    ];
    parts.into_iter().flatten().reduce(|text, part| format!("{text}; {part}"))
}

fn describe_layers(layers: &LayerScope) -> String {
    match layers {
        LayerScope::All(2) => "both layers".into(),
        LayerScope::All(layer_count) => format!("all {layer_count} layers"),
        LayerScope::AllObservable => "every layer in which it is detectable".into(),
        LayerScope::AtLeast(layer) => format!("layer {layer}, and possibly later layers"),
        LayerScope::From(layer) => format!("layers {layer} and up"),
        LayerScope::Layers(layers) => format_indices("layer", layers),
    }
}

fn describe_positions(positions: &PositionScope) -> Option<String> {
    Some(match positions {
        PositionScope::All => return None,
        PositionScope::DecodeSteps => "decode steps only".into(),
        PositionScope::CallsLongerThan(1) => "prefill calls only".into(),
        PositionScope::CallsLongerThan(token_count) => format!("forward calls of more than {token_count} tokens"),
        PositionScope::CallsUpTo(token_count) => format!("forward calls of up to {token_count} tokens"),
        PositionScope::FirstCall => "the first forward call only".into(),
        PositionScope::LaterCalls => "every forward call after the first".into(),
        PositionScope::LaterPrefills => "prefill calls on a non-empty KV cache".into(),
        PositionScope::FromPosition(position) => format!("positions {position} and up"),
        PositionScope::PrefillTail(1) => "the last token of a prefill call".into(),
        PositionScope::PrefillTail(token_count) => format!("the last {token_count} tokens of a prefill call"),
        PositionScope::FromIndexInCall(index) => format!("rows {index} and up of a forward call"),
        PositionScope::Positions(positions) => format_indices("position", positions),
    })
}
