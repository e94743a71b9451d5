//! An inference server that records every op of every request, and stays responsive while it does.
//!
//! ```sh
//! cargo run --example worker -- -m model.gguf --trace worker.jsonl --port 8080
//! curl -N localhost:8080/execute --json '{"prompt":"Write a haiku about GPUs.","max_tokens":32}'
//! llama-parity compare worker.jsonl -m model.gguf
//! ```
//!
//! The engine and the HTTP server run on separate threads, so the server never blocks on a forward pass or on disk I/O.
//! Each request is one sequence of the trace, and is flushed to it before the `end` event is sent.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::thread;

use anyhow::{Result, bail, ensure};
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::sse::{Event, Sse};
use axum::routing::{get, post};
use axum::{Json, Router};
use clap::Parser;
use llama_parity::engine::{Engine, EngineConfig};
use llama_parity::graph::Model;
use llama_parity::llama_cpp::{self, Tokenizer};
use llama_parity::source::generate::{Sampler, SamplingOptions, encode_chat_prompt, generate_tokens};
use llama_parity::source::{EngineSettings, LiveEngine, Probe, TraceOutput};
use llama_parity::trace::{Encoding, Selection, Token};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_stream::{Stream, StreamExt};

#[derive(Parser)]
struct Options {
    #[arg(short, long)]
    model: PathBuf,
    /// The output trace, which must not exist
    #[arg(long)]
    trace: PathBuf,
    /// The TCP port, or 0 for any free port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The maximum number of tokens in a prompt and its completion
    #[arg(long = "context", default_value_t = 2048)]
    context_length: usize,
    #[arg(long, default_value = "rust")]
    engine: LiveEngine,
    #[command(flatten)]
    sampling: SamplingOptions,
}

/// Has either a `prompt` for the chat template, or `tokens`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    prompt: Option<String>,
    tokens: Option<Vec<Token>>,
    max_tokens: usize,
}

/// Sends the name and data of each server-sent event.
type EventSender = mpsc::UnboundedSender<(&'static str, Value)>;
type RequestQueue = mpsc::Sender<(Request, EventSender)>;

fn main() -> Result<()> {
    const MAX_QUEUE_LENGTH: usize = 64;
    llama_cpp::serve_if_child();
    let options = Options::parse();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, options.port)))?;
    let mut worker = Worker::open(options)?;
    println!("listening on {}", listener.local_addr()?);

    let (queue, mut requests): (RequestQueue, _) = mpsc::channel(MAX_QUEUE_LENGTH);
    let routes = Router::new().route("/health", get(async || "ok\n")).route("/execute", post(enqueue_request));
    thread::spawn(move || runtime.block_on(async { axum::serve(listener, routes.with_state(queue)).await }));
    for seq in 0.. {
        let Some((request, events)) = requests.blocking_recv() else { break };
        let final_event = match worker.handle_request(seq, request, &events) {
            Ok(()) => ("end", json!({})),
            Err(error) => ("error", json!({"message": format!("{error:#}")})),
        };
        // Sending fails only if the client has disconnected, which is not a server error.
        let _ = events.send(final_event);
    }
    bail!("the server has stopped")
}

async fn enqueue_request(
    State(queue): State<RequestQueue>,
    Json(request): Json<Request>,
) -> Result<Sse<impl Stream<Item = Result<Event, Infallible>>>, StatusCode> {
    let (events, receiver) = mpsc::unbounded_channel();
    queue.try_send((request, events)).map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    let encode_event = |(name, data): (&str, Value)| Ok(Event::default().event(name).data(data.to_string()));
    Ok(Sse::new(UnboundedReceiverStream::new(receiver).map(encode_event)))
}

struct Worker {
    model: Model,
    engine: Box<dyn Engine>,
    tokenizer: Tokenizer,
    sampler: Sampler,
    context_length: usize,
}

impl Worker {
    fn open(Options { model, trace, context_length, engine, sampling, .. }: Options) -> Result<Self> {
        ensure!(!trace.exists(), "the trace {} already exists", trace.display());
        let model = Model::open(&model)?;
        let output = TraceOutput { path: &trace, selection: &Selection::default(), encoding: Encoding::SideFile };
        let engine = engine.open_engine(
            &model,
            &EngineSettings::default(),
            EngineConfig::new(context_length, Probe::MAX_CALL_LENGTH),
            Some(output),
        )?;
        Ok(Self { tokenizer: Tokenizer::new(&model), sampler: Sampler::new(sampling)?, model, engine, context_length })
    }

    fn handle_request(&mut self, seq: u32, request: Request, events: &EventSender) -> Result<()> {
        let prompt = match (request.prompt, request.tokens) {
            (Some(text), None) => encode_chat_prompt(&self.model, &mut self.tokenizer, None, &text)?,
            (None, Some(tokens)) => tokens,
            _ => bail!("a request must have exactly one of prompt and tokens"),
        };
        ensure!(
            prompt.len().saturating_add(request.max_tokens) <= self.context_length,
            "the prompt length plus max_tokens exceeds the context length of {} tokens",
            self.context_length
        );
        let mut pending_bytes = Vec::new();
        generate_tokens(&mut *self.engine, seq, &prompt, &mut self.sampler, request.max_tokens, |token| {
            let piece = self.tokenizer.as_available().map(|tokenizer| tokenizer.get_piece(token)).transpose()?;
            if piece.as_ref().is_some_and(|piece| piece.is_end_of_generation) {
                return Ok(ControlFlow::Break(()));
            }
            pending_bytes.extend(piece.into_iter().flat_map(|piece| piece.bytes));
            // A token may end inside a UTF-8 sequence.
            let is_incomplete = str::from_utf8(&pending_bytes).is_err_and(|error| error.error_len().is_none());
            let bytes = if is_incomplete { Vec::new() } else { std::mem::take(&mut pending_bytes) };
            let send_result = events.send(("token", json!({"token": token, "text": String::from_utf8_lossy(&bytes)})));
            Ok(if send_result.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        self.engine.flush()
    }
}
