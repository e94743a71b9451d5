//! Options that several commands share.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};

use crate::engine::cuda::CaptureMode;
use crate::fault::Injection;
use crate::graph::Model;
use crate::source::arguments::create_count_parser;
use crate::source::{EngineSettings, ProbeKind, ProbeRequest};
use crate::trace::{Detail, Encoding, Selection, Stage};

pub const MODEL_HELP: &str = "A GGUF file, hf:OWNER/REPO/FILE to download one, or 'synth:ARCH [OPTIONS]' to synthesize one \
    from the arguments of the synth command";

/// Non-negative integers separated by commas or spaces, optionally in brackets.
#[derive(Clone)]
pub struct IntegerList(pub Vec<u32>);

fn parse_integer_list(text: &str) -> Result<IntegerList, String> {
    let fields = text.trim().trim_start_matches('[').trim_end_matches(']').split([',', ' ', '\n']);
    let integers = fields
        .filter(|field| !field.is_empty())
        .map(|field| field.parse().map_err(|_| format!("{field:?} is not a non-negative integer")))
        .collect::<Result<Vec<_>, _>>()?;
    if integers.is_empty() { Err("the list is empty".into()) } else { Ok(IntegerList(integers)) }
}

#[derive(Args)]
#[command(next_help_heading = "Input")]
pub struct InputOptions {
    /// The input text
    #[arg(short, long, conflicts_with = "tokens", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// The input token ids, used exactly as given
    #[arg(long, value_name = "1,2,3", value_parser = parse_integer_list)]
    pub tokens: Option<IntegerList>,
    /// The probe: the number of input tokens and their division into forward calls
    #[arg(long = "probe", value_name = "PROBE", value_enum, default_value_t, conflicts_with = "tokens")]
    pub probe_kind: ProbeKind,
}

impl InputOptions {
    pub fn to_probe_request(&self) -> ProbeRequest {
        ProbeRequest {
            prompt: self.prompt.clone(),
            tokens: self.tokens.clone().map(|IntegerList(tokens)| tokens),
            kind: self.probe_kind,
        }
    }
}

#[derive(Args)]
pub struct RepeatOptions {
    /// Run the candidate N times, and report the first checkpoint that differs between runs
    #[arg(long = "repeat", value_name = "N", default_value_t = 1, value_parser = create_count_parser(10_000))]
    pub run_count: usize,
}

#[derive(Args)]
#[command(next_help_heading = "Checkpoints")]
pub struct SelectionOptions {
    /// Select only these layers [default: all]
    #[arg(long, value_name = "0,5,10", value_parser = parse_integer_list)]
    layers: Option<IntegerList>,
    /// The granularity of the checkpoints in each layer
    #[arg(long, value_enum, default_value_t)]
    detail: Detail,
    /// Select only the first N values of each row
    #[arg(long = "first", value_name = "N", value_parser = create_count_parser(u32::MAX))]
    value_count: Option<usize>,
    /// Also select these checkpoints, which are omitted by default
    #[arg(long = "also", value_name = "STAGES", value_delimiter = ',', value_parser = create_optional_stage_parser())]
    optional_stages: Vec<Stage>,
}

fn create_optional_stage_parser() -> impl TypedValueParser<Value = Stage> {
    PossibleValuesParser::new(Stage::OPT_IN.map(Stage::get_name)).try_map(|name| name.parse::<Stage>())
}

impl SelectionOptions {
    /// Fails if `--layers` has an index that is out of range for `model`.
    pub fn to_selection(&self, model: Option<&Model>) -> Result<Selection> {
        let layers = self.layers.clone().map(|IntegerList(layers)| layers);
        if let Some(&max_layer) = layers.iter().flatten().max()
            && let Some(layer_count) = model.and_then(|model| model.get_count("block_count"))
        {
            ensure!(
                (max_layer as usize) < layer_count,
                "--layers index {max_layer} is out of range: the model has {layer_count} layers, numbered from 0"
            );
        }
        Ok(Selection {
            detail: self.detail,
            layers,
            max_value_count: self.value_count,
            extra_stages: self.optional_stages.clone(),
        })
    }
}

pub fn select_encoding(is_inline: bool) -> Encoding {
    if is_inline { Encoding::Inline } else { Encoding::SideFile }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum CaptureKind {
    Async,
    Blocking,
}

#[derive(Args)]
#[command(next_help_heading = "Engines")]
pub struct EngineOptions {
    /// Inject a fault, such as rope-pairing, into every layer of the rust engine or into one
    #[arg(long = "inject", value_name = "CAUSE[@LAYER]")]
    fault: Option<Injection>,
    /// The time limit for a cmd: engine, and for each forward call of llama.cpp
    #[arg(long = "timeout", value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    timeout_seconds: Option<u32>,
    /// The number of CPU threads [default: one per core]
    #[arg(short = 't', long = "threads", value_name = "THREADS", value_parser = create_count_parser(512))]
    thread_count: Option<usize>,
    /// Enable or disable llama.cpp's flash attention [default: on, unless attn_probs is recorded]
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    flash_attn: Option<bool>,
    /// The data type of llama.cpp's KV cache
    #[arg(long, value_name = "TYPE", default_value = "f16", ignore_case = true)]
    #[arg(value_parser = ["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"])]
    cache_type: String,
    /// How rust:cuda copies checkpoints from the GPU to the host
    #[arg(long, value_enum, default_value_t = CaptureKind::Async)]
    capture: CaptureKind,
    /// The size of the ring buffers for --capture async
    #[arg(long, value_name = "BYTES", default_value_t = CaptureMode::DEFAULT_RING_SIZE)]
    ring_size: usize,
}

impl EngineOptions {
    /// Sets the size of the global thread pool. It must be called before any parallel work.
    pub fn initialize_thread_pool(&self) -> Result<()> {
        Ok(rayon::ThreadPoolBuilder::new().num_threads(self.thread_count.unwrap_or(0)).build_global()?)
    }

    pub fn to_settings(&self) -> EngineSettings {
        let capture = match self.capture {
            CaptureKind::Async => CaptureMode::Async { ring_size: self.ring_size },
            CaptureKind::Blocking => CaptureMode::Blocking,
        };
        EngineSettings {
            fault: self.fault,
            capture,
            flash_attention: self.flash_attn,
            cache_type: self.cache_type.to_lowercase(),
            timeout: self.timeout_seconds.map(|seconds| Duration::from_secs(seconds.into())),
            working_directory: None,
        }
    }
}
