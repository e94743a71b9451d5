//! Text generation, on any engine.

mod chat;
mod decode;
mod request;
mod sampler;

pub use chat::encode_chat_prompt;
pub use decode::generate_tokens;
pub use request::GenerationRequest;
pub use sampler::{Sampler, SamplingOptions};
