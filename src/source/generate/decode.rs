//! The autoregressive decoding loop.

use std::ops::ControlFlow;

use anyhow::{Result, ensure};

use super::Sampler;
use crate::engine::{Engine, LogitRows};
use crate::source::Probe;
use crate::trace::{Position, Token};

/// Feeds `prompt` as sequence `seq`, and then each sampled token, until `max_token_count` tokens have been sampled or
/// `on_token` returns `Break`.
pub fn generate_tokens(
    engine: &mut dyn Engine,
    seq: u32,
    prompt: &[Token],
    sampler: &mut Sampler,
    max_token_count: usize,
    mut on_token: impl FnMut(Token) -> Result<ControlFlow<()>>,
) -> Result<()> {
    ensure!(!prompt.is_empty(), "the prompt has no tokens");
    let mut pending_input = Probe::default();
    pending_input.push_tokens(Position { seq, pos: 0 }, prompt);
    for pos in (prompt.len()..).take(max_token_count) {
        let mut logits = &[][..];
        for call in pending_input.batches.drain(..).flatten() {
            logits = engine.forward(&call, LogitRows::Last)?;
        }
        let token = sampler.sample(logits)?;
        if on_token(token)?.is_break() {
            break;
        }
        pending_input.push_tokens(Position { seq, pos }, &[token]);
    }
    Ok(())
}
