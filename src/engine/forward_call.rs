//! The arguments of a forward call.

use serde::{Deserialize, Serialize};

use crate::trace::{Position, Token};

/// The tokens of one forward call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForwardCall {
    pub start: Position,
    pub tokens: Vec<Token>,
}

impl ForwardCall {
    /// Returns the position after the last token.
    pub fn get_end(&self) -> Position {
        self.start.plus(self.tokens.len())
    }
}

/// The tokens of a forward call for which logits are computed. This is independent of the checkpoint selection, so that
/// recording cannot change which kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LogitRows {
    Last,
    Every,
}

impl LogitRows {
    /// Returns the number of leading tokens of `call` for which no logits are computed.
    pub fn count_skipped_rows(self, call: &ForwardCall) -> usize {
        match self {
            Self::Last => call.tokens.len() - 1,
            Self::Every => 0,
        }
    }
}
