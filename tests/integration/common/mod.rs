//! The code that several test modules share.

mod directory;
mod environment;
mod fixtures;
mod process;
mod report;

pub use directory::*;
pub use environment::*;
pub use fixtures::*;
pub use process::*;
pub use report::*;
