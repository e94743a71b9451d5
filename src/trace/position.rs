//! Token ids and their positions.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A token id.
pub type Token = u32;

/// A token's sequence id and its index in that sequence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "harness", derive(schemars::JsonSchema))]
pub struct Position {
    #[serde(default, skip_serializing_if = "is_zero")]
    pub seq: u32,
    #[serde(default)]
    pub pos: usize,
}

fn is_zero(seq: &u32) -> bool {
    *seq == 0
}

impl Position {
    /// Returns position `pos` of sequence 0.
    pub fn new(pos: usize) -> Self {
        Self { seq: 0, pos }
    }

    /// Returns the position `row_count` tokens later in the same sequence.
    pub fn plus(self, row_count: usize) -> Self {
        Self { pos: self.pos + row_count, ..self }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.seq {
            0 => write!(f, "position {}", self.pos),
            seq => write!(f, "position {} of sequence {seq}", self.pos),
        }
    }
}
