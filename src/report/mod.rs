//! Reports: every sentence about a comparison, and every output format.

mod csv;
mod document;
mod html;
mod json;
mod junit;
mod markdown;
mod messages;
mod output;
mod show;
pub mod suite;
mod table;
mod terminal;
mod text;

pub use self::csv::{write_csv, write_csv_by_position};
pub use document::Report;
pub use html::write_html;
pub use json::{create_report_schema, write_json};
pub use junit::write_junit;
pub use markdown::write_markdown;
pub use messages::describe_tested_commit;
pub use output::{ReportOutputs, ReportWriter, write_to_stdout};
pub use show::{write_checkpoint_rows, write_trace_summary};
pub use terminal::write_terminal;
pub use text::{escape_invisible, quote_command};
