//! Tracks the current sequence and forward call of each thread.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use anyhow::{Context, Result};

use crate::trace::Position;

#[derive(Clone, Copy)]
pub struct TrackedCall {
    start: Position,
    pub token_count: usize,
    /// False once the `PARITY_CALLS` limit is reached.
    is_recorded: bool,
    is_open: bool,
}

impl TrackedCall {
    /// Returns the position after the last token.
    pub fn get_end(self) -> Position {
        self.start.plus(self.token_count)
    }

    /// Returns the position of the first of the last `row_count` rows.
    pub fn locate_last_rows(self, row_count: usize) -> Position {
        self.start.plus(self.token_count.saturating_sub(row_count))
    }
}

#[derive(Default)]
struct ThreadState {
    /// A prompt counts as a call with no tokens.
    last_call: Option<TrackedCall>,
    selected_seq: Option<u32>,
}

#[derive(Default)]
struct TrackerState {
    remaining_call_count: u64,
    next_seq: u32,
    /// The most recent call of any thread, which is the fallback for a thread without a call.
    latest_call: Option<TrackedCall>,
    threads: HashMap<ThreadId, ThreadState>,
    /// The last call of each explicitly selected sequence.
    last_call_by_seq: HashMap<u32, TrackedCall>,
}

impl TrackerState {
    fn get_current_thread(&mut self) -> &mut ThreadState {
        self.threads.entry(thread::current().id()).or_default()
    }

    /// Opens a call in the thread's selected sequence, or else in `continued_seq`, or else in a new sequence. Returns
    /// its start position if it is recorded.
    fn open_call(&mut self, continued_seq: Option<u32>, pos: usize, token_count: usize) -> Option<Position> {
        let selected_seq = self.get_current_thread().selected_seq;
        let seq = selected_seq.or(continued_seq).unwrap_or(self.next_seq);
        self.next_seq = self.next_seq.max(seq.saturating_add(1));
        let is_recorded = self.remaining_call_count > 0;
        let call = TrackedCall { start: Position { seq, pos }, token_count, is_recorded, is_open: true };
        self.get_current_thread().last_call = Some(call);
        if selected_seq.is_some() {
            self.last_call_by_seq.insert(seq, call);
        }
        is_recorded.then_some(call.start)
    }

    /// Returns `thread_call`, or else `latest_call`, if that call is recorded. Fails if there is neither.
    fn resolve_call(&self, thread_call: Option<TrackedCall>) -> Result<Option<TrackedCall>> {
        let call = thread_call.or(self.latest_call).context("no forward call has begun")?;
        Ok(call.is_recorded.then_some(call))
    }
}

/// Assigns sequence ids to forward calls. Its methods return `None` for a call that is not recorded.
pub struct CallTracker(Mutex<TrackerState>);

impl CallTracker {
    /// Creates a tracker that records the first `max_call_count` forward calls.
    pub fn new(max_call_count: u64) -> Self {
        Self(Mutex::new(TrackerState { remaining_call_count: max_call_count, ..TrackerState::default() }))
    }

    fn lock_state(&self) -> MutexGuard<'_, TrackerState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn select_sequence(&self, seq: u32) {
        let mut state = self.lock_state();
        let last_call = state.last_call_by_seq.get(&seq).copied();
        *state.get_current_thread() = ThreadState { last_call, selected_seq: Some(seq) };
    }

    pub fn begin_sequence(&self) -> Option<Position> {
        self.lock_state().open_call(None, 0, 0)
    }

    /// Begins a forward call and returns its start position. It continues the sequence of this thread's last call or of
    /// the latest call, preferring one that ends at `pos`. If neither does and `pos` is 0, it begins a new sequence.
    pub fn begin_call(&self, pos: usize, token_count: usize) -> Option<Position> {
        let mut state = self.lock_state();
        let thread_call = state.get_current_thread().last_call;
        let mut previous_call =
            [thread_call, state.latest_call].into_iter().flatten().find(|call| call.get_end().pos == pos);
        if previous_call.is_none() && pos > 0 {
            previous_call = thread_call.or(state.latest_call);
        }
        let start = state.open_call(previous_call.map(|call| call.start.seq), pos, token_count);
        state.latest_call = state.get_current_thread().last_call;
        state.remaining_call_count = state.remaining_call_count.saturating_sub(1);
        start
    }

    /// Returns the call that this thread's records belong to.
    pub fn get_open_call(&self) -> Result<Option<TrackedCall>> {
        let mut state = self.lock_state();
        let thread_call = state.get_current_thread().last_call.filter(|call| call.is_open && call.token_count > 0);
        state.resolve_call(thread_call)
    }

    /// Closes this thread's call, and returns the call that its records belonged to.
    pub fn end_call(&self) -> Result<Option<TrackedCall>> {
        let open_call = self.get_open_call();
        if let Some(call) = &mut self.lock_state().get_current_thread().last_call {
            call.is_open = false;
        }
        open_call
    }

    /// Returns the call whose logits this thread samples from, whether or not it has ended.
    pub fn get_last_call(&self) -> Result<Option<TrackedCall>> {
        let mut state = self.lock_state();
        let thread_call = state.get_current_thread().last_call.filter(|call| call.token_count > 0);
        state.resolve_call(thread_call)
    }
}
