//! Records candle's unmodified quantized Llama. Its API exposes only the last token's logits, so those are the only
//! checkpoint.
//!
//! ```sh
//! llama-parity compare 'cmd:cargo run -q --manifest-path examples/candle/Cargo.toml' -m model.gguf
//! ```

use std::env;
use std::fs::{self, File};

use anyhow::{Context, Result};
use candle_core::quantized::gguf_file::Content;
use candle_core::{Device, Tensor};
use candle_transformers::models::quantized_llama::ModelWeights;
use llama_parity::tap;

fn main() -> Result<()> {
    let mut file =
        File::open(env::var("PARITY_MODEL").context("PARITY_MODEL must be set to the path of a GGUF file")?)?;
    let mut model = ModelWeights::from_gguf(Content::read(&mut file)?, &mut file, &Device::Cpu)?;
    let probe = fs::read_to_string(env::var("PARITY_PROBE").context("PARITY_PROBE must be set to a file path")?)?;
    let mut pos = 0;
    for line in probe.lines() {
        let first_sequence = line.split_whitespace().take_while(|&field| field != "|");
        let tokens = first_sequence.map(str::parse).collect::<Result<Vec<u32>, _>>()?;
        tap::begin(pos, &tokens);
        let logits = model.forward(&Tensor::new(&*tokens, &Device::Cpu)?.unsqueeze(0)?, pos)?;
        let logits = logits.flatten_all()?.to_vec1::<f32>()?;
        tap::record("logits", logits.len(), &logits);
        tap::end();
        pos += tokens.len();
    }
    Ok(())
}
