//! The limits of an engine, and the validation of forward calls against them.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::forward_call::ForwardCall;
use super::recording::RecordingConfig;

/// The sizes that an engine allocates for, and its optional trace.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EngineConfig {
    /// The maximum sequence length.
    pub context_length: usize,
    /// The maximum number of tokens in one batch.
    pub max_batch_size: usize,
    /// The number of KV cache slots. A sequence uses the slot `seq % sequence_count`.
    pub sequence_count: usize,
    pub recording: Option<RecordingConfig>,
}

impl EngineConfig {
    /// Creates a configuration with one cache slot and no recording.
    pub fn new(context_length: usize, max_batch_size: usize) -> Self {
        Self { context_length, max_batch_size, sequence_count: 1, recording: None }
    }

    /// Returns the KV cache slot of the sequence that `call` belongs to.
    pub fn get_slot(&self, call: &ForwardCall) -> usize {
        call.start.seq as usize % self.sequence_count
    }

    /// Checks the length, start position and token ids of `call`. `cache_length` is the token count of its cache slot.
    pub fn validate_call(&self, call: &ForwardCall, cache_length: usize, vocabulary_size: usize) -> Result<()> {
        ensure!(
            (1..=self.max_batch_size).contains(&call.tokens.len()),
            "a forward call must have 1 to {} tokens, found {}",
            self.max_batch_size,
            call.tokens.len()
        );
        ensure!(
            call.get_end().pos <= self.context_length,
            "sequence length {} exceeds the context length of {} tokens",
            call.get_end().pos,
            self.context_length
        );
        ensure!(
            [0, cache_length].contains(&call.start.pos),
            "a forward call must start at position 0 or at the cache length {cache_length}, found {}",
            call.start
        );
        match call.tokens.iter().find(|&&token| token as usize >= vocabulary_size) {
            Some(token) => bail!("token {token} is not in the model's vocabulary of {vocabulary_size} tokens"),
            None => Ok(()),
        }
    }
}
