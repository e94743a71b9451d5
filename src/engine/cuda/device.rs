//! Opens the GPU: its properties, its compute stream and a cuBLAS handle.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cudarc::cublas::CudaBlas;
use cudarc::cublas::sys::cublasSetWorkspace_v2;
use cudarc::driver::sys::{self, CUdevice_attribute};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, result};

use super::kernels::{self, CompileTarget};

/// CUDA 12.3, the first driver version whose graph capture preserves programmatic dependent launch.
const MIN_DEPENDENT_LAUNCH_DRIVER_VERSION: i32 = 12_030;
/// The size that NVIDIA recommends for Hopper.
const CUBLAS_WORKSPACE_BYTES: usize = 32 << 20;

/// Returns an error that names the missing requirement if the CUDA engine cannot run on this machine.
pub fn check_availability() -> Result<()> {
    // SAFETY: `is_culib_present` only attempts to load a library. Any other call into a missing library panics.
    unsafe {
        ensure!(sys::is_culib_present(), "no NVIDIA driver (libcuda.so) is installed");
        ensure!(CudaContext::device_count().is_ok_and(|count| count > 0), "the NVIDIA driver reports no GPU");
        ensure!(cudarc::nvrtc::sys::is_culib_present(), "NVRTC (libnvrtc.so) is not on the library path");
        ensure!(cudarc::cublas::sys::is_culib_present(), "cuBLAS (libcublas.so) is not on the library path");
    }
    // SAFETY: the driver is initialized, and device 0 exists.
    let get_attribute = |attribute| unsafe { result::device::get_attribute(result::device::get(0)?, attribute) };
    let capability = 10 * get_attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
        + get_attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    ensure!(
        kernels::supports_capability(capability)?,
        "the installed NVRTC does not support the GPU's compute capability, {capability}"
    );
    Ok(())
}

/// The properties that determine kernel selection and tiling.
#[derive(Clone, Copy, Debug)]
pub struct DeviceProperties {
    /// The compute capability as `10 * major + minor`, such as 90.
    pub compute_capability: usize,
    /// The number of SMs.
    pub sm_count: usize,
    /// The maximum shared memory per block, in bytes.
    pub max_shared_bytes: usize,
}

pub struct Device {
    pub name: String,
    pub properties: DeviceProperties,
    pub compile_target: CompileTarget,
    /// Whether programmatic dependent launch is available, which lets a kernel start before the previous one finishes.
    pub supports_dependent_launch: bool,
    /// The stream of all forward calls.
    pub stream: Arc<CudaStream>,
    pub cublas: CudaBlas,
    /// Without an explicit workspace, cuBLAS would allocate memory inside a captured graph.
    _cublas_workspace: CudaSlice<u8>,
}

impl Device {
    pub fn open() -> Result<Self> {
        check_availability().context("cannot run on CUDA")?;
        let context = CudaContext::new(0)?;
        // SAFETY: the only other stream, the copy stream of `Capture`, is synchronized with explicit events.
        unsafe { context.disable_event_tracking() };
        let (major, minor) = context.compute_capability()?;
        let capability_override = std::env::var("PARITY_CUDA_ARCH")
            .ok()
            .map(|value| value.parse())
            .transpose()
            .context("PARITY_CUDA_ARCH must be a compute capability, such as 75")?;
        let get_attribute = |attribute| context.attribute(attribute).map(|value| value as usize);
        let properties = DeviceProperties {
            compute_capability: capability_override.unwrap_or((10 * major + minor) as usize),
            sm_count: get_attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            max_shared_bytes: get_attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        };
        let mut driver_version = 0;
        // SAFETY: the pointer is valid for writing one integer.
        unsafe { sys::cuDriverGetVersion(&raw mut driver_version) }.result()?;
        let stream = context.new_stream()?;
        let cublas = CudaBlas::new(stream.clone())?;
        let workspace = stream.alloc_zeros(CUBLAS_WORKSPACE_BYTES)?;
        // SAFETY: `workspace` has the given size, and is dropped after the handle.
        unsafe {
            cublasSetWorkspace_v2(*cublas.handle(), workspace.device_ptr(&stream).0 as _, CUBLAS_WORKSPACE_BYTES)
        }
        .result()?;
        Ok(Self {
            name: context.name()?,
            properties,
            compile_target: capability_override
                .map_or(CompileTarget::Cubin(properties.compute_capability), CompileTarget::Ptx),
            supports_dependent_launch: properties.compute_capability >= 90
                && driver_version >= MIN_DEPENDENT_LAUNCH_DRIVER_VERSION,
            cublas,
            _cublas_workspace: workspace,
            stream,
        })
    }
}
