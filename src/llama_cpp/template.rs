//! Renders chat templates. A template is untrusted code from the model file, so it runs in the tokenizer's child
//! process, which has a memory limit.

use anyhow::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::Value;

/// The limit on executed instructions. The longest real templates execute a few thousand.
const MAX_INSTRUCTION_COUNT: u64 = 1_000_000;

/// Renders `template` with the Jinja settings of Hugging Face's transformers, which chat templates are written for.
pub(super) fn render_template(template: &str, variables: &Value) -> Result<String> {
    let mut environment = Environment::new();
    environment.set_fuel(Some(MAX_INSTRUCTION_COUNT));
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| {
        Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
    });
    Ok(environment.render_str(template, Serde(variables))?)
}
