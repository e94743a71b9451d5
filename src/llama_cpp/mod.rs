//! llama.cpp, as an [`Engine`](crate::engine::Engine) and as a tokenizer.
//!
//! llama.cpp aborts on many invalid inputs, so it runs in a child process, which is a second instance of the current
//! executable: see [`serve_if_child`]. The child writes the trace itself, so no checkpoints cross the socket.

mod build;
mod checkpoint_map;
mod child;
mod engine;
mod eval_callback;
mod process;
mod protocol;
mod settings;
mod shim;
mod template;
mod tokenizer;

pub use build::Build;
pub use child::serve_if_child;
pub use engine::LlamaCpp;
pub use protocol::Piece;
pub use settings::Settings;
pub use tokenizer::Tokenizer;
