//! The typed result of a diagnosis. `report/` turns it into text.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::fault::{Cause, Fault, FaultKind, PositionScope};
use crate::graph::{Graph, Node, NodeId};
use crate::replay::RowError;
use crate::trace::{Checkpoint, CheckpointKind, Position, Token};

/// Why a checkpoint has a local error.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum FaultExplanation {
    /// A fault hypothesis reduces the error to rounding noise.
    Hypothesis {
        fault: Box<FaultDescription>,
        /// Hypotheses with other causes that give the same values on these rows.
        equivalents: Vec<FaultDescription>,
    },
    /// The first failing row is not finite, and its inputs are.
    NonFinite { nan_count: usize, infinite_count: usize, value_count: usize, overflow: Option<F16Overflow> },
    /// The embedding is that of another token than the trace lists.
    WrongEmbedding { embedded_token: Token, listed_token: Token },
    /// The row is correct except for columns that are zero.
    ZeroOutput { columns: ColumnSet },
    /// The row is correct except for columns that keep the output of an earlier op.
    StaleOutput { columns: ColumnSet },
    /// The recorded values are those of another checkpoint.
    DuplicateCheckpoint { other: Checkpoint },
    /// No hypothesis fits, or those in `tied_hypotheses` fit equally well and have different causes.
    Unexplained { tied_hypotheses: Vec<FaultDescription>, pattern: ErrorPattern },
}

/// A fault kind, with the context that describing it requires.
#[derive(Clone, Debug, Serialize)]
pub struct FaultDescription {
    #[serde(flatten)]
    pub kind: FaultKind,
    /// The kinds of the faulty nodes.
    pub checkpoint_kinds: BTreeSet<CheckpointKind>,
    /// The correct form of the first faulty node.
    #[serde(skip)]
    pub correct_node: Node,
}

/// A value of the f64 replay that exceeds the range of f16.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
pub enum F16Overflow {
    Output { checkpoint: Checkpoint, magnitude: f64 },
    SumOfSquares { checkpoint: Checkpoint, magnitude: f64 },
}

/// Some columns of a row.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ColumnSet {
    All,
    /// Different columns in each row.
    Varying,
    Heads(Vec<usize>),
    Columns(Vec<usize>),
}

/// The shape of an error that has no known cause.
#[derive(Clone, Debug, Serialize)]
pub struct ErrorPattern {
    pub location: ErrorLocation,
    /// The median ratio of recorded to replayed RMS, unless it is close to 1.
    pub rms_ratio: Option<f64>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ErrorLocation {
    EntireRow,
    Heads(Vec<usize>),
    Columns(Vec<usize>),
}

/// The layers, positions and heads that have a fault.
#[derive(Clone, Debug, Serialize)]
pub struct FaultScope {
    /// `None` if the fault is outside the layers, or cannot be attributed to any.
    pub layers: Option<LayerScope>,
    pub positions: PositionScope,
    /// `None` for all heads.
    pub heads: Option<Vec<usize>>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum LayerScope {
    /// All layers, of which there are this many.
    All(usize),
    /// Several layers, and it was ruled out in none.
    AllObservable,
    /// This layer. It was neither detected nor ruled out in any other.
    AtLeast(usize),
    /// Several layers from this one, and it was ruled out only in earlier ones.
    From(usize),
    Layers(Vec<usize>),
}

/// The numbers behind a diagnosis.
#[derive(Clone, Debug)]
pub struct LocalErrorEvidence {
    /// The failing row with the highest ratio of error to tolerance, and its position.
    pub row: RowError,
    pub position: Position,
    /// The recorded checkpoints that the row was replayed from. It is empty if the replay started from the tokens.
    pub replay_inputs: Vec<Checkpoint>,
    /// The maximum relative local error of the affected rows with the hypothesis applied.
    pub residual_error: Option<f64>,
}

/// The ops that may have a fault, where the trace is too sparse to identify one.
#[derive(Clone, Debug)]
pub struct SuspectRange {
    pub first: Checkpoint,
    pub last: Checkpoint,
    pub layers: Vec<usize>,
}

impl FaultExplanation {
    pub fn get_cause(&self) -> Cause {
        match self {
            Self::Hypothesis { fault, .. } => fault.kind.get_cause(),
            Self::NonFinite { .. } => Cause::NonFinite,
            Self::WrongEmbedding { .. } => Cause::Tokens,
            Self::ZeroOutput { .. } | Self::StaleOutput { .. } => Cause::UnwrittenOutput,
            Self::DuplicateCheckpoint { .. } => Cause::StaleBuffer,
            Self::Unexplained { .. } => Cause::Unknown,
        }
    }
}

impl FaultDescription {
    /// Describes `fault` as present in `faulty_nodes`.
    pub(super) fn new(graph: &Graph, fault: &Fault, faulty_nodes: &[NodeId]) -> Self {
        Self {
            kind: fault.kind.clone(),
            checkpoint_kinds: faulty_nodes.iter().map(|&node_id| graph.get_kind(node_id)).collect(),
            correct_node: graph.nodes[fault.nodes[0]].clone(),
        }
    }

    /// Describes each of `faults` as present in its own nodes.
    pub(super) fn from_faults(graph: &Graph, faults: &[Fault]) -> Vec<Self> {
        faults.iter().map(|fault| Self::new(graph, fault, &fault.nodes)).collect()
    }
}

impl LayerScope {
    /// Summarizes the `affected` layers, in ascending order, against those in which the fault was ruled out.
    pub(super) fn from_layers(affected: &[usize], unaffected: &[usize], layer_count: usize) -> Option<Self> {
        Some(match *affected {
            [] => return None,
            [_, _, ..] if affected.len() == layer_count => Self::All(layer_count),
            [_, _, ..] if unaffected.is_empty() => Self::AllObservable,
            [first] if unaffected.is_empty() && first + 1 < layer_count => Self::AtLeast(first),
            [first, _, ..] if unaffected.iter().all(|&layer| layer < first) => Self::From(first),
            _ => Self::Layers(affected.into()),
        })
    }
}
