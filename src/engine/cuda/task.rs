//! The tasks of a plan. They refer to buffer offsets and kernel names, not to device resources.

use itertools::Itertools;

use super::kernels::TranslationUnit;
use super::layout::BufferOffset;
use crate::graph::NodeId;
use crate::trace::Dtype;

pub enum Task {
    Kernel(KernelLaunch),
    Gemm(Gemm),
    /// Records a node whose output the preceding tasks compute.
    Record(NodeId),
}

/// Yields the distinct translation units of the kernels in `tasks`.
pub fn iter_translation_units(tasks: &[Task]) -> impl Iterator<Item = &TranslationUnit> {
    tasks
        .iter()
        .filter_map(|task| if let Task::Kernel(launch) = task { Some(&launch.unit) } else { None })
        .unique_by(|unit| &unit.preamble)
}

pub struct KernelLaunch {
    pub unit: TranslationUnit,
    pub kernel_name: String,
    /// The block counts in x and y.
    pub grid_size: [usize; 2],
    /// The dynamic shared memory per block.
    pub shared_bytes: usize,
    pub arguments: Vec<KernelArgument>,
}

impl KernelLaunch {
    /// Creates a launch with a one-dimensional grid and no dynamic shared memory.
    pub fn new(unit: TranslationUnit, kernel_name: &str, block_count: usize, arguments: Vec<KernelArgument>) -> Self {
        Self { unit, kernel_name: kernel_name.into(), grid_size: [block_count, 1], shared_bytes: 0, arguments }
    }
}

/// `output = input weightsᵀ`, computed by cuBLAS with f32 accumulation.
#[derive(Clone, Copy)]
pub struct Gemm {
    /// The dtype of `input` and `weights`. `output` is f32.
    pub operand_dtype: Dtype,
    pub output: StridedMatrix,
    /// Has no padding: its row stride is the inner dimension of the product.
    pub input: StridedMatrix,
    pub weights: StridedMatrix,
    pub token_count: usize,
    pub weight_row_count: usize,
    /// Whether the product is added to `output` instead of overwriting it.
    pub accumulates: bool,
}

/// A row-major matrix.
#[derive(Clone, Copy)]
pub struct StridedMatrix {
    pub offset: BufferOffset,
    /// In elements.
    pub row_stride: usize,
}

/// One 8-byte word of a kernel's arguments.
#[derive(Clone, Copy)]
pub enum KernelArgument {
    Pointer(BufferOffset),
    Bits(u64),
}

impl From<BufferOffset> for KernelArgument {
    fn from(offset: BufferOffset) -> Self {
        Self::Pointer(offset)
    }
}

/// `None` is a null pointer.
impl From<Option<BufferOffset>> for KernelArgument {
    fn from(offset: Option<BufferOffset>) -> Self {
        offset.map_or(Self::Bits(0), Self::Pointer)
    }
}

impl From<usize> for KernelArgument {
    fn from(value: usize) -> Self {
        Self::Bits(value as u64)
    }
}

impl From<f64> for KernelArgument {
    fn from(value: f64) -> Self {
        Self::Bits(value.to_bits())
    }
}

/// Converts each expression to a [`KernelArgument`], and returns them as a `Vec`.
macro_rules! arguments {
    ($($argument:expr),* $(,)?) => { vec![$($crate::engine::cuda::task::KernelArgument::from($argument)),*] };
}
pub(super) use arguments;
