//! Checkpoint names: their parsing, formatting and order.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use strum::{EnumIter, EnumString, IntoStaticStr};

/// The name of an activation tensor of the forward pass.
///
/// Names sort in the evaluation order of a standard decoder, with custom stages last in their layer. A model's graph
/// may evaluate them in a different order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "harness", derive(schemars::JsonSchema), schemars(with = "String"))]
pub enum Checkpoint {
    Embedding,
    Layer(u32, Stage),
    OutputNorm,
    Logits,
}

/// A checkpoint's name without its layer index, such as `attn_q` or `logits`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CheckpointKind(Checkpoint);

/// The part of a checkpoint's name that follows `blk.L.`. Parsing and iteration cover the standard stages only.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, EnumIter, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Stage {
    AttnNorm,
    AttnQ,
    AttnK,
    AttnV,
    AttnQNorm,
    AttnKNorm,
    QRope,
    KRope,
    KCache,
    VCache,
    AttnProbs,
    Attn,
    AttnOutput,
    AttnPostNorm,
    FfnInp,
    FfnNorm,
    FfnRouter,
    FfnRouting,
    FfnGate,
    FfnUp,
    FfnAct,
    FfnDown,
    FfnPostNorm,
    Out,
    /// A name that a graph defines. See [`Stage::from_graph_name`].
    #[strum(disabled)]
    Custom(&'static str),
}

impl Stage {
    /// The stages that are recorded only when selected by name.
    pub const OPT_IN: [Self; 3] = [Self::AttnProbs, Self::KCache, Self::VCache];

    /// Returns the standard stage named `name`, or a custom stage if there is none.
    ///
    /// Custom names are interned and never freed, so `name` must come from a graph and not from a trace.
    pub fn from_graph_name(name: &str) -> Self {
        static CUSTOM_NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        name.parse().unwrap_or_else(|_| {
            let mut names = CUSTOM_NAMES.lock().unwrap_or_else(PoisonError::into_inner);
            let interned = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
            names.insert(interned);
            Self::Custom(interned)
        })
    }

    pub fn get_name(self) -> &'static str {
        if let Self::Custom(name) = self { name } else { self.into() }
    }
}

impl Serialize for Stage {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.get_name())
    }
}

impl<'de> Deserialize<'de> for Stage {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(|name| Self::from_graph_name(&name))
    }
}

impl fmt::Display for CheckpointKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Checkpoint::Layer(_, stage) => f.pad(stage.get_name()),
            checkpoint => checkpoint.fmt(f),
        }
    }
}

impl Serialize for CheckpointKind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Checkpoint {
    pub fn get_layer(self) -> Option<u32> {
        match self {
            Self::Layer(layer, _) => Some(layer),
            _ => None,
        }
    }

    pub fn get_kind(self) -> CheckpointKind {
        CheckpointKind(self.with_layer(0))
    }

    /// Returns whether this is a graph-defined name rather than a standard one.
    pub fn is_custom(self) -> bool {
        matches!(self, Self::Layer(_, Stage::Custom(_)))
    }

    /// Returns the same stage in `layer`. A checkpoint outside the layers is returned unchanged.
    pub fn with_layer(self, layer: u32) -> Self {
        self.get_stage().map_or(self, |stage| Self::Layer(layer, stage))
    }

    /// Returns whether this is the output of a layer, or is outside the layers.
    pub fn is_layer_boundary(self) -> bool {
        self.get_stage().is_none_or(|stage| stage == Stage::Out)
    }

    pub fn get_stage(self) -> Option<Stage> {
        match self {
            Self::Layer(_, stage) => Some(stage),
            _ => None,
        }
    }

    /// Returns whether the row length grows with the position, as it does for attention probabilities.
    pub fn is_ragged(self) -> bool {
        self.get_stage() == Some(Stage::AttnProbs)
    }

    /// Maps a llama.cpp node name to a checkpoint. Returns `None` for unknown names, and for ambiguous ones such as
    /// `Qcur-0`, which llama.cpp assigns to several nodes.
    fn from_llama_cpp_name(name: &str) -> Option<Self> {
        match name {
            "embd" | "inp_embd" => return Some(Self::Embedding),
            "result_norm" => return Some(Self::OutputNorm),
            "result_output" => return Some(Self::Logits),
            _ => {}
        }
        let (stem, layer) = name.rsplit_once('-')?;
        let stage = match stem {
            "l_out" => Stage::Out,
            "kqv_out" => Stage::Attn,
            "Qcur_normed" => Stage::AttnQNorm,
            "Kcur_normed" => Stage::AttnKNorm,
            "ffn_swiglu" | "ffn_geglu" | "ffn_gate_par" => Stage::FfnAct,
            "attn_norm" | "ffn_inp" | "ffn_norm" | "ffn_gate" | "ffn_up" => stem.parse().ok()?,
            _ => return None,
        };
        Some(Self::Layer(layer.parse().ok()?, stage))
    }
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Embedding => f.pad("embedding"),
            Self::Layer(layer, stage) => f.pad(&format!("blk.{layer}.{}", stage.get_name())),
            Self::OutputNorm => f.pad("output_norm"),
            Self::Logits => f.pad("logits"),
        }
    }
}

impl FromStr for Checkpoint {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let parse_layer_checkpoint = || {
            let (layer, stage) = name.strip_prefix("blk.")?.split_once('.')?;
            Some(Self::Layer(layer.parse().ok()?, stage.parse().ok()?))
        };
        match name {
            "embedding" => Ok(Self::Embedding),
            "output_norm" => Ok(Self::OutputNorm),
            "logits" => Ok(Self::Logits),
            _ => parse_layer_checkpoint().or_else(|| Self::from_llama_cpp_name(name)).ok_or_else(|| {
                format!("{name:?} is not a checkpoint; expected a name such as embedding, blk.0.attn_q or logits")
            }),
        }
    }
}

impl Serialize for Checkpoint {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
