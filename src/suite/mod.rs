//! Runs a matrix of comparisons.

mod case;
mod file;
mod result;
mod runner;

pub use case::Case;
pub use file::read_suite;
pub use result::{CaseCommand, CaseResult, CaseStatus, SuiteResult};
pub use runner::SuiteRunner;
