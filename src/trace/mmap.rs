//! Memory-maps a trace's files, so that their size is not limited by RAM.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read};
use std::ops::Deref;
use std::path::Path;

use super::limits;

const SPOOL_BUFFER_BYTES: usize = 1 << 20;

/// A memory map or an in-memory buffer.
pub type Bytes = Box<dyn Deref<Target = [u8]> + Send + Sync>;

/// Maps the text of a trace. `path` is a regular file, a pipe, or `-` for standard input.
pub fn map_text(path: &Path) -> io::Result<Bytes> {
    if path == Path::new("-") {
        return spool_stream(io::stdin());
    }
    let file = File::open(path)?;
    if file.metadata()?.is_file() { map_file(&file) } else { spool_stream(file) }
}

pub fn map_side_file(path: &Path) -> io::Result<Bytes> {
    if path.metadata()?.is_file() { map_file(&File::open(path)?) } else { Err(io::Error::other("not a regular file")) }
}

fn map_file(file: &File) -> io::Result<Bytes> {
    // SAFETY: recorders only append to a trace, which does not modify the mapped range.
    Ok(Box::new(unsafe { memmap2::Mmap::map(file) }?))
}

/// Copies `stream` to an anonymous temporary file and maps it. Stops once a line exceeds `MAX_LINE_BYTES`.
fn spool_stream(stream: impl Read) -> io::Result<Bytes> {
    let mut reader = BufReader::with_capacity(SPOOL_BUFFER_BYTES, stream);
    let mut writer = BufWriter::new(tempfile::tempfile()?);
    let mut line_length = 0;
    while line_length <= limits::MAX_LINE_BYTES
        && let mut chunk @ [_, ..] = reader.fill_buf()?
    {
        let chunk_length = chunk.len();
        line_length = match memchr::memrchr(b'\n', chunk) {
            Some(newline_index) => chunk_length - newline_index - 1,
            None => line_length + chunk_length,
        };
        io::copy(&mut chunk, &mut writer)?;
        reader.consume(chunk_length);
    }
    map_file(&writer.into_inner()?)
}
