//! Applies the model's chat template.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::gguf::{Gguf, MetadataValue};
use crate::llama_cpp::Tokenizer;
use crate::trace::Token;

/// Tokenizes a chat of `system_message`, `prompt` and the generation prompt. For a model with no chat template, it
/// tokenizes `prompt` alone.
pub fn encode_chat_prompt(
    model: &Gguf,
    tokenizer: &mut Tokenizer,
    system_message: Option<&str>,
    prompt: &str,
) -> Result<Vec<Token>> {
    let Some(template) = model.get_string("tokenizer.chat_template") else {
        ensure!(system_message.is_none(), "--system requires a chat template, and the model has none");
        return tokenizer.encode(prompt, true);
    };
    let bos_text = get_special_token_text(model, tokenizer, "bos")?;
    let eos_text = get_special_token_text(model, tokenizer, "eos")?;
    let mut messages = Vec::new();
    if let Some(content) = system_message {
        messages.push(json!({"role": "system", "content": content}));
    }
    messages.push(json!({"role": "user", "content": prompt}));
    let variables =
        json!({"messages": messages, "add_generation_prompt": true, "bos_token": bos_text, "eos_token": eos_text});
    let text = tokenizer
        .render_template(template, variables)
        .context("cannot render the model's chat template (--raw skips it)")?;
    // The tokenizer must not add a second BOS token to one that the template wrote.
    let starts_with_bos = !bos_text.is_empty() && text.starts_with(&bos_text);
    tokenizer.encode(&text, !starts_with_bos)
}

/// Returns the text of the token `tokenizer.ggml.{name}_token_id`, or an empty string if the model has no such key.
fn get_special_token_text(model: &Gguf, tokenizer: &mut Tokenizer, name: &str) -> Result<String> {
    let Some(MetadataValue::Int(token)) = model.get_metadata(&format!("tokenizer.ggml.{name}_token_id")) else {
        return Ok(String::new());
    };
    Ok(String::from_utf8_lossy(&tokenizer.get_piece(token.try_into()?)?.bytes).into_owned())
}
