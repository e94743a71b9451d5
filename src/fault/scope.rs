//! A fault with its scope: the nodes, positions and heads that have it.

use serde::Serialize;

use super::{CallBoundaries, FaultKind};
use crate::graph::NodeId;

#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: FaultKind,
    pub nodes: Vec<NodeId>,
    pub positions: PositionScope,
    /// The faulty heads, or `None` for all heads.
    pub heads: Option<Vec<usize>>,
}

impl Fault {
    /// A fault at every position and head of `nodes`.
    pub fn new(kind: FaultKind, nodes: Vec<NodeId>) -> Self {
        Self { kind, nodes, positions: PositionScope::All, heads: None }
    }

    /// Returns whether some positions or heads of its nodes are correct.
    pub fn is_partial(&self) -> bool {
        self.positions != PositionScope::All || self.heads.is_some()
    }
}

/// The token positions that have a fault. A prefill is a forward call of more than one token.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum PositionScope {
    All,
    DecodeSteps,
    /// Calls of more than this many tokens.
    CallsLongerThan(usize),
    /// Calls of at most this many tokens.
    CallsUpTo(usize),
    FirstCall,
    LaterCalls,
    /// Prefills after the first call.
    LaterPrefills,
    FromPosition(usize),
    /// This many last tokens of each prefill.
    PrefillTail(usize),
    /// Tokens at this index of their call, or later.
    FromIndexInCall(usize),
    Positions(Vec<usize>),
}

impl PositionScope {
    pub const PREFILLS: Self = Self::CallsLongerThan(1);

    pub fn contains(&self, position: usize, calls: CallBoundaries) -> bool {
        let call = calls.find_call(position);
        match self {
            Self::All => true,
            Self::DecodeSteps => call.len() == 1,
            Self::CallsLongerThan(token_count) => call.len() > *token_count,
            Self::CallsUpTo(token_count) => call.len() <= *token_count,
            Self::FirstCall => call.start == 0,
            Self::LaterCalls => call.start > 0,
            Self::LaterPrefills => call.start > 0 && call.len() > 1,
            Self::FromPosition(first) => position >= *first,
            Self::PrefillTail(token_count) => call.len() > 1 && call.end - position <= *token_count,
            Self::FromIndexInCall(index) => position - call.start >= *index,
            Self::Positions(positions) => positions.contains(&position),
        }
    }

    /// Returns whether it depends on how the tokens were divided into forward calls.
    pub fn depends_on_calls(&self) -> bool {
        !matches!(self, Self::All | Self::FromPosition(_) | Self::Positions(_))
    }

    /// Returns the narrowest type of forward call that contains all `positions`.
    pub fn find_enclosing(positions: &[usize], calls: CallBoundaries) -> Self {
        [Self::DecodeSteps, Self::LaterPrefills, Self::FirstCall, Self::LaterCalls, Self::PREFILLS]
            .into_iter()
            .find(|scope| positions.iter().all(|&position| scope.contains(position, calls)))
            .unwrap_or(Self::All)
    }

    /// Returns the simplest scope that contains all `affected` positions, and no `unaffected` position.
    pub fn find_separating(affected: &[usize], unaffected: &[usize], calls: CallBoundaries) -> Self {
        let find_longest_call =
            |positions: &[usize]| positions.iter().map(|&position| calls.find_call(position).len()).max().unwrap_or(1);
        let tail_length = affected.iter().map(|&position| calls.find_call(position).end - position).max();
        let first_index = affected.iter().map(|&position| position - calls.find_call(position).start).min();
        let scopes = [
            Self::All,
            Self::DecodeSteps,
            Self::LaterCalls,
            Self::PREFILLS,
            Self::FirstCall,
            Self::LaterPrefills,
            Self::CallsLongerThan(find_longest_call(unaffected)),
            Self::CallsUpTo(find_longest_call(affected)),
            Self::FromPosition(affected.first().copied().unwrap_or(0)),
            Self::PrefillTail(tail_length.unwrap_or(1)),
            Self::FromIndexInCall(first_index.unwrap_or(0)),
        ];
        let is_separating = |scope: &Self| {
            affected.iter().all(|&position| scope.contains(position, calls))
                && !unaffected.iter().any(|&position| scope.contains(position, calls))
        };
        scopes.into_iter().find(is_separating).unwrap_or_else(|| Self::Positions(affected.into()))
    }
}
