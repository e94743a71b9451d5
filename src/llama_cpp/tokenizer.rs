//! The pinned llama.cpp's tokenizer, in a child process.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;

use super::process::ChildProcess;
use super::protocol::{LoadRequest, Piece, Request};
use crate::gguf::Gguf;
use crate::trace::Token;

/// A model's tokenizer. The child process starts on first use.
pub struct Tokenizer {
    model_path: PathBuf,
    model_name: String,
    is_available: bool,
    process: Option<ChildProcess>,
}

impl Tokenizer {
    pub fn new(model: &Gguf) -> Self {
        Self {
            model_path: model.get_path().into(),
            model_name: model.display_name.clone(),
            is_available: model.has_tokenizer(),
            process: None,
        }
    }

    /// Returns `None` if the model has no tokenizer.
    pub fn as_available(&mut self) -> Option<&mut Self> {
        self.is_available.then_some(self)
    }

    /// Tokenizes `text`, including any special tokens. `add_special` adds those that the model expects, such as BOS.
    pub fn encode(&mut self, text: &str, add_special: bool) -> Result<Vec<Token>> {
        self.send_request(&Request::Tokenize { text: text.into(), add_special })
    }

    pub fn decode(&mut self, tokens: &[Token]) -> Result<String> {
        let pieces = tokens.iter().map(|&token| Ok(self.get_piece(token)?.bytes)).collect::<Result<Vec<_>>>()?;
        Ok(String::from_utf8_lossy(&pieces.concat()).into_owned())
    }

    pub fn get_piece(&mut self, token: Token) -> Result<Piece> {
        self.send_request(&Request::GetPiece(token))
    }

    /// Renders a Jinja chat template with `variables`.
    pub fn render_template(&mut self, template: String, variables: serde_json::Value) -> Result<String> {
        let reply = self.send_request::<Result<String, String>>(&Request::RenderTemplate { template, variables });
        if reply.is_err() {
            // The template may have exceeded the child's memory limit. The next request starts a new child.
            self.process = None;
        }
        reply?.map_err(anyhow::Error::msg)
    }

    fn send_request<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        ensure!(self.is_available, "{} has no tokenizer; pass --tokens instead of text", self.model_name);
        let process = match &mut self.process {
            Some(process) => process,
            None => {
                let load_request = LoadRequest { model_path: self.model_path.clone(), ..LoadRequest::default() };
                self.process.insert(ChildProcess::spawn(&load_request, None)?)
            }
        };
        Ok(serde_json::from_slice(&process.send_request(request)?)?)
    }
}
