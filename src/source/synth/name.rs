//! The model name `synth:ARGUMENTS`.

use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::{Args, Command, FromArgMatches};
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64;

use super::SynthOptions;
use crate::gguf::Synth;
use crate::graph::Model;
use crate::source::arguments::summarize_parse_error;
use crate::system::temporary::TemporaryDirectory;

/// The environment variable in which a suite passes a directory to its child processes. They keep synthetic models there,
/// so that each is written once. The suite removes the directory.
pub const SHARED_DIRECTORY_VARIABLE: &str = "PARITY_SYNTH_DIRECTORY";

pub struct SynthName<'a> {
    /// The name, with its prefix.
    text: &'a str,
    synth: Synth,
}

impl<'a> SynthName<'a> {
    /// Returns `None` if `text` does not start with `synth:`.
    pub fn parse_model_name(text: &'a str) -> Result<Option<Self>> {
        let Some(arguments) = text.strip_prefix("synth:") else { return Ok(None) };
        let synth = parse_arguments(arguments).with_context(|| format!("invalid model name `{text}`"))?;
        Ok(Some(Self { text, synth }))
    }

    /// Writes the model to a temporary directory, which the result owns, or reuses the file in the suite's directory.
    pub fn open_model(&self) -> Result<Model> {
        Ok(self.open_or_write_file()?.with_display_name(self.text))
    }

    fn open_or_write_file(&self) -> Result<Model> {
        let file_name = self.format_file_name();
        let Some(shared_directory) = env::var_os(SHARED_DIRECTORY_VARIABLE) else {
            let directory = TemporaryDirectory::new()?;
            let path = directory.get_file_path(&file_name);
            self.write_file(&path)?;
            return Ok(Model::open(&path)?.with_temporary_directory(directory));
        };
        // Different names can have the same file name, so each has its own subdirectory.
        let directory = Path::new(&shared_directory).join(format!("{:016x}", xxh3_64(self.text.as_bytes())));
        let path = directory.join(file_name);
        // The file is written atomically, so one that exists is complete.
        if !path.exists() {
            fs::create_dir_all(&directory).with_context(|| format!("cannot create {}", directory.display()))?;
            self.write_file(&path)?;
        }
        Model::open(&path)
    }

    fn write_file(&self, path: &Path) -> Result<()> {
        self.synth.write_file(path).with_context(|| format!("cannot synthesize `{}`", self.text))
    }

    /// Returns the name that trace headers show, such as `synth-qwen2-layers-2-type-Q8_0.gguf`.
    fn format_file_name(&self) -> String {
        // File systems limit a name to 255 bytes.
        const MAX_STEM_LENGTH: usize = 200;
        let is_separator = |character: char| !character.is_ascii_alphanumeric() && !"._".contains(character);
        let stem = self.text.split(is_separator).filter(|word| !word.is_empty()).join("-");
        format!("{stem:.MAX_STEM_LENGTH$}.gguf")
    }
}

fn parse_arguments(text: &str) -> Result<Synth> {
    let arguments = shlex::split(text).context("unterminated quote")?;
    ensure!(
        !arguments.is_empty(),
        "expected an architecture and any options of `synth`, as in 'synth:qwen2 --layers 2'"
    );
    let command = SynthOptions::augment_args(Command::new("synth")).no_binary_name(true).disable_help_flag(true);
    let options = command.try_get_matches_from(arguments).and_then(|matches| SynthOptions::from_arg_matches(&matches));
    Ok(options.map_err(summarize_parse_error)?.to_synth())
}
