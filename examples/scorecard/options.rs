//! The command-line options.

use std::path::PathBuf;

use clap::Parser;

#[derive(Parser)]
pub struct Options {
    /// The llama-parity executable to score
    #[arg(long)]
    pub binary: PathBuf,
    /// SmolLM2-135M-Instruct as a GGUF file
    #[arg(long = "real")]
    pub real_model: PathBuf,
    /// A llama.cpp build with the patches of scripts/scorecard
    #[arg(long = "patched")]
    pub patched_directory: Option<PathBuf>,
    /// A CUDA build of llama.cpp, for the healthy llama.cpp cases
    #[arg(long = "cuda")]
    pub cuda_directory: Option<PathBuf>,
    /// Run a seeded subset of the cases
    #[arg(long)]
    pub quick: bool,
    /// The seed for the synthetic models, the tokens, and the scope of each fault
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Run only the cases whose labels contain all of these substrings
    #[arg(long = "only", value_delimiter = '+')]
    pub label_filters: Vec<String>,
    /// Print every case, not only those with an incorrect result
    #[arg(long)]
    pub verbose: bool,
    /// Use this working directory, and keep the files of the last case
    #[arg(long = "keep")]
    pub working_directory: Option<PathBuf>,
}
