//! One builder per architecture. Each converts a file's metadata and tensors to a graph.

mod decoder;
mod dispatch;
mod gemma3;
mod gpt2;
mod llama;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3moe;

pub(super) use dispatch::build_graph;
