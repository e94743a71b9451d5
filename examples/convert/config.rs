//! The fields of `config.json` that every architecture has.

use serde::Deserialize;

#[derive(Deserialize)]
pub struct CommonConfig {
    pub model_type: String,
    pub vocab_size: usize,
    pub bos_token_id: i64,
    pub eos_token_id: i64,
}
