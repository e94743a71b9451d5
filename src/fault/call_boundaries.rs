//! How a sequence was divided into forward calls. A correct op does not depend on this, and many faults do.

use std::ops::Range;

/// The position after the last token of each forward call of one sequence, in ascending order.
#[derive(Clone, Copy, Debug)]
pub struct CallBoundaries<'a>(pub &'a [usize]);

impl CallBoundaries<'_> {
    /// Returns the position after the last call that has several tokens, or else after the first call.
    pub fn find_prefill_end(self) -> usize {
        self.0.array_windows().rfind(|[start, end]| end - start > 1).map_or(self.0[0], |&[_, end]| end)
    }

    /// Returns the positions of the call that contains `position`.
    pub fn find_call(self, position: usize) -> Range<usize> {
        let index = self.0.partition_point(|&end| end <= position);
        let start = index.checked_sub(1).map_or(0, |previous| self.0[previous]);
        start..self.0.get(index).copied().unwrap_or(position + 1)
    }
}
