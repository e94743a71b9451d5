//! The Rust conformance program of `tests/integration/recorders.rs`. The first argument selects the scenario. If the
//! second is `device`, the values are recorded from GPU memory.

use std::sync::{Arc, LazyLock};
use std::{env, process, thread};

use cudarc::driver::{CudaContext, DeviceRepr, ValidAsZeroBits};
use half::{bf16, f16};
use llama_parity::tap;
use llama_parity::trace::Element;

const WIDTH: usize = 5;

/// Returns `row_count` rows starting at `pos`, in which each value is `base` plus its index in the sequence.
fn create_rows<T>(base: usize, pos: usize, row_count: usize, convert: fn(f32) -> T) -> Vec<T> {
    (pos * WIDTH..(pos + row_count) * WIDTH).map(|index| convert((base + index) as f32)).collect()
}

#[track_caller]
fn record_checkpoint<T: Element + DeviceRepr + ValidAsZeroBits>(name: &str, values: &[T]) {
    if env::args().nth(2).is_none_or(|argument| argument != "device") {
        return tap::record(name, WIDTH, values);
    }
    static CONTEXT: LazyLock<Arc<CudaContext>> = LazyLock::new(|| CudaContext::new(0).unwrap());
    let stream = CONTEXT.new_stream().unwrap();
    let mut device_values = stream.clone_htod(values).unwrap();
    tap::record_device(&stream, name, WIDTH, &device_values);
    stream.memset_zeros(&mut device_values).unwrap();
}

fn run_forward_call(pos: usize, tokens: &[usize]) {
    let base = tokens[0];
    let row_count = tokens.len();
    tap::begin(pos, tokens);
    record_checkpoint("embedding", &create_rows(base, pos, row_count, f16::from_f32));
    for layer in 0..3 {
        record_checkpoint(&format!("blk.{layer}.attn_q"), &create_rows(base + layer, pos, row_count, bf16::from_f32));
        record_checkpoint(&format!("blk.{layer}.out"), &create_rows(base + layer, pos, row_count, f32::from));
    }
    record_checkpoint("logits", &[f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0, 0.1]);
    tap::end();
}

fn main() {
    match &*env::args().nth(1).unwrap() {
        "plain" => {
            tap::prompt("a \"b\"\n\\ é", &[7, 8, 9]);
            run_forward_call(0, &[7, 8, 9]);
            tap::sampled(10, Some("\t\"c"));
            run_forward_call(3, &[10]);
            tap::sampled(11, None);
            run_forward_call(0, &[20, 21]);
        }
        "threads" => thread::scope(|scope| {
            for token in 0..4 {
                scope.spawn(move || (0..20).for_each(|pos| run_forward_call(pos, &[token])));
            }
        }),
        "worker-thread" => {
            tap::begin(0, &[7, 8]);
            thread::spawn(|| record_checkpoint("blk.0.out", &create_rows(7, 0, 2, f32::from))).join().unwrap();
            tap::end();
        }
        "interleaved" => {
            for (pos, seq) in [(0, 5), (0, 2), (1, 5), (1, 2)] {
                tap::sequence(seq);
                run_forward_call(pos, &[seq as usize]);
            }
        }
        "batched" => {
            let for_each_sequence = |operation: fn(usize)| {
                for seq in [5, 2] {
                    tap::sequence(seq as u32);
                    operation(seq);
                }
            };
            for_each_sequence(|seq| tap::begin(0, &vec![seq; seq]));
            for_each_sequence(|seq| record_checkpoint("blk.0.out", &create_rows(seq, seq - 2, 2, f32::from)));
            for_each_sequence(|_| tap::end());
        }
        "killed" => {
            run_forward_call(0, &[7, 8, 9]);
            tap::begin(3, &[10]);
            record_checkpoint("embedding", &create_rows(10, 3, 1, f32::from));
            process::abort();
        }
        // "too-many-rows": two rows for a forward call of one token.
        _ => {
            tap::begin(0, &[7]);
            record_checkpoint("embedding", &create_rows(7, 0, 2, f32::from));
            tap::end();
        }
    }
    println!("done");
}
