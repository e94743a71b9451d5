//! Synthetic models, as the `synth` command and the model name `synth:ARGUMENTS` describe them.

mod name;
mod options;

pub use name::{SHARED_DIRECTORY_VARIABLE, SynthName};
pub use options::SynthOptions;
