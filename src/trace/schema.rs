//! The serialized form of a trace's lines, from which the trace's JSON Schema is generated.

use serde::Serialize;

use super::numbers::Number;
use super::{Dtype, Header, Position, Token};

/// The format version that this library reads and writes.
pub const FORMAT_VERSION: u32 = 1;

/// Returns the JSON Schema of one line of a trace.
#[cfg(feature = "harness")]
pub fn create_trace_schema() -> schemars::Schema {
    schemars::schema_for!(TraceLine)
}

/// One line of a trace.
#[derive(Serialize)]
#[serde(untagged)]
#[cfg_attr(feature = "harness", derive(schemars::JsonSchema), schemars(title = "A line of a llama-parity trace"))]
pub enum TraceLine<'a> {
    /// The first line.
    Header {
        /// The format version.
        parity: u32,
        #[serde(flatten)]
        header: &'a Header,
        /// Whether the recorder writes an end mark after each forward call.
        #[serde(default)]
        end_marks: bool,
    },
    /// Input tokens, starting at this position.
    Tokens {
        #[serde(flatten)]
        position: Position,
        tokens: &'a [Token],
        /// The text that was tokenized into `tokens`.
        #[serde(skip_serializing_if = "Option::is_none")]
        prompt: Option<&'a str>,
    },
    /// The rows of one checkpoint in one forward call.
    Record {
        checkpoint: &'a str,
        #[serde(flatten)]
        position: Position,
        /// The row count and the width.
        shape: [usize; 2],
        /// The number of leading values stored per row, if the rows are truncated.
        #[serde(skip_serializing_if = "Option::is_none")]
        first: Option<usize>,
        /// The bucket count, if each row is stored as a sketch. The buckets are f32 regardless of `dtype`.
        #[serde(skip_serializing_if = "Option::is_none")]
        sketch: Option<usize>,
        #[serde(default)]
        dtype: Dtype,
        /// The source file of the recording call.
        #[serde(skip_serializing_if = "Option::is_none")]
        file: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        line: Option<u32>,
        #[serde(flatten)]
        values: RecordValues,
    },
    /// The token sampled from the logits at this position.
    Sampled {
        #[serde(flatten)]
        position: Position,
        sampled: Token,
        /// The engine's detokenized text for the token.
        #[serde(skip_serializing_if = "Option::is_none")]
        text: Option<&'a str>,
    },
    /// The end of a forward call, with the position after its last token.
    End {
        end: bool,
        #[serde(flatten)]
        position: Position,
    },
}

#[derive(Serialize)]
#[serde(untagged)]
#[cfg_attr(feature = "harness", derive(schemars::JsonSchema))]
pub enum RecordValues {
    /// The values in row-major order.
    Inline { values: Vec<Number> },
    /// The byte offset of the values in the side file, where they are stored as little-endian `dtype`.
    SideFile { offset: u64 },
}
