//! Locates a user's build of llama.cpp, and compiles the shim against it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::system::temporary::TemporaryDirectory;
use crate::system::{cache, progress};

const SHIM_SOURCES: [(&str, &str); 2] =
    [("shim.h", include_str!("../../vendor/shim.h")), ("shim.cpp", include_str!("../../vendor/shim.cpp"))];

/// The subdirectories of a build that may contain shared libraries, in search order.
const LIBRARY_SUBDIRECTORIES: [&str; 4] = ["lib", "lib64", "bin", "src"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Build {
    pub(super) directory: PathBuf,
    /// The version, if conda or CMake metadata records it.
    pub(super) release: Option<String>,
    /// The shim, as a shared library that is linked against this build.
    pub(super) shim_path: PathBuf,
    /// The directories to search for dynamically loaded backends.
    pub(super) backend_directories: Vec<PathBuf>,
}

impl Build {
    /// Opens the build in `directory`: an install prefix, a CMake build tree, or a checkout with a build tree in
    /// `build`. Compiles the shim against it, unless that is cached.
    pub fn from_directory(directory: &Path) -> Result<Self> {
        Self::prepare_shim(directory).with_context(|| format!("cannot use the llama.cpp in {}", directory.display()))
    }

    fn prepare_shim(directory: &Path) -> Result<Self> {
        let mut directory = directory.canonicalize()?;
        if directory.join("build/CMakeCache.txt").exists() {
            directory.push("build");
        }
        let search_paths = LIBRARY_SUBDIRECTORIES.map(|subdirectory| directory.join(subdirectory));
        let library_name = format!("libllama{}", env::consts::DLL_SUFFIX);
        let Some(library_directory) = search_paths.iter().find(|path| path.join(&library_name).exists()) else {
            bail!(
                "{library_name} not found in {}; build llama.cpp with -DBUILD_SHARED_LIBS=ON",
                LIBRARY_SUBDIRECTORIES.join(", ")
            );
        };
        let include_directories = find_include_directories(&directory)?;
        let modification_time = fs::metadata(library_directory.join(&library_name))?.modified()?;
        let mut cache_key = format!("{SHIM_SOURCES:?}{library_directory:?}{modification_time:?}");
        for include_directory in &include_directories {
            for header_name in ["llama.h", "ggml.h"] {
                cache_key += &fs::read_to_string(include_directory.join(header_name)).unwrap_or_default();
            }
        }
        let shim_path =
            cache::get_or_create_file("shims", cache_key.as_bytes(), env::consts::DLL_EXTENSION, |output_path| {
                compile_shim(&include_directories, library_directory, output_path)
            })?;
        Ok(Self {
            backend_directories: search_paths.into_iter().filter(|path| path.is_dir()).collect(),
            // conda builds llama.cpp in its own git repository, so CMake's build number and commit are wrong there.
            release: read_conda_release(&directory).or_else(|| read_cmake_release(&directory)),
            directory,
            shim_path,
        })
    }
}

fn read_conda_release(directory: &Path) -> Option<String> {
    let entries = fs::read_dir(directory.join("conda-meta")).ok()?.flatten();
    let releases = entries.filter_map(|entry| {
        Some(entry.file_name().to_str()?.strip_prefix("llama.cpp-")?.strip_suffix(".json")?.to_owned())
    });
    releases.last()
}

fn read_cmake_release(directory: &Path) -> Option<String> {
    let config = ["", "lib/cmake/llama", "lib64/cmake/llama"]
        .iter()
        .find_map(|subdirectory| fs::read_to_string(directory.join(subdirectory).join("llama-config.cmake")).ok())?;
    let find_value =
        |prefix| config.lines().find_map(|line| Some(line.strip_prefix(prefix)?.trim_end_matches(')').trim()));
    Some(format!("build {}, commit {}", find_value("set(LLAMA_BUILD_NUMBER")?, find_value("set(LLAMA_BUILD_COMMIT")?))
}

/// Returns the directories of llama.h and ggml's headers. For a build tree, they are in the source directory that
/// CMakeCache.txt names.
fn find_include_directories(directory: &Path) -> Result<Vec<PathBuf>> {
    let cmake_cache = fs::read_to_string(directory.join("CMakeCache.txt")).unwrap_or_default();
    let source_directory = cmake_cache
        .lines()
        .find_map(|line| line.strip_prefix("llama.cpp_SOURCE_DIR:STATIC="))
        .map_or(directory, Path::new);
    let include_directory = source_directory.join("include");
    ensure!(include_directory.join("llama.h").exists(), "llama.h not found in {}", include_directory.display());
    Ok(vec![include_directory, source_directory.join("ggml/include")])
}

fn compile_shim(include_directories: &[PathBuf], library_directory: &Path, output_path: &Path) -> Result<()> {
    let _spinner = progress::start_spinner("compiling the llama.cpp shim");
    let source_directory = TemporaryDirectory::new()?;
    for (file_name, source) in SHIM_SOURCES {
        fs::write(source_directory.get_file_path(file_name), source)?;
    }
    let compiler = env::var_os("CXX").unwrap_or("c++".into());
    let mut command = Command::new(&compiler);
    command.args(["-std=c++17", "-O1", "-shared", "-fPIC", "-o"]).arg(output_path);
    command.arg(source_directory.get_file_path("shim.cpp"));
    for include_directory in include_directories {
        command.arg("-I").arg(include_directory);
    }
    command.arg("-L").arg(library_directory).args(["-lllama", "-lggml", "-lggml-base"]);
    command.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(library_directory);
    if cfg!(target_os = "linux") {
        // DT_RPATH, unlike DT_RUNPATH, takes precedence over LD_LIBRARY_PATH and applies to transitive dependencies.
        command.arg("-Wl,--disable-new-dtags");
    }
    let output = command.output().with_context(|| format!("cannot run the C++ compiler, {}", compiler.display()))?;
    let log = String::from_utf8_lossy(&output.stderr);
    let first_error =
        log.lines().find(|line| line.contains("error") || line.contains("cannot find")).unwrap_or(log.trim());
    ensure!(output.status.success(), "the shim does not compile against this build: {first_error}");
    Ok(())
}
