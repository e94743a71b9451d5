//! The messages between the parent and the child process.
//!
//! The parent sends one [`LoadRequest`] and then any number of [`Request`]s, as length-prefixed JSON. The child replies
//! to each, or prints an error and exits.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::checkpoint_map::WeightCheckpoints;
use super::{Build, Settings};
use crate::engine::{EngineConfig, ForwardCall, LogitRows};
use crate::trace::Token;

/// The first command-line argument of the child process.
pub(super) const CHILD_COMMAND: &str = "serve-llama-cpp";

/// The first request. Its reply is empty.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct LoadRequest {
    pub model_path: PathBuf,
    /// `None` selects the pinned build.
    pub build: Option<Build>,
    pub settings: Settings,
    /// `None` loads only the tokenizer.
    pub config: Option<EngineConfig>,
    pub weight_checkpoints: WeightCheckpoints,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// The reply is the last token's logits, as raw f32 values.
    Forward { calls: Vec<ForwardCall>, logit_rows: LogitRows },
    /// The reply is a `Vec<Token>`.
    Tokenize { text: String, add_special: bool },
    /// The reply is a [`Piece`].
    GetPiece(Token),
    /// The reply is a `Result<String, String>`.
    RenderTemplate { template: String, variables: serde_json::Value },
}

/// The text of one token.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Piece {
    /// May be an incomplete UTF-8 sequence.
    pub bytes: Vec<u8>,
    /// Whether this is an end-of-generation token, such as EOS.
    pub is_end_of_generation: bool,
}

pub(super) fn send_message(mut socket: &UnixStream, message: &[u8]) -> io::Result<()> {
    socket.write_all(&message.len().to_le_bytes())?;
    socket.write_all(message)
}

pub(super) fn receive_message(mut socket: &UnixStream) -> io::Result<Vec<u8>> {
    let mut length_bytes = [0; size_of::<usize>()];
    socket.read_exact(&mut length_bytes)?;
    let mut message = vec![0; usize::from_le_bytes(length_bytes)];
    socket.read_exact(&mut message)?;
    Ok(message)
}
