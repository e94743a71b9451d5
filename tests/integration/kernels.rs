//! Compilation of the CUDA kernels, which requires NVRTC and no GPU.

use llama_parity::engine::cuda::{DeviceProperties, compile_kernels};

use crate::common::TestDirectory;

#[test]
#[ignore = "needs the library of scripts/nvrtc"]
fn every_kernel_compiles_for_turing_and_hopper() {
    let unaligned_model = "qwen2 --width 140 --heads 14 --ffn 301 --type BF16";
    for model in ["qwen3 --type Q4_K_M", "llama --type F32", unaligned_model, "gemma3", "gpt2", "qwen3moe --type Q8_0"]
    {
        let directory = TestDirectory::with_model(model);
        let graph = directory.open_model().require_graph().unwrap().clone();
        for capability in [75, 90] {
            let device = DeviceProperties { compute_capability: capability, sm_count: 40, max_shared_bytes: 64 << 10 };
            let images = compile_kernels(&graph, device).unwrap();
            assert!(images.len() >= 10, "{model} for {capability}");
            assert!(images.iter().all(|image| image.starts_with(b"\x7fELF")), "{model} for {capability}");
        }
    }
}
