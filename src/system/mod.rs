//! The operating system: child processes, interrupts, temporary files, the cache directory and progress bars.

pub mod cache;
pub mod interrupt;
pub mod paths;
pub mod process;
pub mod progress;
pub mod temporary;
