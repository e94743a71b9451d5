//! Faults, as rewrites of a graph. One rewrite serves both to inject a fault and to test it as a hypothesis.

mod call_boundaries;
mod cause;
mod dequantization;
mod head_layout;
mod injection;
mod key_selection;
mod kind;
mod rewrite;
mod scope;

pub use call_boundaries::CallBoundaries;
pub use cause::Cause;
pub use dequantization::{DequantizationFault, ScaleSource};
pub use head_layout::HeadLayout;
pub use injection::Injection;
pub use key_selection::{CacheSlot, KeySelectionFault};
pub use kind::{FaultKind, PositionFault, RoundedAngleTerm, WeightSource};
pub use rewrite::{FaultyGraph, RewrittenNode, rewrite_node};
pub use scope::{Fault, PositionScope};
