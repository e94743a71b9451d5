//! Stores compiled artifacts in the user's cache directory.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Returns the path of the cached file for `key`. On a cache miss, `write_file` writes it to a temporary path, which is
/// then renamed, so that no process reads a partial file.
pub fn get_or_create_file(
    subdirectory: &str,
    key: &[u8],
    extension: &str,
    write_file: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let cache_root = dirs::cache_dir().context("cannot determine the cache directory; set XDG_CACHE_HOME")?;
    let directory = cache_root.join("llama-parity").join(subdirectory);
    let path = directory.join(format!("{:032x}.{extension}", xxhash_rust::xxh3::xxh3_128(key)));
    if !path.exists() {
        let temporary_path = fs::create_dir_all(&directory)
            .and_then(|()| tempfile::NamedTempFile::new_in(&directory))
            .with_context(|| {
                format!("cannot write to {}; set XDG_CACHE_HOME to another directory", directory.display())
            })?
            .into_temp_path();
        write_file(&temporary_path)?;
        temporary_path.persist(&path)?;
    }
    Ok(path)
}
