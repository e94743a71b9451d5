//! The sets of files that `export` writes. They are embedded in the binary.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use include_dir::{Dir, include_dir};
use itertools::Itertools;
use schemars::Schema;

use crate::{report, trace};

#[derive(Clone, Copy, ValueEnum)]
pub enum Bundle {
    /// The C recorder: parity.h, and parity_cuda.h for CUDA engines
    C,
    /// The Python recorder, as a package in llama-parity-python/
    Python,
    /// The Rust recorder, as a crate in llama-parity-rust/
    Rust,
    /// An example engine that uses the recorder, in C and in CUDA
    CExample,
    /// An example engine in Python
    PythonExample,
    /// An example engine in Rust
    RustExample,
    /// The JSON Schemas of a trace line and of the report
    Schemas,
}

struct BundleFile {
    /// The path relative to the output directory.
    path: PathBuf,
    contents: Vec<u8>,
}

/// Embeds files of this repository, each as `output path <- source path`.
macro_rules! embed_files {
    ($($output_path:literal <- $source_path:literal),* $(,)?) => {
        vec![$(BundleFile {
            path: $output_path.into(),
            contents: include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/", $source_path)).into(),
        }),*]
    };
}

impl Bundle {
    /// Writes the files, and returns the paths of the top-level files and directories. Without `overwrites`, it writes
    /// nothing if any file exists with different contents.
    pub fn write_files(self, output_directory: &Path, overwrites: bool) -> Result<Vec<PathBuf>> {
        let files = self.list_files()?;
        for file in &files {
            let path = output_directory.join(&file.path);
            ensure!(
                overwrites || !path.exists() || fs::read(&path).is_ok_and(|contents| contents == file.contents),
                "{} already exists with different contents; pass --force to overwrite it",
                path.display()
            );
        }
        for file in &files {
            let path = output_directory.join(&file.path);
            fs::create_dir_all(path.with_file_name(""))
                .and_then(|()| fs::write(&path, &file.contents))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        let top_level_names = files.iter().filter_map(|file| file.path.iter().next()).dedup();
        Ok(top_level_names.map(|name| output_directory.join(name)).collect())
    }

    fn list_files(self) -> Result<Vec<BundleFile>> {
        Ok(match self {
            Self::C => embed_files!["parity.h" <- "parity/c/parity.h", "parity_cuda.h" <- "cuda/parity_cuda.h"],
            Self::Python => {
                let files = embed_files![
                    "pyproject.toml" <- "parity/python/pyproject.toml",
                    "llama_parity/__init__.py" <- "parity/python/llama_parity/__init__.py",
                    "llama_parity/_hook.py" <- "parity/python/llama_parity/_hook.py",
                    "llama_parity/_load.py" <- "parity/python/llama_parity/_load.py",
                    "llama_parity/_tap.py" <- "parity/python/llama_parity/_tap.py",
                    "llama_parity/_writer.py" <- "parity/python/llama_parity/_writer.py",
                    "llama_parity/py.typed" <- "parity/python/llama_parity/py.typed",
                ];
                prefix_paths("llama-parity-python", files)
            }
            Self::Rust => {
                let mut files = embed_files!["Cargo.toml" <- "parity/rust/manifest.toml", "src/lib.rs" <- "src/lib.rs"];
                files.extend(prefix_paths("src/tap", list_directory(&include_dir!("$CARGO_MANIFEST_DIR/src/tap"))));
                files.extend(prefix_paths("src/trace", list_directory(&include_dir!("$CARGO_MANIFEST_DIR/src/trace"))));
                prefix_paths("llama-parity-rust", files)
            }
            Self::CExample => embed_files![
                "engine.c" <- "examples/c/engine.c",
                "engine.cu" <- "examples/c/engine.cu",
                "model.h" <- "examples/c/model.h",
            ],
            Self::PythonExample => embed_files![
                "engine.py" <- "examples/python/engine.py",
                "hugging_face.py" <- "examples/python/hugging_face.py",
            ],
            Self::RustExample => embed_files!["src/main.rs" <- "examples/engine.rs"],
            Self::Schemas => vec![
                serialize_schema("trace.schema.json", &trace::create_trace_schema())?,
                serialize_schema("report.schema.json", &report::create_report_schema())?,
            ],
        })
    }
}

fn prefix_paths(directory: &str, files: Vec<BundleFile>) -> Vec<BundleFile> {
    files.into_iter().map(|file| BundleFile { path: Path::new(directory).join(file.path), ..file }).collect()
}

/// Lists the files in `directory` and its subdirectories.
fn list_directory(directory: &Dir) -> Vec<BundleFile> {
    let files = directory.files().map(|file| BundleFile { path: file.path().into(), contents: file.contents().into() });
    files.chain(directory.dirs().flat_map(list_directory)).collect()
}

fn serialize_schema(file_name: &str, schema: &Schema) -> Result<BundleFile> {
    Ok(BundleFile { path: file_name.into(), contents: (serde_json::to_string_pretty(schema)? + "\n").into() })
}
