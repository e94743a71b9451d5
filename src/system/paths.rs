//! Classifies user-supplied paths.

use std::path::Path;

/// Returns whether `path` is `-`, which names standard input or standard output.
pub fn is_standard_stream(path: &Path) -> bool {
    path == Path::new("-")
}

/// Returns whether `path` exists and is not a regular file, so that renaming a file onto it would destroy a link or a
/// device.
pub fn is_link_or_device(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| !metadata.is_file())
}
