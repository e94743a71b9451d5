//! Converts a byte-level BPE tokenizer.

use anyhow::Result;
use llama_parity::gguf::{GgufWriter, MetadataValue};
use serde::Deserialize;

use crate::config::CommonConfig;

#[derive(Deserialize)]
pub struct Tokenizer {
    model: Bpe,
    added_tokens: Vec<AddedToken>,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: std::collections::HashMap<String, usize>,
    merges: Vec<String>,
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    special: bool,
}

#[derive(Deserialize)]
pub struct TokenizerConfig {
    chat_template: Option<String>,
    #[serde(default)]
    add_bos_token: bool,
}

pub fn add_tokenizer(
    writer: &mut GgufWriter,
    config: &CommonConfig,
    tokenizer: Tokenizer,
    tokenizer_config: TokenizerConfig,
) -> Result<()> {
    // The values of `llama_token_type`.
    const NORMAL: i32 = 1;
    const CONTROL: i32 = 3;
    const USER_DEFINED: i32 = 4;
    const UNUSED: i32 = 5;
    let mut tokens: Vec<_> = (0..config.vocab_size).map(|id| (format!("[PAD{id}]"), UNUSED)).collect();
    for (text, id) in tokenizer.model.vocab {
        tokens[id] = (text, NORMAL);
    }
    for token in tokenizer.added_tokens {
        tokens[token.id] = (token.content, if token.special { CONTROL } else { USER_DEFINED });
    }
    let (texts, token_types) = tokens.into_iter().unzip();
    let mut entries = vec![
        ("ggml.model", MetadataValue::String("gpt2".into())),
        ("ggml.tokens", MetadataValue::StringArray(texts)),
        ("ggml.token_type", MetadataValue::IntArray(token_types)),
        ("ggml.merges", MetadataValue::StringArray(tokenizer.model.merges)),
        ("ggml.bos_token_id", MetadataValue::Int(config.bos_token_id)),
        ("ggml.eos_token_id", MetadataValue::Int(config.eos_token_id)),
        ("ggml.add_bos_token", MetadataValue::Bool(tokenizer_config.add_bos_token)),
    ];
    if let Some(template) = tokenizer_config.chat_template {
        entries.push(("chat_template", MetadataValue::String(template)));
    }
    for (key, value) in entries {
        writer.set_metadata(&format!("tokenizer.{key}"), value)?;
    }
    Ok(())
}
