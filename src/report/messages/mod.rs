//! The sentences that every format shares. They contain users' text unescaped, so each format escapes them.

mod bisect;
mod context;
mod diagnostic;
mod divergence;
mod fault;
mod scope;
mod verdict;

pub use bisect::describe_tested_commit;
pub use context::{
    describe_coverage_gap, describe_method, format_prompt, group_formats_by_name, list_context_lines, name_format,
};
pub use diagnostic::{describe_note, describe_warning};
pub use divergence::{describe_divergence, describe_evidence, describe_help};
pub use scope::describe_scope;
pub use verdict::{format_cause_line, format_headline, list_verdict_lines};
