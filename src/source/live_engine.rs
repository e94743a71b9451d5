//! The engines that this program runs itself: the built-in engine and llama.cpp.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value, json};
use strum::{Display, EnumString};

use super::disk_space::check_disk_space;
use super::{EngineSettings, Probe, TraceOutput};
use crate::engine::cpu::CpuEngine;
use crate::engine::cuda::{self, CudaEngine};
use crate::engine::{Engine, EngineConfig, RecordingConfig};
use crate::graph::Model;
use crate::llama_cpp::{self, Build, LlamaCpp};
use crate::system::progress;
use crate::trace::{Header, Stage};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LiveEngine {
    /// The built-in engine. With no device, it uses CUDA if that is available and no fault is injected, or else the CPU.
    Rust(Option<Device>),
    LlamaCpp {
        backend: Option<String>,
        build_directory: Option<PathBuf>,
    },
}

/// It displays as, and parses from, the suffix of `rust:`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Device {
    Cpu,
    #[strum(serialize = "f64")]
    CpuF64,
    Cuda,
}

impl LiveEngine {
    /// Runs the engine on `probe`, and writes its trace to `output`.
    pub fn record_probe(
        &self,
        model: &Model,
        settings: &EngineSettings,
        probe: &Probe,
        output: TraceOutput,
    ) -> Result<()> {
        check_disk_space(model, probe, output)?;
        let progress_bar = progress::start_bar(&format!("running {self}"), probe.count_tokens());
        let mut engine = self.open_engine(model, settings, probe.to_engine_config(), Some(output))?;
        for batch in &probe.batches {
            engine.forward_batch(batch)?;
            progress_bar.inc(batch.iter().map(|call| call.tokens.len() as u64).sum());
        }
        engine.flush()
    }

    /// Starts the engine with the capacity in `config`. It records a trace if there is an `output`.
    pub fn open_engine(
        &self,
        model: &Model,
        settings: &EngineSettings,
        config: EngineConfig,
        output: Option<TraceOutput>,
    ) -> Result<Box<dyn Engine>> {
        if let Ok(graph) = model.get_graph()
            && let Some(position_table) = graph.find_position_table()
        {
            ensure!(
                config.context_length <= position_table.row_count,
                "{} has position embeddings for only {} positions, but the run requires {}",
                model.display_name,
                position_table.row_count,
                config.context_length
            );
        }
        match self {
            Self::Rust(device) => open_rust_engine(*device, model, settings, config, output),
            Self::LlamaCpp { backend, build_directory } => {
                self.open_llama_cpp(backend.as_deref(), build_directory.as_deref(), model, settings, config, output)
            }
        }
    }

    fn open_llama_cpp(
        &self,
        backend: Option<&str>,
        build_directory: Option<&Path>,
        model: &Model,
        settings: &EngineSettings,
        mut config: EngineConfig,
        output: Option<TraceOutput>,
    ) -> Result<Box<dyn Engine>> {
        if let Some(fault) = settings.fault {
            bail!("cannot inject {fault} into llama.cpp: only the rust engine supports --inject");
        }
        let records_attn_probs = output.is_some_and(|output| output.selection.extra_stages.contains(&Stage::AttnProbs));
        let llama_settings = llama_cpp::Settings {
            backend: backend.map_or_else(|| llama_cpp::Settings::default().backend, Into::into),
            flash_attention: settings.flash_attention.unwrap_or(!records_attn_probs),
            cache_type: settings.cache_type.clone(),
            threads: rayon::current_num_threads(),
        };
        let header_settings = serde_json::from_value(json!(llama_settings))?;
        config.recording = output.map(|output| self.create_recording(model, output, header_settings));
        let build = build_directory.map(Build::from_directory).transpose()?;
        Ok(Box::new(LlamaCpp::open(model, build, llama_settings, config, settings.timeout)?))
    }

    fn create_recording(
        &self,
        model: &Model,
        output: TraceOutput,
        mut header_settings: Map<String, Value>,
    ) -> RecordingConfig {
        if let Some(expert_count @ 1..) = model.get_count("expert_count") {
            header_settings.insert("experts".into(), json!(expert_count));
        }
        let header = Header {
            engine: Some(self.to_string()),
            model: model.get_path().file_name().map(|name| name.to_string_lossy().into_owned()),
            model_hash: Some(model.get_hash().into()),
            weight_types: model.list_weight_types().iter().map(ToString::to_string).collect(),
            settings: header_settings,
            ..Header::default()
        };
        RecordingConfig {
            path: output.path.into(),
            header,
            selection: output.selection.clone(),
            encoding: output.encoding,
        }
    }
}

fn open_rust_engine(
    device: Option<Device>,
    model: &Model,
    settings: &EngineSettings,
    mut config: EngineConfig,
    output: Option<TraceOutput>,
) -> Result<Box<dyn Engine>> {
    let graph = model.require_graph()?.specialize_for_context(config.context_length);
    let graph = match settings.fault {
        Some(fault) => fault.apply_to_graph(&graph)?,
        None => graph.into(),
    };
    let device = match device {
        Some(device) => device,
        None if settings.fault.is_none() && cuda::check_availability().is_ok() => Device::Cuda,
        None => Device::Cpu,
    };
    let mut header_settings = Map::new();
    header_settings.insert("cache_type".into(), json!(if device == Device::CpuF64 { "f64" } else { "f32" }));
    if let Some(fault) = settings.fault {
        header_settings.insert("inject".into(), json!(fault.to_string()));
    }
    config.recording =
        output.map(|output| LiveEngine::Rust(Some(device)).create_recording(model, output, header_settings));
    Ok(match device {
        Device::Cpu => Box::new(CpuEngine::<f32>::new(graph, config)?),
        Device::CpuF64 => Box::new(CpuEngine::<f64>::new(graph, config)?),
        Device::Cuda => Box::new(CudaEngine::new(graph, config, settings.capture)?),
    })
}

impl fmt::Display for LiveEngine {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Rust(None) => formatter.write_str("rust"),
            Self::Rust(Some(device)) => write!(formatter, "rust:{device}"),
            Self::LlamaCpp { backend, build_directory } => {
                formatter.write_str("llama.cpp")?;
                if let Some(backend) = backend {
                    write!(formatter, ":{backend}")?;
                }
                if let Some(build_directory) = build_directory {
                    write!(formatter, "@{}", build_directory.display())?;
                }
                Ok(())
            }
        }
    }
}
