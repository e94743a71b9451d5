//! Builds of llama.cpp other than the pinned one.

use std::env;

use crate::common::{TestDirectory, assert_all_ok, get_smollm2_path};

#[test]
#[ignore = "needs the builds of scripts/releases, and the files of scripts/models"]
fn oldest_and_newest_conda_forge_builds_match_each_other() {
    let directory = TestDirectory::new();
    let prefix = env::var("PARITY_RELEASES").expect("PARITY_RELEASES must be set to the output of scripts/releases");
    let sides = format!("'llama.cpp@{prefix}/oldest' 'llama.cpp@{prefix}/newest'");
    for variant in ["f16", "q4_k_m"] {
        let report = directory.run_compare(&format!("{sides} -m {}", get_smollm2_path(variant)), 0);
        assert_eq!(assert_all_ok(&report), 453);
        for (side, build_number) in [("candidate", "5649"), ("reference", "9222")] {
            assert!(report[side]["build"].as_str().unwrap().contains(build_number));
            assert!(report[side]["device"].is_string());
        }
    }
    directory.run_checked("synth qwen3 --layers 2 -o model.gguf");
    assert_eq!(assert_all_ok(&directory.run_compare(&format!("{sides} -m model.gguf --probe thorough"), 0)), 37);
}
