//! The input tokens that the user requests.

use anyhow::Result;

use super::{Probe, ProbeKind};
use crate::graph::Model;
use crate::llama_cpp::Tokenizer;
use crate::trace::Token;

/// `-p`, `--tokens` and `--probe`.
#[derive(Clone, Debug, Default)]
pub struct ProbeRequest {
    pub prompt: Option<String>,
    pub tokens: Option<Vec<Token>>,
    pub kind: ProbeKind,
}

impl ProbeRequest {
    pub fn create_probe(&self, model: &Model, tokenizer: &mut Tokenizer) -> Result<Probe> {
        match &self.tokens {
            Some(tokens) => Ok(Probe::from_tokens(tokens)),
            None => Probe::from_model(model, tokenizer, self.prompt.as_deref(), self.kind),
        }
    }

    /// Lists the tokens that the user gave, without any filler.
    pub fn list_given_tokens(&self, tokenizer: &mut Tokenizer) -> Result<Vec<Token>> {
        match (&self.tokens, &self.prompt) {
            (Some(tokens), _) => Ok(tokens.clone()),
            (None, Some(prompt)) => tokenizer.encode(prompt, true),
            (None, None) => Ok(Vec::new()),
        }
    }
}
