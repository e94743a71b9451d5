//! The two orders of the values in a head of Q or K.

use serde::Serialize;

use crate::graph::Pairing;

/// A layout, and the permutation that converts the other layout to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum HeadLayout {
    /// RoPE's pairs are adjacent, as in a llama GGUF.
    Interleaved,
    /// RoPE's pairs are half a head apart, as in Hugging Face's weights.
    Halves,
}

impl HeadLayout {
    /// The layout that `pairing` requires.
    pub fn from_pairing(pairing: Pairing) -> Self {
        if pairing == Pairing::Adjacent { Self::Interleaved } else { Self::Halves }
    }

    pub fn get_opposite(self) -> Self {
        if self == Self::Halves { Self::Interleaved } else { Self::Halves }
    }

    /// Converts `head` from the opposite layout to this one.
    pub fn permute_head<T: Copy>(self, head: &mut [T]) {
        let original = head.to_vec();
        let half = head.len() / 2;
        for interleaved_index in 0..head.len() {
            let halves_index = interleaved_index % 2 * half + interleaved_index / 2;
            match self {
                Self::Interleaved => head[interleaved_index] = original[halves_index],
                Self::Halves => head[halves_index] = original[interleaved_index],
            }
        }
    }
}
