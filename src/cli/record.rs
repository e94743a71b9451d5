//! The `record` command.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::exit_status::ExitStatus;
use super::options::{EngineOptions, InputOptions, MODEL_HELP, SelectionOptions, select_encoding};
use crate::comparison::check_trace_against_model;
use crate::llama_cpp::Tokenizer;
use crate::source::baseline::record_baseline;
use crate::source::output_file::{check_input_is_not_partial, write_trace};
use crate::source::{ENGINE_SYNTAX, Source, TraceOutput, open_model};
use crate::trace::Trace;

#[derive(Args)]
pub struct RecordArgs {
    #[arg(default_value = "rust", help = format!("The engine to run: cmd:COMMAND, {ENGINE_SYNTAX}"))]
    source: Source,
    #[arg(short, long, help = MODEL_HELP)]
    model: PathBuf,
    /// The trace file to write. Its values are written to the side file TRACE.bin
    #[arg(short, long, value_name = "TRACE")]
    output: PathBuf,
    /// Write the values into the trace file as text, with no side file
    #[arg(long)]
    inline: bool,
    /// Write a sketch (a random projection) of each row, small enough to commit as a baseline. SOURCE may be a trace
    #[arg(long, conflicts_with = "value_count")]
    sketch: bool,
    #[command(flatten)]
    input: InputOptions,
    #[command(flatten)]
    selection: SelectionOptions,
    #[command(flatten)]
    engine: EngineOptions,
}

pub fn run_record(arguments: RecordArgs) -> Result<ExitStatus> {
    arguments.engine.initialize_thread_pool()?;
    let settings = arguments.engine.to_settings();
    let model = open_model(&arguments.model)?;
    let selection = arguments.selection.to_selection(Some(&model))?;
    let probe = arguments.input.to_probe_request().create_probe(&model, &mut Tokenizer::new(&model))?;
    if let Source::Trace(input_path) = &arguments.source {
        check_input_is_not_partial(input_path, &arguments.output)?;
    }
    write_trace(&arguments.output, |path| {
        let output = TraceOutput { path, selection: &selection, encoding: select_encoding(arguments.inline) };
        if arguments.sketch {
            let validate_trace = |trace: &Trace| check_trace_against_model(trace, &model);
            record_baseline(&arguments.source, &model, &settings, &probe, output, validate_trace)
        } else {
            arguments.source.record_probe(&model, &settings, &probe, output)
        }
    })?;
    Ok(ExitStatus::Success)
}
