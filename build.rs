//! Compiles the shim in `vendor/` against the pinned llama.cpp, and generates its Rust bindings.

#[cfg(feature = "harness")]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    use std::env;
    use std::path::PathBuf;

    println!("cargo::rerun-if-changed=vendor");
    let include_directory = PathBuf::from(env::var("DEP_LLAMA_ROOT")?).join("include");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .include(include_directory)
        .file("vendor/shim.cpp")
        .try_compile("parity_shim")?;
    let bindings = bindgen::builder().header("vendor/shim.h").allowlist_item("parity_.*").generate()?;
    Ok(bindings.write_to_file(PathBuf::from(env::var("OUT_DIR")?).join("shim.rs"))?)
}

#[cfg(not(feature = "harness"))]
fn main() {}
