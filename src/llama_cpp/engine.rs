//! The [`Engine`] that runs llama.cpp in a child process.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::checkpoint_map::map_weights_to_checkpoints;
use super::process::ChildProcess;
use super::protocol::{LoadRequest, Request};
use super::{Build, Settings};
use crate::engine::{Engine, EngineConfig, ForwardCall, LogitRows};
use crate::graph::Model;
use crate::trace::Stage;

pub struct LlamaCpp {
    process: ChildProcess,
    logits: Vec<f32>,
}

impl LlamaCpp {
    /// Loads `model` with `build`, or with the pinned build if that is `None`. `timeout` applies to each request.
    pub fn open(
        model: &Model,
        build: Option<Build>,
        settings: Settings,
        config: EngineConfig,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        validate_extra_stages(&settings, &config)?;
        let request = LoadRequest {
            model_path: model.get_path().into(),
            build,
            settings,
            config: Some(config),
            weight_checkpoints: model.get_graph().map(map_weights_to_checkpoints).unwrap_or_default(),
        };
        Ok(Self { process: ChildProcess::spawn(&request, timeout)?, logits: Vec::new() })
    }
}

/// Checks that llama.cpp can record the stages that `--also` selects.
fn validate_extra_stages(settings: &Settings, config: &EngineConfig) -> Result<()> {
    let Some(recording) = &config.recording else { return Ok(()) };
    let stages = &recording.selection.extra_stages;
    let is_float_cache = ["f32", "f16", "bf16"].contains(&settings.cache_type.as_str());
    ensure!(
        is_float_cache || !(stages.contains(&Stage::KCache) || stages.contains(&Stage::VCache)),
        "cannot record a KV cache of type {}, which llama.cpp stores rotated; expected f32, f16 or bf16",
        settings.cache_type
    );
    ensure!(
        !(settings.flash_attention && stages.contains(&Stage::AttnProbs)),
        "flash attention never computes attn_probs; pass --flash-attn off to record them"
    );
    ensure!(
        config.sequence_count == 1 || !Stage::OPT_IN.iter().any(|stage| stages.contains(stage)),
        "llama.cpp cannot record --also with {} sequences in a batch, which share its KV cache",
        config.sequence_count
    );
    Ok(())
}

impl Engine for LlamaCpp {
    fn forward(&mut self, call: &ForwardCall, logit_rows: LogitRows) -> Result<&[f32]> {
        let reply = self.process.send_request(&Request::Forward { calls: vec![call.clone()], logit_rows })?;
        self.logits = bytemuck::pod_collect_to_vec(&reply);
        Ok(&self.logits)
    }

    fn forward_batch(&mut self, calls: &[ForwardCall]) -> Result<()> {
        self.process.send_request(&Request::Forward { calls: calls.into(), logit_rows: LogitRows::Every })?;
        Ok(())
    }
}
