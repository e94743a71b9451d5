//! The trace format: a [`Recorder`] that writes it and a [`Trace`] that reads it.
//!
//! A trace is JSON Lines, with an optional side file for the values. `docs/trace-format.md` defines the format.
//!
//! ```
//! use llama_parity::trace::{Checkpoint, Encoding, Header, Position, Recorder, Selection, Trace};
//!
//! # let directory = tempfile::tempdir()?;
//! # let path = directory.path().join("my-engine.jsonl");
//! let recorder = Recorder::create(&path, &Header::default(), Selection::default(), Encoding::SideFile)?;
//! let start = Position::new(0);
//! recorder.tokens(start, &[17, 4093])?;
//! recorder.record(Checkpoint::Embedding, start, 3, &[0.5f32, 1.0, 1.5, 2.0, 2.5, 3.0])?;
//! recorder.end(start.plus(2))?;
//!
//! let trace = Trace::open(&path)?;
//! assert_eq!(trace.rows(Checkpoint::Embedding).get(Position::new(1))?, [2.0, 2.5, 3.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod checkpoint;
mod contents;
mod dtype;
mod error;
mod fields;
mod header;
mod index;
pub(crate) mod limits;
mod mmap;
mod nearest;
mod numbers;
mod object;
mod output;
mod position;
mod reader;
mod record;
mod recorder;
mod rows;
mod schema;
mod selection;
mod side_file;
pub mod sketch;

pub use checkpoint::{Checkpoint, CheckpointKind, Stage};
pub use dtype::{Dtype, Element};
pub use error::{Error, Result};
pub use header::{Header, Weights};
pub use numbers::PrintPrecision;
pub use position::{Position, Token};
pub use reader::Trace;
pub use record::{Record, RecordLayout, Sample};
pub use recorder::{Encoding, RecordInfo, Recorder};
pub use rows::Rows;
pub use schema::FORMAT_VERSION;
#[cfg(feature = "harness")]
pub use schema::create_trace_schema;
pub use selection::{Detail, Selection};
#[cfg(feature = "harness")]
pub(crate) use side_file::check_side_file_is_free;
pub(crate) use side_file::check_side_file_overwrite;
pub use side_file::get_side_file_path;
