//! The forward pass as data: the [`Graph`] of a model, and the builders that derive it from a GGUF file.

mod architectures;
mod builder;
mod ir;
mod model;
mod op_class;
mod order;

pub use ir::{Graph, Node, NodeId, Op};
pub use model::{ContextBoundary, Model};
pub use op_class::OpClass;
pub use order::{CheckpointOrder, Rank};

pub use crate::numerics::kernels::activation::Activation;
pub use crate::numerics::kernels::attention::Attention;
pub use crate::numerics::kernels::experts::{Experts, Route};
pub use crate::numerics::kernels::rope::{Pairing, Rope};
