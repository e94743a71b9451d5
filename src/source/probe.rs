//! A probe: the input tokens of a run, divided into forward calls.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::iter;

use anyhow::{Result, ensure};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::engine::{EngineConfig, ForwardCall};
use crate::graph::Model;
use crate::llama_cpp::Tokenizer;
use crate::trace::{Position, Token, Trace};

/// An odd length above 32 leaves a partial tile in any tiled kernel.
const FIRST_PREFILL_LENGTH: usize = 37;
/// A length of 9 or more selects the batched kernels, here on a non-empty KV cache.
const SECOND_PREFILL_LENGTH: usize = 11;
/// Decode steps, of one token each, use separate kernels.
const DECODE_STEP_COUNT: usize = 4;
const DEFAULT_TOKEN_COUNT: usize = FIRST_PREFILL_LENGTH + SECOND_PREFILL_LENGTH + DECODE_STEP_COUNT;

/// The text that extends a prompt to the length of the probe. Stored baselines depend on it.
const FILLER_TEXT: &str = "The ferry left the harbour at seven, twenty minutes late, with 43 passengers and a crate of lemons. \
    By the time it cleared the lighthouse the fog had lifted, and the captain, who had made this crossing every day for \
    nineteen years, could see the whole coast from the river mouth to the cliffs.";

/// Lengths on both sides of each batch size at which engines switch kernels, then decode steps and a prefill beyond
/// position 512.
const THOROUGH_CALL_LENGTHS: [usize; 16] = [33, 1, 1, 1, 1, 2, 8, 9, 17, 65, 512, 1, 1, 1, 1, 9];
/// The call lengths of sequences 0 and 1 in the final batches. Sequence 1 has its first prefill, a prefill on a non-empty
/// KV cache, and decode steps.
const TWO_SEQUENCE_CALL_LENGTHS: [[usize; 2]; 6] = [[7, 12], [5, 6], [1, 1], [1, 1], [1, 1], [1, 1]];

/// The longest context boundary that the thorough probe crosses. A longer probe would run for hours.
const MAX_BOUNDARY_LENGTH: usize = 1 << 14;

/// Selects the code paths that a probe exercises. It displays as the value of `--probe`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ProbeKind {
    /// 52 tokens: two prefills and four decode steps
    #[default]
    Default,
    /// About 700 tokens: forward calls of 1 to 512 tokens, positions beyond 512 and beyond a sliding window or original
    /// context length, and batches of two sequences
    Thorough,
}

/// Forward calls with fixed tokens (teacher forcing), so that no engine's output affects a later input.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Probe {
    /// Each batch has one forward call per sequence.
    pub batches: Vec<Vec<ForwardCall>>,
}

impl Probe {
    /// Longer inputs are split into several forward calls, which bounds the memory of one.
    pub const MAX_CALL_LENGTH: usize = 512;

    /// Creates a probe that starts with `prompt` and continues with filler tokens. These are seeded random ids for a model
    /// with no tokenizer.
    pub fn from_model(model: &Model, tokenizer: &mut Tokenizer, prompt: Option<&str>, kind: ProbeKind) -> Result<Self> {
        let vocabulary_size = model.get_embedding_table()?.row_count as Token;
        if prompt.is_none() && !model.has_tokenizer() {
            let mut rng = ChaCha8Rng::seed_from_u64(0);
            let filler = iter::repeat_with(|| rng.random_range(0..vocabulary_size));
            return Ok(Self::from_prefixes(model, kind, [Vec::new(), Vec::new()], filler));
        }
        let filler = tokenizer.encode(FILLER_TEXT, false)?.into_iter().cycle();
        let prompt_tokens = tokenizer.encode(prompt.unwrap_or_default(), true)?;
        let special_tokens = tokenizer.encode("", true)?;
        Ok(Self::from_prefixes(model, kind, [prompt_tokens, special_tokens], filler))
    }

    /// Creates a probe whose sequences 0 and 1 start with `prefixes`. The default probe has only sequence 0.
    fn from_prefixes(
        model: &Model,
        kind: ProbeKind,
        prefixes: [Vec<Token>; 2],
        mut filler: impl Iterator<Item = Token>,
    ) -> Self {
        if kind == ProbeKind::Default {
            let [mut tokens, _] = prefixes;
            tokens.extend(filler.take(DEFAULT_TOKEN_COUNT.saturating_sub(tokens.len())));
            return Self::from_tokens(&tokens);
        }
        let min_length = prefixes[0].len().max(count_tokens_to_cross_boundaries(model));
        let extra_call_count =
            min_length.saturating_sub(THOROUGH_CALL_LENGTHS.iter().sum()).div_ceil(Self::MAX_CALL_LENGTH);
        let call_lengths =
            THOROUGH_CALL_LENGTHS.into_iter().chain(iter::repeat_n(Self::MAX_CALL_LENGTH, extra_call_count));
        let mut remaining_prefixes = prefixes.map(Vec::into_iter);
        let mut sequence_lengths = [0, 0];
        let mut create_call = |seq: usize, length: usize| {
            let start = Position { seq: seq as u32, pos: sequence_lengths[seq] };
            sequence_lengths[seq] += length;
            ForwardCall { start, tokens: remaining_prefixes[seq].by_ref().chain(&mut filler).take(length).collect() }
        };
        let mut batches: Vec<_> = call_lengths.map(|length| vec![create_call(0, length)]).collect();
        for [first_length, second_length] in TWO_SEQUENCE_CALL_LENGTHS {
            batches.push(vec![create_call(0, first_length), create_call(1, second_length)]);
        }
        Self { batches }
    }

    /// Creates a probe of exactly `tokens`, with the default probe's forward calls as far as their number allows.
    pub fn from_tokens(tokens: &[Token]) -> Self {
        let prefill_length = tokens.len() - DECODE_STEP_COUNT.min(tokens.len() / 3);
        let first_prefill_length = if prefill_length >= 2 * SECOND_PREFILL_LENGTH {
            // Rounds down to an odd length.
            (prefill_length - SECOND_PREFILL_LENGTH - 1) | 1
        } else {
            prefill_length
        };
        let prefill_ranges = [0..first_prefill_length, first_prefill_length..prefill_length];
        let decode_ranges = (prefill_length..tokens.len()).map(|index| index..index + 1);
        let mut probe = Self::default();
        for range in prefill_ranges.into_iter().chain(decode_ranges) {
            probe.push_tokens(Position::new(range.start), &tokens[range]);
        }
        probe
    }

    /// Reconstructs the probe of `trace`. Each sequence ends at its last record or before its first unknown token.
    pub fn from_trace(trace: &Trace) -> Result<Self> {
        let sequence_ends: BTreeMap<u32, Position> =
            trace.list_record_ends().into_iter().map(|end| (end.seq, end)).collect();
        let call_boundaries = trace.list_call_boundaries();
        let mut probe = Self::default();
        for (seq, sequence_end) in sequence_ends {
            let sequence_start = Position { seq, pos: 0 };
            let tokens: Vec<Token> = (0..sequence_end.pos)
                .map_while(|pos| trace.get_tokens().get(&Position { seq, pos }).copied())
                .collect();
            let mut call_start = 0;
            for boundary in call_boundaries.range(sequence_start..=sequence_end) {
                let call_end = boundary.pos.min(tokens.len());
                probe.push_tokens(sequence_start.plus(call_start), &tokens[call_start..call_end]);
                call_start = call_end;
            }
        }
        ensure!(
            !probe.batches.is_empty() || trace.iter_checkpoints().next().is_none(),
            "{} does not list its input tokens from position 0; add \"tokens\" to its header, with the records' \"seq\" if they have one, or pass --tokens or -p",
            trace.get_path().display()
        );
        Ok(probe)
    }

    /// Appends `tokens` as forward calls of at most [`Self::MAX_CALL_LENGTH`] tokens.
    pub fn push_tokens(&mut self, start: Position, tokens: &[Token]) {
        for (index, call_tokens) in tokens.chunks(Self::MAX_CALL_LENGTH).enumerate() {
            let call = ForwardCall { start: start.plus(index * Self::MAX_CALL_LENGTH), tokens: call_tokens.into() };
            self.batches.push(vec![call]);
        }
    }

    pub fn iter_calls(&self) -> impl Iterator<Item = &ForwardCall> {
        self.batches.iter().flatten()
    }

    fn index_tokens_by_position(&self) -> BTreeMap<Position, Token> {
        self.iter_calls()
            .flat_map(|call| call.tokens.iter().enumerate().map(|(index, &token)| (call.start.plus(index), token)))
            .collect()
    }

    pub fn count_tokens(&self) -> usize {
        self.iter_calls().map(|call| call.tokens.len()).sum()
    }

    /// Aligns a command's trace with this probe: supplies the tokens if the trace lists none, and renumbers its sequences if
    /// warm-up sequences precede the probe. Returns whether the trace has all the tokens, and records up to the last one.
    pub fn reconcile_trace(&self, trace: &mut Trace) -> bool {
        let expected_tokens = self.index_tokens_by_position();
        if trace.get_tokens().is_empty() {
            trace.assume_tokens(expected_tokens.clone());
        }
        if let Some(first_seq @ 1..) = self.find_first_sequence(&expected_tokens, trace) {
            trace.renumber_sequences_from(first_seq);
        }
        let record_ends = trace.list_record_ends();
        let is_recorded = |call: &ForwardCall| {
            record_ends.range(call.get_end()..).next().is_some_and(|end| end.seq == call.start.seq)
        };
        self.iter_calls().all(is_recorded)
            && expected_tokens.iter().all(|(position, token)| trace.get_tokens().get(position) == Some(token))
    }

    /// Returns the earliest sequence of `trace` that has the longest common prefix with the probe's sequence 0. The prefix
    /// must include the first forward call.
    fn find_first_sequence(&self, expected_tokens: &BTreeMap<Position, Token>, trace: &Trace) -> Option<u32> {
        let count_matching_tokens = |seq: u32| {
            let is_match = |&(position, token): &(&Position, &Token)| {
                position.seq == 0 && trace.get_tokens().get(&Position { seq, ..*position }) == Some(token)
            };
            expected_tokens.iter().take_while(is_match).count()
        };
        let first_call_length = self.iter_calls().next().map_or(1, |call| call.tokens.len());
        let sequences = trace.get_tokens().keys().filter(|position| position.pos == 0).map(|position| position.seq);
        sequences
            .filter(|&seq| count_matching_tokens(seq) >= first_call_length)
            .min_by_key(|&seq| Reverse(count_matching_tokens(seq)))
    }

    /// Returns the context length, batch size and sequence count that an engine requires for this probe.
    pub fn to_engine_config(&self) -> EngineConfig {
        let context_length = self.iter_calls().map(|call| call.get_end().pos).max().unwrap_or(1);
        let batch_sizes = self.batches.iter().map(|batch| batch.iter().map(|call| call.tokens.len()).sum());
        let sequence_count = self.batches.iter().map(Vec::len).max().unwrap_or(1);
        EngineConfig { sequence_count, ..EngineConfig::new(context_length, batch_sizes.max().unwrap_or(1)) }
    }
}

/// Returns the sequence length that exceeds each context boundary of `model` that the thorough probe can reach.
fn count_tokens_to_cross_boundaries(model: &Model) -> usize {
    let context_length = model.get_count("context_length").unwrap_or(0);
    let boundary_lengths = model.list_context_boundaries().into_iter().map(|(_, length)| length);
    let reachable_lengths = boundary_lengths.filter(|&length| length <= MAX_BOUNDARY_LENGTH && length < context_length);
    reachable_lengths.max().map_or(0, |length| length + 1)
}
