//! Reads the environment variables that enable and configure recording.

use std::env;
use std::fs::{self, File};
use std::io::Read;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::trace::{Detail, Header, Selection, check_side_file_overwrite};

/// The first bytes of every trace that a recorder writes.
const HEADER_PREFIX: &[u8] = br#"{"parity""#;

pub struct Options {
    pub path: PathBuf,
    pub header: Header,
    pub selection: Selection,
    pub max_call_count: u64,
}

impl Options {
    /// Returns `None` if `PARITY_TRACE` is unset or empty.
    pub fn from_environment() -> Result<Option<Self>> {
        let path = env::var_os("PARITY_TRACE").filter(|path| !path.is_empty());
        path.map(|path| Self::from_trace_path(path.into())).transpose()
    }

    /// Creates or truncates the file at `path`, and reads the other options from the environment.
    pub fn from_trace_path(path: PathBuf) -> Result<Self> {
        ensure!(
            can_overwrite(&path),
            "cannot overwrite {} (PARITY_TRACE): not a trace written by a recorder",
            path.display()
        );
        if !path.exists() {
            check_side_file_overwrite(&path, "PARITY_TRACE")?;
        }
        // Truncate first, so that an invalid variable cannot leave a stale trace to be compared as this run's.
        File::create(&path).with_context(|| format!("cannot create {}", path.display()))?;
        let layers_description = "a comma-separated list of layer indices, such as 0,5,10";
        let selection = Selection {
            layers: parse_variable("PARITY_LAYERS", layers_description, parse_layers)?,
            detail: parse_variable("PARITY_DETAIL", "ops or layers", parse_detail)?.unwrap_or_default(),
            max_value_count: parse_count_variable("PARITY_FIRST")?.map(|count| count as usize),
            ..Selection::default()
        };
        let header = Header { engine: read_variable("PARITY_ENGINE"), ..Header::default() };
        let max_call_count = parse_count_variable("PARITY_CALLS")?.map_or(u64::MAX, u64::from);
        Ok(Self { path, header, selection, max_call_count })
    }
}

/// Returns the value of the variable `name`, or `None` if it is unset, empty or not Unicode.
fn read_variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|text| !text.is_empty())
}

/// Parses the variable `name` if it is set. `expected` describes a valid value in the error message.
fn parse_variable<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    read_variable(name).map(|text| parse(&text).with_context(|| format!("{name} must be {expected}"))).transpose()
}

fn parse_count_variable(name: &str) -> Result<Option<u32>> {
    parse_variable(name, "a positive integer", |text| text.parse().ok().map(NonZero::<u32>::get))
}

fn parse_layers(text: &str) -> Option<Vec<u32>> {
    text.split(',').map(|layer| layer.trim().parse().ok()).collect()
}

fn parse_detail(text: &str) -> Option<Detail> {
    match text {
        "ops" => Some(Detail::Ops),
        "layers" => Some(Detail::Layers),
        _ => None,
    }
}

/// Returns whether `path` does not exist, or is a regular file that is empty or starts like a trace header.
fn can_overwrite(path: &Path) -> bool {
    let has_header_prefix = || {
        let mut prefix = Vec::new();
        let result = File::open(path).and_then(|file| file.take(HEADER_PREFIX.len() as u64).read_to_end(&mut prefix));
        result.is_ok() && HEADER_PREFIX.starts_with(&prefix)
    };
    path != Path::new("-") && fs::metadata(path).ok().is_none_or(|metadata| metadata.is_file() && has_header_prefix())
}
