//! An open GGUF file together with its graph.

use std::ops::Deref;
use std::path::Path;

use anyhow::{Result, anyhow};
use serde::Serialize;

use super::Graph;
use super::architectures::build_graph;
use crate::gguf::Gguf;
use crate::system::temporary::TemporaryDirectory;
use crate::trace::Checkpoint;

/// A model. It dereferences to its file.
pub struct Model {
    file: Gguf,
    /// The graph, or the reason why the file is not supported.
    graph: Result<Graph, String>,
    /// The directory that contains `file`, if the file is to be removed with the model.
    _temporary_directory: Option<TemporaryDirectory>,
}

/// A context length beyond which a model computes differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ContextBoundary {
    SlidingWindow,
    /// The length beyond which LongRoPE uses its long factors.
    OriginalContext,
}

impl Model {
    /// Opens the file, and builds its graph. A file that has no graph still opens, since llama.cpp may run it.
    pub fn open(path: &Path) -> Result<Self> {
        let file = Gguf::open(path)?;
        let graph = build_graph(&file).map_err(|error| format!("{error:#}"));
        Ok(Self { file, graph, _temporary_directory: None })
    }

    /// Takes ownership of the `directory` that contains the file. Child processes open the file by its path, so it must
    /// exist as long as the model does.
    pub(crate) fn with_temporary_directory(self, directory: TemporaryDirectory) -> Self {
        Self { _temporary_directory: Some(directory), ..self }
    }

    pub(crate) fn with_display_name(mut self, display_name: &str) -> Self {
        self.file.display_name = display_name.into();
        self
    }

    /// Replaces the graph, for one that does not come from an architecture's builder.
    pub fn with_graph(self, graph: Graph) -> Self {
        Self { graph: Ok(graph), ..self }
    }

    /// Returns the graph, or the reason why there is none.
    pub fn get_graph(&self) -> Result<&Graph, &str> {
        self.graph.as_ref().map_err(String::as_str)
    }

    /// Returns the graph, or an error that names the file and the reason.
    pub fn require_graph(&self) -> Result<&Graph> {
        self.get_graph().map_err(|reason| anyhow!("the model {} is not supported: {reason}", self.display_name))
    }

    /// Lists the checkpoints of the graph that have no standard name.
    pub fn list_custom_checkpoints(&self) -> Vec<Checkpoint> {
        let checkpoints = self.graph.iter().flat_map(|graph| &graph.nodes).map(|node| node.checkpoint);
        checkpoints.filter(|checkpoint| checkpoint.is_custom()).collect()
    }

    /// Lists each context boundary with its length in tokens.
    pub fn list_context_boundaries(&self) -> Vec<(ContextBoundary, usize)> {
        let window = match &self.graph {
            Ok(graph) => graph.iter_attentions().find_map(|attention| attention.window),
            Err(_) => self.get_count("attention.sliding_window").filter(|&length| length > 0),
        };
        let long_rope = self.graph.iter().find_map(|graph| graph.find_first_rope()?.long_factors.as_ref());
        let window = window.map(|length| (ContextBoundary::SlidingWindow, length));
        let original_context = long_rope.map(|&(length, _)| (ContextBoundary::OriginalContext, length));
        window.into_iter().chain(original_context).collect()
    }
}

impl Deref for Model {
    type Target = Gguf;

    fn deref(&self) -> &Gguf {
        &self.file
    }
}
