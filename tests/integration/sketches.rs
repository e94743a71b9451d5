//! Sketches: traces that store signed sums of each row instead of its values.

use llama_parity::trace::sketch::compute_sketch;

use crate::common::{TestDirectory, assert_all_ok, get_location, read_trace_row};

#[test]
fn sketch_passes_a_healthy_run_and_detects_one_wrong_value() {
    for weight_type in ["F16", "Q8_0"] {
        let directory = TestDirectory::with_model(&format!("qwen2 --layers 2 --vocab 20000 --type {weight_type}"));
        let options = "-m model.gguf --detail layers --tokens 1,2,3,4,5,6";
        directory.run_checked(&format!("record llama.cpp {options} --sketch -o sketch.jsonl"));
        for candidate in ["llama.cpp", "rust:cpu"] {
            assert_eq!(assert_all_ok(&directory.run_compare(&format!("{candidate} sketch.jsonl {options}"), 0)), 5);
        }
        // The candidate is another engine, with other rounding. Without `-m`, no replay can detect the wrong value.
        let healthy_lines = directory.record_anonymous_trace(options);
        for (checkpoint, width, column) in
            [("blk.0.out", 256, 0), ("blk.1.out", 256, 255), ("logits", 20000, 12345), ("logits", 20000, 19999)]
        {
            let mut lines = healthy_lines.clone();
            let record = lines.iter_mut().find(|line| line["checkpoint"] == checkpoint).unwrap();
            let value = &mut record["values"][2 * width + column];
            *value = (value.as_f64().unwrap() + 10.0).into();
            directory.write_json_lines("trace.jsonl", &lines);
            let report = directory.run_compare("trace.jsonl sketch.jsonl", 1);
            assert_eq!(get_location(&report), (checkpoint, 2), "{weight_type}");
        }
    }
}

#[test]
fn sketch_matches_the_test_vector() {
    // SplitMix64 starts e220a8397b1dcdaf, 6e789e6aa1b965f4, 06c45d188009454f. These select sums 1, 2 and 0 of 4,
    // with the signs -, + and -.
    assert_eq!(compute_sketch(&[1.0, 10.0, 100.0], 4), [-100.0, -1.0, 10.0, 0.0]);
}

#[test]
fn sketch_of_qwen_is_smaller_than_a_megabyte() {
    // The layer count, width and vocabulary size of Qwen2.5-0.5B. The FFN size does not affect the trace size.
    let directory = TestDirectory::with_model("qwen2.5-0.5b --ffn 32 --type Q8_0");
    directory.run_checked("record llama.cpp -m model.gguf --detail layers --sketch -o sketch.jsonl");
    assert!(directory.read_bytes("sketch.jsonl").len() + directory.read_bytes("sketch.jsonl.bin").len() < 1_000_000);
    let trace = directory.open_trace("sketch.jsonl");
    assert_eq!(trace.iter_checkpoints().count(), 27);
    assert_eq!(read_trace_row(&trace, "logits", 0, 51).len(), 1024);
}
