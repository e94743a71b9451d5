//! The driver and cuBLAS calls that enqueue one kernel or one GEMM.

use std::ffi::c_void;
use std::ptr;

use anyhow::{Context, Result};
use cudarc::cublas::sys::{cublasComputeType_t, cublasGemmAlgo_t, cublasOperation_t, cudaDataType_t};
use cudarc::driver::CudaFunction;
use cudarc::driver::sys::{self, CUlaunchAttributeID};

use super::device::Device;
use super::kernels::THREADS_PER_BLOCK;
use super::memory::DeviceMemory;
use super::task::Gemm;
use crate::trace::Dtype;

/// # Safety
/// `arguments` must match the signature of `function`, and its pointers must be valid for all of the kernel's accesses.
pub unsafe fn launch_kernel(
    device: &Device,
    function: &CudaFunction,
    grid_size: [u32; 2],
    shared_bytes: u32,
    arguments: &[u64],
) -> Result<()> {
    let mut dependent_launch = sys::CUlaunchAttribute {
        id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        pad: [0; 4],
        value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
    };
    let config = sys::CUlaunchConfig {
        gridDimX: grid_size[0],
        gridDimY: grid_size[1],
        gridDimZ: 1,
        blockDimX: THREADS_PER_BLOCK as u32,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: shared_bytes,
        hStream: device.stream.cu_stream(),
        attrs: &raw mut dependent_launch,
        numAttrs: device.supports_dependent_launch.into(),
    };
    let mut argument_bytes = size_of_val(arguments);
    let encode_key = |key: u32| ptr::without_provenance_mut::<c_void>(key as usize);
    let mut extra_options = [
        encode_key(sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT),
        arguments.as_ptr().cast_mut().cast(),
        encode_key(sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT),
        (&raw mut argument_bytes).cast(),
        encode_key(sys::CU_LAUNCH_PARAM_END_AS_INT),
    ];
    // SAFETY: guaranteed by the caller. The driver copies `arguments` before it returns.
    let status = unsafe {
        sys::cuLaunchKernelEx(&raw const config, function.cu_function(), ptr::null_mut(), extra_options.as_mut_ptr())
    };
    status.result().context("cannot launch a kernel")
}

/// # Safety
/// Each matrix of `gemm` must be within its buffer in `memory`.
pub unsafe fn launch_gemm(device: &Device, memory: &DeviceMemory, gemm: &Gemm) -> Result<()> {
    let &Gemm { operand_dtype, output, input, weights, token_count, weight_row_count, accumulates } = gemm;
    let operand_type = match operand_dtype {
        Dtype::F32 => cudaDataType_t::CUDA_R_32F,
        Dtype::F16 => cudaDataType_t::CUDA_R_16F,
        Dtype::Bf16 => cudaDataType_t::CUDA_R_16BF,
    };
    let alpha = 1.0f32;
    let beta = f32::from(accumulates);
    let column_count = input.row_stride.try_into()?;
    // cuBLAS is column-major, so it computes the transposed product: outputᵀ = weights inputᵀ.
    // SAFETY: guaranteed by the caller.
    #[rustfmt::skip]
    unsafe {
        cudarc::cublas::result::gemm_ex(
            *device.cublas.handle(), cublasOperation_t::CUBLAS_OP_T, cublasOperation_t::CUBLAS_OP_N,
            weight_row_count.try_into()?, token_count.try_into()?, column_count,
            (&raw const alpha).cast(),
            memory.get_address(weights.offset) as _, operand_type, weights.row_stride.try_into()?,
            memory.get_address(input.offset) as _, operand_type, column_count,
            (&raw const beta).cast(),
            memory.get_address(output.offset) as _, cudaDataType_t::CUDA_R_32F, output.row_stride.try_into()?,
            cublasComputeType_t::CUBLAS_COMPUTE_32F, cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        )?;
    };
    Ok(())
}
