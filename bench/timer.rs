//! Times an engine. Each round evaluates a new sequence and prints, for each phase, the mean milliseconds per forward
//! call. The time includes copying the logits to the host and writing all records to the trace.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use llama_parity::engine::{EngineConfig, ForwardCall, LogitRows};
use llama_parity::graph::Model;
use llama_parity::source::{EngineSettings, LiveEngine, TraceOutput};
use llama_parity::trace::{Detail, Encoding, Position, Selection};

/// A prime stride that spreads the synthetic token ids over the vocabulary.
const TOKEN_STRIDE: usize = 7919;

#[derive(Parser)]
struct Arguments {
    model_path: PathBuf,
    engine: LiveEngine,
    #[arg(value_parser = ["nothing", "seven", "ops"])]
    record_mode: String,
    trace_path: PathBuf,
    #[arg(value_parser = ["last", "every"])]
    logits_mode: String,
    round_count: usize,
    /// Tokens per forward call and number of calls, such as 1x128
    #[arg(required = true, value_parser = parse_phase)]
    phases: Vec<Phase>,
}

/// A series of forward calls with the same batch size.
#[derive(Clone, Copy)]
struct Phase {
    batch_size: usize,
    call_count: usize,
}

fn parse_phase(text: &str) -> Result<Phase> {
    let (batch_size, call_count) = text.split_once('x').unwrap_or((text, "1"));
    Ok(Phase { batch_size: batch_size.parse()?, call_count: call_count.parse()? })
}

fn main() -> Result<()> {
    llama_parity::llama_cpp::serve_if_child();
    let Arguments { model_path, engine, record_mode, trace_path, logits_mode, round_count, phases } =
        Arguments::parse();
    let model = Model::open(&model_path)?;
    let selection = match record_mode.as_str() {
        "seven" => Selection { detail: Detail::Layers, layers: Some(vec![0, 5, 10, 23]), ..Selection::default() },
        _ => Selection::default(),
    };
    let output = TraceOutput { path: &trace_path, selection: &selection, encoding: Encoding::SideFile };
    let output = (record_mode != "nothing").then_some(output);
    let context_length = phases.iter().map(|phase| phase.batch_size * phase.call_count).sum();
    let max_batch_size = phases.iter().map(|phase| phase.batch_size).max().unwrap_or(1);
    let config = EngineConfig::new(context_length, max_batch_size);
    let mut engine = engine.open_engine(&model, &EngineSettings::default(), config, output)?;
    let vocabulary_size = model.get_embedding_table()?.row_count;
    let logit_rows = if logits_mode == "every" { LogitRows::Every } else { LogitRows::Last };
    for _ in 0..round_count {
        let mut next_position = 0;
        for &Phase { batch_size, call_count } in &phases {
            let start_time = Instant::now();
            for _ in 0..call_count {
                let positions = next_position..next_position + batch_size;
                let tokens = positions.map(|position| (position * TOKEN_STRIDE % vocabulary_size) as u32).collect();
                engine.forward(&ForwardCall { start: Position::new(next_position), tokens }, logit_rows)?;
                next_position += batch_size;
            }
            engine.flush()?;
            print!("{:.6} ", start_time.elapsed().as_secs_f64() * 1e3 / call_count as f64);
        }
        println!();
    }
    Ok(())
}
