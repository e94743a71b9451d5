//! The `generate` command.

use std::io::Write;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Args;

use super::exit_status::ExitStatus;
use super::options::{EngineOptions, InputOptions, IntegerList, MODEL_HELP, SelectionOptions, select_encoding};
use crate::gguf::Gguf;
use crate::llama_cpp::Tokenizer;
use crate::report::write_to_stdout;
use crate::source::arguments::create_count_parser;
use crate::source::generate::{GenerationRequest, Sampler, SamplingOptions, encode_chat_prompt, generate_tokens};
use crate::source::output_file::write_trace;
use crate::source::{ENGINE_SYNTAX, LiveEngine, TraceOutput, open_model};
use crate::trace::{Token, limits};

#[derive(Args)]
#[command(mut_arg("probe_kind", |argument| argument.hide(true)))]
pub struct GenerateArgs {
    #[arg(default_value = "rust", help = format!("The engine to run: {ENGINE_SYNTAX}"))]
    source: LiveEngine,
    #[arg(short, long, help = MODEL_HELP)]
    model: PathBuf,
    /// The maximum number of tokens to generate
    #[arg(short = 'n', long, value_name = "N", default_value_t = 256)]
    #[arg(value_parser = create_count_parser(limits::MAX_POSITION as u32))]
    max_tokens: usize,
    /// A system message for the chat template
    #[arg(long, conflicts_with_all = ["raw", "tokens"])]
    system: Option<String>,
    /// Do not apply the chat template to the prompt
    #[arg(long)]
    raw: bool,
    /// Record the run's checkpoints (named activation tensors) to this trace file
    #[arg(long)]
    trace: Option<PathBuf>,
    /// Write the trace's values as text, with no side file
    #[arg(long, requires = "trace")]
    inline: bool,
    #[command(flatten)]
    input: InputOptions,
    #[command(flatten)]
    sampling: SamplingOptions,
    #[command(flatten)]
    selection: SelectionOptions,
    #[command(flatten)]
    engine: EngineOptions,
}

pub fn run_generate(arguments: GenerateArgs) -> Result<ExitStatus> {
    arguments.engine.initialize_thread_pool()?;
    let mut sampler = Sampler::new(arguments.sampling)?;
    let model = open_model(&arguments.model)?;
    let selection = arguments.selection.to_selection(Some(&model))?;
    let mut tokenizer = Tokenizer::new(&model);
    let prompt = encode_prompt(&arguments, &model, &mut tokenizer)?;
    let request = GenerationRequest::new(&model, prompt, arguments.max_tokens)?;
    let mut generate_text = |trace_path: Option<&Path>| {
        let encoding = select_encoding(arguments.inline);
        let output = trace_path.map(|path| TraceOutput { path, selection: &selection, encoding });
        let mut engine = request.open_engine(&arguments.source, &arguments.engine.to_settings(), output)?;
        write_to_stdout(|out| {
            generate_tokens(&mut *engine, 0, &request.prompt, &mut sampler, request.max_token_count, |token| {
                print_token(token, tokenizer.as_available(), out)
            })?;
            Ok(writeln!(out)?)
        })?;
        engine.flush()
    };
    match &arguments.trace {
        Some(path) => write_trace(path, |path| generate_text(Some(path)))?,
        None => generate_text(None)?,
    }
    Ok(ExitStatus::Success)
}

fn encode_prompt(arguments: &GenerateArgs, model: &Gguf, tokenizer: &mut Tokenizer) -> Result<Vec<Token>> {
    match (&arguments.input.tokens, &arguments.input.prompt) {
        (Some(IntegerList(tokens)), _) => Ok(tokens.clone()),
        (None, Some(text)) if arguments.raw => tokenizer.encode(text, true),
        (None, Some(text)) => encode_chat_prompt(model, tokenizer, arguments.system.as_deref(), text),
        (None, None) => bail!("a prompt is required: pass text with -p, or token ids with --tokens"),
    }
}

/// Writes and flushes the text of `token`, or its id if there is no tokenizer. Returns `Break` at the end of the text.
fn print_token(token: Token, tokenizer: Option<&mut Tokenizer>, out: &mut dyn Write) -> Result<ControlFlow<()>> {
    match tokenizer.map(|tokenizer| tokenizer.get_piece(token)).transpose()? {
        Some(piece) if piece.is_end_of_generation => return Ok(ControlFlow::Break(())),
        Some(piece) => out.write_all(&piece.bytes)?,
        None => write!(out, "{token} ")?,
    }
    out.flush()?;
    Ok(ControlFlow::Continue(()))
}
