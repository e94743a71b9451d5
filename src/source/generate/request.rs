//! Sizes and starts an engine for one prompt.

use anyhow::{Result, ensure};

use crate::engine::{Engine, EngineConfig};
use crate::graph::Model;
use crate::source::disk_space::check_disk_space;
use crate::source::{EngineSettings, LiveEngine, Probe, TraceOutput};
use crate::trace::{Position, Token};

pub struct GenerationRequest<'a> {
    model: &'a Model,
    pub prompt: Vec<Token>,
    /// The maximum number of tokens to sample. They fit in the model's context.
    pub max_token_count: usize,
}

impl<'a> GenerationRequest<'a> {
    /// Reduces `max_token_count` to the number of positions that the context has after `prompt`.
    pub fn new(model: &'a Model, prompt: Vec<Token>, max_token_count: usize) -> Result<Self> {
        let context_length = model.get_count("context_length").unwrap_or(usize::MAX);
        ensure!(
            prompt.len() < context_length,
            "the prompt has {} tokens, and must be shorter than the model's context length of {context_length}",
            prompt.len()
        );
        Ok(Self { model, max_token_count: max_token_count.min(context_length - prompt.len()), prompt })
    }

    /// Starts `engine` with the capacity for this request. It records a trace if there is an `output`.
    pub fn open_engine(
        &self,
        engine: &LiveEngine,
        settings: &EngineSettings,
        output: Option<TraceOutput>,
    ) -> Result<Box<dyn Engine>> {
        if let Some(output) = output {
            check_disk_space(self.model, &self.create_longest_probe(), output)?;
        }
        let context_length = self.prompt.len() + self.max_token_count;
        let batch_size = self.prompt.len().clamp(1, Probe::MAX_CALL_LENGTH);
        engine.open_engine(self.model, settings, EngineConfig::new(context_length, batch_size), output)
    }

    /// Returns the forward calls of a run that does not stop early, with token 0 for each sampled token.
    fn create_longest_probe(&self) -> Probe {
        let mut probe = Probe::default();
        probe.push_tokens(Position::new(0), &self.prompt);
        for pos in (self.prompt.len()..).take(self.max_token_count) {
            probe.push_tokens(Position::new(pos), &[0]);
        }
        probe
    }
}
