//! GGUF files: reading, writing, weight types and synthetic models.

mod architecture;
mod ffi;
mod file;
mod shape;
mod synth;
mod weight;
mod weight_type;
mod writer;

pub use architecture::Architecture;
pub(crate) use ffi::path_to_c_string;
pub(crate) use file::list_split_names;
pub use file::{Gguf, MetadataValue};
pub use shape::{ModelShape, RopeScaling};
pub use synth::Synth;
pub use weight::Weight;
pub use weight_type::{QuantizationMix, WeightType};
pub use writer::{GgufWriter, WeightStorage};
