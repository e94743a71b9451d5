//! Checks what surrounds the forward pass: tokenizing, sampling and detokenizing.

use anyhow::Result;

use super::divergence::merge_divergence;
use super::{ComparisonInput, Diagnostics, Divergence, Explanation, Note, Side, TextFault, TokenText};
use crate::gguf::{Gguf, MetadataValue};
use crate::llama_cpp::Tokenizer;
use crate::numerics::statistics::is_majority;
use crate::numerics::tolerance::tokens::{
    MIN_REPEATED_SAMPLE_COUNT, MIN_REPEATED_TAIL_PROBABILITY, MIN_TAIL_PROBABILITY,
};
use crate::source::generate::encode_chat_prompt;
use crate::trace::{Checkpoint, Position, Record, Token, Trace};

/// Lists the consecutive tokens of a sequence from `start`.
pub fn list_tokens_from(trace: &Trace, start: Position) -> Vec<Token> {
    (0..).map_while(|offset| trace.get_tokens().get(&start.plus(offset)).copied()).collect()
}

/// Checks each side that chose its own tokens. `tokenizer` is the model's, if it has one.
pub fn check_text(
    input: &ComparisonInput,
    model: &Gguf,
    mut tokenizer: Option<&mut Tokenizer>,
    diagnostics: &mut Diagnostics,
) -> Result<Vec<Divergence>> {
    let vocabulary_size = model.get_embedding_table()?.row_count;
    let mut divergences = Vec::new();
    for side in Side::BOTH {
        let checker = TextChecker { trace: input.sides[side].trace, side, model, vocabulary_size };
        let doubled_bos = checker.find_doubled_bos();
        if input.sides[side].is_live {
            if input.sides.iter().all(|side| side.is_live)
                && let Some((_, token)) = doubled_bos
            {
                diagnostics.add_note(Note::DoubledBos { token });
            }
            continue;
        }
        let (prompt_fault, text_fault) = match tokenizer.as_deref_mut() {
            Some(tokenizer) => (checker.check_prompts(tokenizer)?, checker.check_detokenizer(tokenizer)?),
            None => (None, None),
        };
        let bos_fault = doubled_bos.map(|(position, token)| {
            checker.create_divergence(Checkpoint::Embedding, position, TextFault::DoubledBos { token })
        });
        let sampling_fault = checker.check_sampling(input.sides[side.get_opposite()].trace)?;
        for divergence in [bos_fault.or(prompt_fault), sampling_fault, text_fault].into_iter().flatten() {
            merge_divergence(&mut divergences, divergence);
        }
    }
    Ok(divergences)
}

struct TextChecker<'a> {
    trace: &'a Trace,
    side: Side,
    model: &'a Gguf,
    vocabulary_size: usize,
}

/// How likely a sampled token was.
struct SampleProbability {
    position: Position,
    token: Token,
    tail_probability: f64,
    likelier_token_count: usize,
}

impl TextChecker<'_> {
    fn create_divergence(&self, checkpoint: Checkpoint, position: Position, fault: TextFault) -> Divergence {
        Divergence::new(checkpoint, position, self.side, Explanation::Text(fault))
    }

    fn get_bos(&self) -> Option<Token> {
        let MetadataValue::Int(token) = self.model.get_metadata("tokenizer.ggml.bos_token_id")? else { return None };
        token.try_into().ok()
    }

    fn is_in_vocabulary(&self, token: Token) -> bool {
        (token as usize) < self.vocabulary_size
    }

    /// Returns the position of the second BOS of a sequence that starts with two, and that token.
    fn find_doubled_bos(&self) -> Option<(Position, Token)> {
        let bos = self.get_bos()?;
        let tokens = self.trace.get_tokens();
        let is_bos = |position| tokens.get(&position) == Some(&bos);
        let start = tokens.keys().find(|&&start| start.pos == 0 && is_bos(start) && is_bos(start.plus(1)))?;
        Some((start.plus(1), bos))
    }

    /// Finds the first token that differs from llama.cpp's tokenization of the recorded prompt.
    fn check_prompts(&self, tokenizer: &mut Tokenizer) -> Result<Option<Divergence>> {
        for (start, text) in self.trace.get_prompts() {
            let fed = list_tokens_from(self.trace, *start);
            let without_special = tokenizer.encode(text, false)?;
            // A prompt that contains its own BOS, or that continues a sequence, gets no other.
            let needs_special = start.pos == 0 && without_special.first().copied() != self.get_bos();
            let expected = if needs_special { tokenizer.encode(text, true)? } else { without_special };
            let Some(index) = (0..expected.len()).find(|&index| fed.get(index) != Some(&expected[index])) else {
                continue;
            };
            let has_chat_template = start.pos == 0
                && encode_chat_prompt(self.model, tokenizer, None, text)
                    .is_ok_and(|templated| fed.starts_with(&templated));
            if fed.is_empty() || has_chat_template {
                continue;
            }
            let mut decode_token = |token: Token| {
                let text = self.is_in_vocabulary(token).then(|| tokenizer.decode(&[token])).transpose()?;
                anyhow::Ok(TokenText { token, text })
            };
            let fault = TextFault::PromptMismatch {
                found: fed.get(index).copied().map(&mut decode_token).transpose()?,
                expected: decode_token(expected[index])?,
                is_bos_missing: index == 0 && Some(expected[0]) == self.get_bos(),
            };
            return Ok(Some(self.create_divergence(Checkpoint::Embedding, start.plus(index), fault)));
        }
        Ok(None)
    }

    /// Finds the first sampled token that is invalid or improbable. Where this side has no complete logits, it uses those of
    /// `other_trace`.
    fn check_sampling(&self, other_trace: &Trace) -> Result<Option<Divergence>> {
        let unused_tokens = self.model.list_unused_tokens();
        let mut readers = [self.trace, other_trace].map(|trace| trace.rows(Checkpoint::Logits));
        let mut samples = Vec::new();
        for (&position, sample) in self.trace.get_samples() {
            let token = sample.token;
            let report_fault = |fault| Ok(Some(self.create_divergence(Checkpoint::Logits, position, fault)));
            if !self.is_in_vocabulary(token) {
                return report_fault(TextFault::SampledOutsideVocabulary {
                    token,
                    vocabulary_size: self.vocabulary_size,
                });
            } else if unused_tokens.contains(&token) {
                return report_fault(TextFault::SampledUnusedToken { token });
            }
            let has_logit = |record: &Record| record.is_complete() && (token as usize) < record.value_count;
            let Some(reader) = readers.iter_mut().find(|reader| reader.find_record(position).is_some_and(has_logit))
            else {
                continue;
            };
            let logits = reader.get(position)?;
            let sampled_logit = logits[token as usize];
            let max_logit = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let sum_weights_up_to = |bound: f32| -> f64 {
                logits.iter().filter(|&&logit| logit <= bound).map(|&logit| f64::from(logit - max_logit).exp()).sum()
            };
            samples.push(SampleProbability {
                position,
                token,
                tail_probability: sum_weights_up_to(sampled_logit) / sum_weights_up_to(max_logit),
                likelier_token_count: logits.iter().filter(|&&logit| logit > sampled_logit).count(),
            });
        }
        let unlikely_count =
            samples.iter().filter(|sample| sample.tail_probability < MIN_REPEATED_TAIL_PROBABILITY).count();
        let is_repeated = samples.len() >= MIN_REPEATED_SAMPLE_COUNT && is_majority(unlikely_count, samples.len());
        let min_probability = if is_repeated { MIN_REPEATED_TAIL_PROBABILITY } else { MIN_TAIL_PROBABILITY };
        let improbable = samples.into_iter().find(|sample| sample.tail_probability < min_probability);
        Ok(improbable.map(|SampleProbability { position, token, tail_probability, likelier_token_count }| {
            let fault = TextFault::SampledImprobableToken { token, likelier_token_count, tail_probability };
            self.create_divergence(Checkpoint::Logits, position, fault)
        }))
    }

    /// Finds the first recorded text that is not that of its token.
    fn check_detokenizer(&self, tokenizer: &mut Tokenizer) -> Result<Option<Divergence>> {
        // An engine may buffer bytes, to complete a character or to match a stop sequence.
        let mut pending_bytes = Vec::new();
        let mut previous_position = None::<Position>;
        for (&position, sample) in
            self.trace.get_samples().iter().filter(|(_, sample)| self.is_in_vocabulary(sample.token))
        {
            let Some(text) = &sample.text else { continue };
            let is_first = previous_position.replace(position).is_none_or(|previous| previous.plus(1) != position);
            if is_first {
                pending_bytes.clear();
            }
            let piece = tokenizer.get_piece(sample.token)?;
            if !(text.is_empty() && self.model.is_control_token(sample.token)) {
                pending_bytes.extend(&piece.bytes);
            }
            let is_partial_character = str::from_utf8(&pending_bytes).is_err() || str::from_utf8(&piece.bytes).is_err();
            // SentencePiece drops the leading space of a text.
            let skipped_count =
                usize::from(is_first && pending_bytes.starts_with(b" ") && !text.starts_with(' ') && !text.is_empty());
            if pending_bytes[skipped_count..].starts_with(text.as_bytes()) {
                pending_bytes.drain(..skipped_count + text.len());
            } else if is_partial_character && text.contains(char::REPLACEMENT_CHARACTER) {
                pending_bytes.clear();
            } else {
                let fault = TextFault::WrongText {
                    token: sample.token,
                    found: text.clone(),
                    expected: String::from_utf8_lossy(&piece.bytes).into_owned(),
                    is_undecoded: text.contains(['Ġ', 'Ċ', '▁']),
                };
                return Ok(Some(self.create_divergence(Checkpoint::Logits, position, fault)));
            }
        }
        Ok(None)
    }
}
