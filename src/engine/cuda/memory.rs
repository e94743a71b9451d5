//! Allocates and initializes the buffers of a layout on the GPU.

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use rayon::prelude::*;

use super::layout::{BufferContents, BufferOffset, Layout};
use super::weights::WeightFormat;
use crate::system::progress;

/// One allocation for each of [`Layout::buffers`].
pub struct DeviceMemory(Vec<CudaSlice<u8>>);

impl DeviceMemory {
    pub fn new(stream: &Arc<CudaStream>, layout: &Layout) -> Result<Self> {
        let progress_bar = progress::start_bar("loading the model onto the GPU", layout.buffers.len());
        let buffers = progress_bar.wrap_iter(layout.buffers.iter()).map(|contents| match contents {
            BufferContents::Zeros(element_count) => stream.alloc_zeros(element_count.max(&1) * size_of::<f32>()),
            BufferContents::PackedMatrix(weight) => {
                stream.clone_htod(&*WeightFormat::from_weight(weight).pack_matrix(weight))
            }
            BufferContents::F32Weight(weight) => stream.clone_htod(bytemuck::cast_slice(&weight.dequantize_all())),
            BufferContents::RopeTable(pairs) => {
                stream.clone_htod(bytemuck::cast_slice(&compute_rope_table(pairs, layout.context_length)))
            }
        });
        Ok(Self(buffers.collect::<Result<_, _>>()?))
    }

    pub fn get_address(&self, offset: BufferOffset) -> CUdeviceptr {
        let buffer = &self.0[offset.buffer_index];
        buffer.device_ptr(buffer.stream()).0 + offset.byte_offset as u64
    }
}

/// Returns the `cos_sin` array of a `RopeTable`. Angles are computed in f64, because their error in f32 grows with the
/// position.
fn compute_rope_table(pairs: &[(f64, f64)], position_count: usize) -> Vec<[f32; 2]> {
    let compute_entry = |index: usize| {
        let (frequency, magnitude) = pairs[index % pairs.len()];
        let (sin, cos) = ((index / pairs.len()) as f64 * frequency).sin_cos();
        [cos, sin].map(|component| (component * magnitude) as f32)
    };
    (0..position_count * pairs.len()).into_par_iter().map(compute_entry).collect()
}
