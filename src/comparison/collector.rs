//! Obtains a trace from each source.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Error, Result, bail, ensure};
use strum::IntoEnumIterator;

use super::{Diagnostics, Note, Side, SideInput, Warning, check_trace_against_model};
use crate::graph::Model;
use crate::llama_cpp::Tokenizer;
use crate::numerics::tolerance::diff::FixedTolerance;
use crate::replay::token_recovery::recover_tokens;
use crate::source::{
    ENGINE_SYNTAX, EngineSettings, LiveEngine, Probe, ProbeKind, ProbeRequest, Source, TraceOutput, command,
    record_temporary_trace,
};
use crate::system::paths::is_standard_stream;
use crate::trace::{Checkpoint, Detail, Position, Selection, Stage, Trace};

/// What to compare, and how.
pub struct ComparisonRequest<'a> {
    /// The candidate and the reference.
    pub sources: [Source; 2],
    pub model: Option<&'a Model>,
    pub probe: ProbeRequest,
    pub selection: Selection,
    /// The injected fault and the working directory apply to the candidate only.
    pub settings: EngineSettings,
    pub fixed_tolerance: Option<FixedTolerance>,
    /// The number of times to run the candidate.
    pub run_count: usize,
    /// Whether the result includes the [`DiffDetails`](super::DiffDetails), which costs a second read of the traces.
    pub includes_diff_details: bool,
}

/// The traces of one run of one side.
pub struct SideTraces {
    pub trace: Trace,
    pub fused_trace: Option<Trace>,
    is_live: bool,
}

impl SideTraces {
    pub fn as_input(&self) -> SideInput<'_> {
        SideInput { trace: &self.trace, is_live: self.is_live, fused_trace: self.fused_trace.as_ref() }
    }
}

pub struct TraceCollector<'a> {
    request: &'a ComparisonRequest<'a>,
    pub tokenizer: Option<Tokenizer>,
    pub diagnostics: Diagnostics,
    /// The first failure of an engine that had already recorded something.
    pub engine_failure: Option<Error>,
}

impl<'a> TraceCollector<'a> {
    pub fn new(request: &'a ComparisonRequest<'a>) -> Self {
        let tokenizer = request.model.map(|model| Tokenizer::new(model));
        Self { request, tokenizer, diagnostics: Diagnostics::default(), engine_failure: None }
    }

    /// Returns the side to collect first, whose tokens the other side is fed. A stored trace has fixed tokens, a command may
    /// choose its own, and a live engine takes any.
    fn select_leading_side(&self) -> Side {
        let [candidate_priority, reference_priority] = self.request.sources.each_ref().map(|source| match source {
            Source::Trace(_) => 2,
            Source::Command(_) => 1,
            Source::Live(_) => 0,
        });
        if reference_priority > candidate_priority { Side::Reference } else { Side::Candidate }
    }

    /// Collects the candidate and the reference.
    pub fn collect_both_sides(&mut self) -> Result<[SideTraces; 2]> {
        let leading_side = self.select_leading_side();
        let first = self.collect_side(leading_side, None)?;
        let second = self.collect_side(leading_side.get_opposite(), Some(&first))?;
        Ok(if leading_side == Side::Candidate { [first, second] } else { [second, first] })
    }

    /// Runs the candidate again, on the same tokens as before.
    pub fn rerun_candidate(&mut self, reference: &SideTraces) -> Result<SideTraces> {
        self.collect_side(Side::Candidate, (self.select_leading_side() == Side::Reference).then_some(reference))
    }

    fn collect_side(&mut self, side: Side, leader: Option<&SideTraces>) -> Result<SideTraces> {
        // A live leader was fed the requested probe, which this side then is too.
        let leading_trace = leader.filter(|leader| !leader.is_live).map(|leader| &leader.trace);
        let trace = match &self.request.sources[side] {
            Source::Live(engine) => return self.run_live_engine(engine, side, leading_trace),
            Source::Command(command) => self.run_command(command, side, leading_trace)?,
            Source::Trace(path) => self.open_stored_trace(path)?,
        };
        Ok(SideTraces { trace, fused_trace: None, is_live: false })
    }

    /// Runs `record` into a temporary trace called `name`. If it fails after recording something, this returns that trace and
    /// keeps the failure.
    fn record_trace(
        &mut self,
        side: Side,
        name: &str,
        model: &Model,
        selection: &Selection,
        record: impl FnOnce(TraceOutput) -> Result<()>,
    ) -> Result<Trace> {
        let add_side = |error: Error| error.context(format!("the {side} failed"));
        let (trace, failure) = record_temporary_trace(name, model, selection, record).map_err(add_side)?;
        if self.engine_failure.is_none()
            && let Some(failure) = failure
        {
            self.diagnostics.add_warning(Warning::EngineFailed { side });
            self.engine_failure = Some(add_side(failure));
        }
        Ok(trace)
    }

    fn get_settings(&self, side: Side) -> EngineSettings {
        let settings = self.request.settings.clone();
        if side == Side::Candidate {
            settings
        } else {
            EngineSettings { fault: None, working_directory: None, ..settings }
        }
    }

    /// Returns the model, and the probe to feed: that of `leading_trace`, or else the requested one.
    fn create_probe(&mut self, leading_trace: Option<&Trace>) -> Result<(&'a Model, Probe)> {
        let (Some(model), Some(tokenizer)) = (self.request.model, &mut self.tokenizer) else {
            bail!("an engine needs a model to run: pass -m MODEL, or give two traces");
        };
        Ok((model, leading_trace.map_or_else(|| self.request.probe.create_probe(model, tokenizer), Probe::from_trace)?))
    }

    fn open_stored_trace(&mut self, path: &Path) -> Result<Trace> {
        ensure!(
            self.request.probe.kind == ProbeKind::Default,
            "--probe does not apply with a stored trace, whose own tokens are fed; record the trace with that probe"
        );
        let is_bare_word =
            !is_standard_stream(path) && !path.exists() && path.extension().is_none() && path.components().count() == 1;
        ensure!(!is_bare_word, "{} is neither a file nor an engine: cmd:COMMAND, {ENGINE_SYNTAX}", path.display());
        let custom_checkpoints = self.request.model.map(Model::list_custom_checkpoints).unwrap_or_default();
        self.validate_and_add_tokens(Trace::open_with_display_path(path, path, &custom_checkpoints)?)
    }

    /// Checks a user's trace against the model, and adds the tokens that it does not list.
    fn validate_and_add_tokens(&mut self, mut trace: Trace) -> Result<Trace> {
        let (Some(model), Some(tokenizer)) = (self.request.model, &mut self.tokenizer) else { return Ok(trace) };
        check_trace_against_model(&trace, model)?;
        let given_tokens = (0..).map(Position::new).zip(self.request.probe.list_given_tokens(tokenizer)?);
        for (position, given_token) in given_tokens.clone() {
            let listed_token = trace.get_tokens().get(&position).copied().unwrap_or(given_token);
            ensure!(
                listed_token == given_token,
                "{} was fed token {listed_token} at {position}, not {given_token}; omit -p and --tokens to use its own tokens",
                trace.get_path().display()
            );
        }
        trace.assume_tokens(given_tokens.collect());
        let recovered_tokens = recover_tokens(&trace, model)?;
        if !recovered_tokens.is_empty() {
            self.diagnostics
                .add_note(Note::TokensRecovered { name: trace.get_name(), token_count: recovered_tokens.len() });
        }
        trace.assume_tokens(recovered_tokens);
        Ok(trace)
    }

    fn run_command(&mut self, command: &str, side: Side, leading_trace: Option<&Trace>) -> Result<Trace> {
        let (model, probe) = self.create_probe(leading_trace)?;
        let engine = format!("cmd:{command}");
        let settings = self.get_settings(side);
        let mut trace =
            self.record_trace(side, &format!("(the trace of {engine})"), model, &self.request.selection, |output| {
                command::record_command(command, model, &settings, &probe, output)
            })?;
        if !probe.reconcile_trace(&mut trace) {
            // A baseline fixes what is checked, so checking less cannot pass.
            if leading_trace.is_some_and(Trace::is_sketch) {
                self.diagnostics.add_warning(Warning::IncompleteProbe { engine });
            } else {
                self.diagnostics.add_note(Note::IncompleteProbe { engine });
            }
        }
        self.validate_and_add_tokens(trace)
    }

    fn run_live_engine(
        &mut self,
        engine: &LiveEngine,
        side: Side,
        leading_trace: Option<&Trace>,
    ) -> Result<SideTraces> {
        let request = self.request;
        let (model, probe) = self.create_probe(leading_trace)?;
        let selection =
            leading_trace.map_or_else(|| request.selection.clone(), |trace| match_selection(&request.selection, trace));
        // llama.cpp fuses no kernels across a recorded node. Its fused groups end at these nodes.
        let fusion_preserving_selection = Selection {
            detail: Detail::Layers,
            extra_stages: vec![Stage::AttnNorm, Stage::FfnNorm],
            ..selection.clone()
        };
        let prevents_fusion = Stage::iter()
            .any(|stage| selection.includes_stage(stage) && !fusion_preserving_selection.includes_stage(stage));
        let needs_fused_run =
            matches!(engine, LiveEngine::LlamaCpp { .. }) && prevents_fusion && request.fixed_tolerance.is_none();
        let settings = self.get_settings(side);
        let mut record_selection = |selection| {
            self.record_trace(side, &engine.to_string(), model, selection, |output| {
                engine.record_probe(model, &settings, &probe, output)
            })
        };
        Ok(SideTraces {
            trace: record_selection(&selection)?,
            fused_trace: needs_fused_run.then(|| record_selection(&fusion_preserving_selection)).transpose()?,
            is_live: true,
        })
    }
}

/// Returns what a live side records against `trace`: that trace's stages, and each layer's output for its own replay.
fn match_selection(selection: &Selection, trace: &Trace) -> Selection {
    let checkpoints = trace.iter_checkpoints().filter(|&checkpoint| selection.covers_checkpoint(checkpoint));
    let stages: BTreeSet<_> = checkpoints.filter_map(Checkpoint::get_stage).collect();
    Selection { detail: Detail::Layers, extra_stages: stages.into_iter().collect(), ..selection.clone() }
}
