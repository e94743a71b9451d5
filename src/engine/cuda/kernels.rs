//! Compiles the kernels in `cuda/` with NVRTC, specialized for the model's shape and the device's compute capability.

use std::ffi::{CStr, CString};
use std::fmt::{Display, Write};

use anyhow::{Result, bail, ensure};
use cudarc::nvrtc::{result, sys};

use crate::system::cache;

/// The block size of every kernel.
pub const THREADS_PER_BLOCK: usize = 256;
pub const WARP_SIZE: usize = 32;
/// The number of blocks of a fused kernel that its register limit allows on one SM.
pub const MIN_BLOCKS_PER_SM: usize = 2;

/// NVRTC's output format, with a compute capability such as 90.
#[derive(Clone, Copy, Debug)]
pub enum CompileTarget {
    Cubin(usize),
    /// Also runs on devices with a higher compute capability.
    Ptx(usize),
}

/// Kernel source files, with the values of their host macros.
#[derive(Clone, Debug)]
pub struct TranslationUnit {
    sources: &'static [&'static str],
    /// A comment with the file names, followed by the macro definitions. It identifies the unit.
    pub preamble: String,
}

/// Creates a [`TranslationUnit`]: `translation_unit!(["weights.cuh", "matvec.cu"], COLUMN_COUNT = 896)`.
macro_rules! translation_unit {
    ([$($file:literal),*] $(, $name:ident = $value:expr)* $(,)?) => {
        $crate::engine::cuda::kernels::TranslationUnit::new(
            concat!("//", $(" ", $file),*),
            &[$(include_str!(concat!("../../../cuda/", $file))),*],
            &[$((stringify!($name), &$value)),*],
        )
    };
}
pub(super) use translation_unit;

impl TranslationUnit {
    pub fn new(file_comment: &str, sources: &'static [&'static str], macros: &[(&str, &dyn Display)]) -> Self {
        let mut preamble = format!("{file_comment}\n");
        for (name, value) in macros {
            writeln!(preamble, "#define {name} {value}").expect("writing to a String cannot fail");
        }
        Self { sources, preamble }
    }

    fn build_source(&self) -> String {
        let common_header = include_str!("../../../cuda/common.cuh");
        format!(
            "#define THREADS_PER_BLOCK {THREADS_PER_BLOCK}\n#define MIN_BLOCKS_PER_SM {MIN_BLOCKS_PER_SM}\n{}{common_header}{}",
            self.preamble,
            self.sources.concat()
        )
    }

    /// Returns the result of [`Self::compile`] from the disk cache, and compiles on a cache miss.
    pub fn load_or_compile(&self, target: CompileTarget) -> Result<Vec<u8>> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are valid for writing one integer.
        unsafe { sys::nvrtcVersion(&raw mut major, &raw mut minor) }.result()?;
        let cache_key = format!("{major}.{minor} {target:?}{}", self.build_source());
        let write_image = |path: &_| Ok(std::fs::write(path, self.compile(target)?)?);
        Ok(std::fs::read(cache::get_or_create_file("kernels", cache_key.as_bytes(), "image", write_image)?)?)
    }

    /// Returns the module image for `target`. Requires NVRTC, but no GPU.
    pub fn compile(&self, target: CompileTarget) -> Result<Vec<u8>> {
        // SAFETY: this only attempts to load the library.
        ensure!(unsafe { sys::is_culib_present() }, "NVRTC (libnvrtc.so) is not installed");
        let (architecture, get_image_size, get_image): (_, unsafe fn(_, _) -> _, unsafe fn(_, _) -> _) = match target {
            CompileTarget::Cubin(capability) => {
                (format!("sm_{capability}"), sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)
            }
            CompileTarget::Ptx(capability) => (format!("compute_{capability}"), sys::nvrtcGetPTXSize, sys::nvrtcGetPTX),
        };
        let options = [format!("--gpu-architecture={architecture}"), "--std=c++17".into(), "-default-device".into()];
        let source = CString::new(self.build_source())?;
        let program = result::create_program(&source, None)?;
        // SAFETY: `program` and `source` are valid until `destroy_program`, and `image` has the size that NVRTC
        // reports.
        unsafe {
            let build_image = || {
                if result::compile_program(program, &options).is_err() {
                    let log = result::get_program_log(program)?;
                    bail!("NVRTC cannot compile a kernel: {}", CStr::from_ptr(log.as_ptr()).to_string_lossy().trim());
                }
                let mut image_size = 0;
                get_image_size(program, &raw mut image_size).result()?;
                let mut image = vec![0u8; image_size];
                get_image(program, image.as_mut_ptr().cast()).result()?;
                Ok(image)
            };
            let image = build_image();
            result::destroy_program(program)?;
            image
        }
    }
}

/// Returns whether NVRTC, which must be installed, can compile for `capability`.
pub fn supports_capability(capability: i32) -> Result<bool> {
    let mut capability_count = 0;
    // SAFETY: the first call writes one integer, and the second writes `capability_count` integers.
    unsafe {
        sys::nvrtcGetNumSupportedArchs(&raw mut capability_count).result()?;
        let mut capabilities = vec![0; capability_count as usize];
        sys::nvrtcGetSupportedArchs(capabilities.as_mut_ptr()).result()?;
        Ok(capabilities.contains(&capability))
    }
}
