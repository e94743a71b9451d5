//! The interface of the built-in engines and of llama.cpp.

use anyhow::Result;

use super::forward_call::{ForwardCall, LogitRows};

/// Evaluates a model.
pub trait Engine {
    /// Evaluates `call` and returns the logits of its last token. A call at position 0 starts a new sequence. Any other
    /// call must start at the end of the previous call of its sequence.
    fn forward(&mut self, call: &ForwardCall, logit_rows: LogitRows) -> Result<&[f32]>;

    /// Evaluates `calls`, which belong to different sequences, as one batch with logits for every token. The default
    /// implementation evaluates them sequentially.
    fn forward_batch(&mut self, calls: &[ForwardCall]) -> Result<()> {
        calls.iter().try_for_each(|call| self.forward(call, LogitRows::Every).map(drop))
    }

    /// Blocks until all previous forward calls have been written to the trace.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}
