//! The recording functions that an engine calls from host code.

use std::fmt::Display;
use std::panic::Location;

use anyhow::{Result, anyhow};

use super::registry::with_active_tap;
use crate::trace::{Element, Token};

/// Begins a forward call that evaluates `tokens`, starting at position `pos`. Position 0 begins a new sequence.
#[inline]
pub fn begin<T: Copy + TryInto<Token>>(pos: usize, tokens: &[T]) {
    with_active_tap(|tap| match tap.calls.begin_call(pos, tokens.len()) {
        Some(start) => Ok(tap.recorder.tokens(start, &convert_tokens(tokens)?)?),
        None => Ok(()),
    });
}

/// Records `values` as rows of `width` values. If there are fewer rows than tokens in the forward call, the rows belong
/// to its last tokens.
#[inline]
#[track_caller]
pub fn record<T: Element>(checkpoint: impl Display, width: usize, values: &[T]) {
    let origin = Location::caller();
    with_active_tap(|tap| match tap.prepare_record(checkpoint.to_string(), T::DTYPE, width, values.len(), origin)? {
        Some(info) => Ok(tap.recorder.write_record(&info, bytemuck::cast_slice(values))?),
        None => Ok(()),
    });
}

/// Ends the forward call. A trace whose last forward call has not ended is truncated.
#[inline]
pub fn end() {
    with_active_tap(|tap| match tap.calls.end_call()? {
        Some(call) => tap.write_end_mark(call.get_end()),
        None => Ok(()),
    });
}

/// Begins a new sequence, and records its prompt `text` and the engine's tokenization of it.
#[inline]
pub fn prompt<T: Copy + TryInto<Token>>(text: &str, tokens: &[T]) {
    with_active_tap(|tap| match tap.calls.begin_sequence() {
        Some(start) => Ok(tap.recorder.prompt(start, text, &convert_tokens(tokens)?)?),
        None => Ok(()),
    });
}

/// Records the `token` sampled after the last forward call, and its detokenized `text`.
#[inline]
pub fn sampled<T: Copy + TryInto<Token>>(token: T, text: Option<&str>) {
    with_active_tap(|tap| match tap.calls.get_last_call()? {
        Some(call) => Ok(tap.recorder.sampled(call.locate_last_rows(1), convert_token(token)?, text)?),
        None => Ok(()),
    });
}

/// Selects sequence `seq` for this thread's subsequent calls. It is needed only by an engine that batches or
/// interleaves sequences, or moves them between threads.
#[inline]
pub fn sequence(seq: u32) {
    with_active_tap(|tap| {
        tap.calls.select_sequence(seq);
        Ok(())
    });
}

fn convert_token(token: impl TryInto<Token>) -> Result<Token> {
    token.try_into().map_err(|_| anyhow!("a token id is outside the range 0 to {}", Token::MAX))
}

fn convert_tokens<T: Copy + TryInto<Token>>(tokens: &[T]) -> Result<Vec<Token>> {
    tokens.iter().copied().map(convert_token).collect()
}
