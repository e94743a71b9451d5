//! The child process. It serves requests until the parent closes the socket. On failure it prints the error and exits.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::time::Duration;
use std::{env, io, process, thread};

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, Signal, getpid, getrlimit, kill_process, setrlimit};

use super::Build;
use super::eval_callback::EvalCallback;
use super::protocol::{CHILD_COMMAND, LoadRequest, Piece, Request, receive_message, send_message};
use super::shim::{Api, Batch, Session, SessionOptions};
use super::template::render_template;
use crate::trace::Checkpoint;

/// The data segment limit of a tokenizer process: several times what the largest tokenizers need.
const MAX_TOKENIZER_BYTES: u64 = 2 << 30;
const PARENT_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// In a child process, serves requests and exits; otherwise returns. A program that uses llama.cpp or its tokenizer
/// must call this first in `main`.
pub fn serve_if_child() {
    if env::args_os().nth(1).is_none_or(|argument| argument != CHILD_COMMAND) {
        return;
    }
    if let Err(error) = serve_requests() {
        // The parent includes this line in its own error.
        eprintln!("{error:#}");
        process::exit(2);
    }
    process::exit(0);
}

/// Starts a thread that kills this process when the parent exits, even during a forward call.
fn spawn_parent_watchdog() {
    let original_parent_id = parent_id();
    thread::spawn(move || {
        while parent_id() == original_parent_id {
            thread::sleep(PARENT_POLL_INTERVAL);
        }
        let _ = kill_process(getpid(), Signal::KILL);
    });
}

fn limit_tokenizer_memory() -> Result<()> {
    let limit = getrlimit(Resource::Data);
    let max_bytes = limit.current.unwrap_or(u64::MAX).min(MAX_TOKENIZER_BYTES);
    Ok(setrlimit(Resource::Data, Rlimit { current: Some(max_bytes), ..limit })?)
}

/// Returns the build's release and directory, for the trace header.
fn describe_build(build: Option<&Build>, api: Api) -> String {
    let location = build.map_or("pinned".into(), |build| build.directory.display().to_string());
    let release = build.and_then(|build| build.release.as_deref()).unwrap_or(api.get_version());
    // An unknown release is empty, which leaves two spaces.
    format!("llama.cpp {release} ({location})").replace("  ", " ")
}

fn serve_requests() -> Result<()> {
    spawn_parent_watchdog();
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut load_request: LoadRequest = serde_json::from_slice(&receive_message(&socket)?)?;
    if let Some(recording) = load_request.config.as_mut().and_then(|config| config.recording.as_mut()) {
        recording.header.is_pinned = load_request.build.is_none();
    }
    let build = load_request.build.as_ref();
    let config = load_request.config.as_ref();
    if config.is_none() {
        limit_tokenizer_memory()?;
    }
    let api = match build {
        Some(build) => Api::load_library(&build.shim_path)?,
        None => Api::get_pinned(),
    };
    let options = SessionOptions {
        model_path: &load_request.model_path,
        backend_directories: build.map_or(&[], |build| &build.backend_directories),
        settings: &load_request.settings,
        config,
    };
    let mut session = Session::open(api, options)?;
    let recording = config.and_then(|config| config.recording.as_ref());
    let recorder = recording
        .map(|recording| recording.create_recorder(describe_build(build, api), session.get_device_description()))
        .transpose()?;
    send_message(&socket, &[])?;

    let mut cached_token_counts = vec![0; config.map_or(0, |config| config.sequence_count)];
    while let Ok(message) = receive_message(&socket) {
        let reply = match serde_json::from_slice(&message)? {
            Request::Forward { calls, logit_rows } => {
                let config = config.context("cannot run a forward call: only the tokenizer is loaded")?;
                let mut batch = Batch::default();
                for call in &calls {
                    let slot = config.get_slot(call);
                    config.validate_call(call, cached_token_counts[slot], session.get_vocabulary_size())?;
                    cached_token_counts[slot] = call.get_end().pos;
                    batch.add_call(call, slot, logit_rows.count_skipped_rows(call))?;
                }
                let weight_checkpoints = &load_request.weight_checkpoints;
                let callback =
                    recorder.as_ref().map(|recorder| EvalCallback { recorder, weight_checkpoints, calls: &calls });
                run_batch(&mut session, &batch, callback)?
            }
            Request::Tokenize { text, add_special } => serde_json::to_vec(&session.tokenize_text(&text, add_special)?)?,
            Request::GetPiece(token) => serde_json::to_vec(&Piece {
                bytes: session.get_token_bytes(token)?,
                is_end_of_generation: session.is_end_of_generation(token)?,
            })?,
            Request::RenderTemplate { template, variables } => {
                serde_json::to_vec(&render_template(&template, &variables).map_err(|error| error.to_string()))?
            }
        };
        send_message(&socket, &reply)?;
    }
    Ok(())
}

/// Runs `batch`, recording it if there is a `callback`. Returns the last token's logits as bytes.
fn run_batch(session: &mut Session, batch: &Batch, callback: Option<EvalCallback>) -> Result<Vec<u8>> {
    let vocabulary_size = session.get_vocabulary_size();
    if let Some(callback) = callback {
        for call in callback.calls {
            callback.recorder.tokens(call.start, &call.tokens)?;
        }
    }
    let logits = session.decode_batch(batch, |node, is_computed| {
        callback.map_or(Ok(false), |callback| callback.visit_node(node, is_computed))
    })?;
    if let Some(callback) = callback {
        callback.record_rows(Checkpoint::Logits, vocabulary_size, logits)?;
        for call in callback.calls {
            callback.recorder.end(call.get_end())?;
        }
    }
    Ok(bytemuck::cast_slice(&logits[logits.len() - vocabulary_size..]).to_vec())
}
