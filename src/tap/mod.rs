//! Records your engine's checkpoints to the path in `PARITY_TRACE`. If that is not set, each call costs one branch.
//!
//! ```
//! use llama_parity::tap;
//!
//! # let (pos, tokens, x, width) = (0, [17u32, 4093], [0f32; 6], 3);
//! tap::begin(pos, &tokens);
//! tap::record("embedding", width, &x);
//! for layer in 0..4 {
//!     tap::record(format_args!("blk.{layer}.out"), width, &x);
//! }
//! tap::end();
//! ```
//!
//! The recording functions never return an error or panic. The first error is printed to standard error, and recording
//! stops.

mod assertion;
mod calls;
#[cfg(feature = "cuda")]
pub(crate) mod capture;
#[cfg(feature = "cuda")]
mod device;
mod operations;
mod options;
mod registry;
mod state;

pub use assertion::assert_parity;
#[cfg(feature = "cuda")]
pub use device::record_device;
pub use operations::{begin, end, prompt, record, sampled, sequence};
