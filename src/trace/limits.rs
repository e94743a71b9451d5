//! Size limits of a trace. Each is well above practical use, and bounds the reader's memory and time.

/// The logits of 512 tokens take 1.5 GB as text for the largest vocabularies.
pub const MAX_LINE_BYTES: usize = 1 << 31;
/// The maximum depth of nested brackets, or of nested braces.
pub const MAX_NESTING_DEPTH: usize = 64;
/// Exceeds practical context lengths. A larger position usually comes from an uninitialized variable.
pub const MAX_POSITION: usize = 1 << 22;
/// The maximum layer index.
pub const MAX_LAYER: u32 = (1 << 16) - 1;
/// The maximum length of a checkpoint name.
pub const MAX_NAME_BYTES: usize = 1024;
/// The maximum number of values in one record.
pub const MAX_VALUE_COUNT: usize = 1 << 31;
/// The maximum number of records in a trace.
pub const MAX_RECORD_COUNT: usize = 1 << 24;
/// The maximum total of rows and tokens in a trace. Every op of 80 layers for 16,384 tokens is 20 million rows.
pub const MAX_ROW_COUNT: usize = 1 << 26;
