//! `tap::assert_parity`.

use std::panic::{self, AssertUnwindSafe};
use std::process::Command;
use std::{env, thread};

use llama_parity::tap;
use llama_parity::trace::{Checkpoint, Position};

use crate::common::{CommandOutput, TestDirectory, get_binary_path};

/// Runs the current test again in a child process that has `PARITY_BIN` set, and asserts that it passes.
///
/// Setting the variable in this process would be a data race, and would change the behavior of other tests.
fn rerun_test_with_binary_path() {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]).env("PARITY_BIN", get_binary_path());
    let output = CommandOutput::from_command(&mut command);
    assert!(output.status == 0 && output.stdout.contains(" 1 passed;"), "{}{}", output.stdout, output.stderr);
}

#[test]
fn assert_parity_panics_with_the_report() {
    if env::var_os("PARITY_BIN").is_none() {
        return rerun_test_with_binary_path();
    }
    let directory = TestDirectory::with_model("llama");
    let model_path = directory.get_path("model.gguf");
    let run_engine = |options: &str| {
        directory.run_checked(&format!("record rust:cpu -m model.gguf -o trace.jsonl --tokens 5,6,7 {options}"));
        let trace = directory.open_trace("trace.jsonl");
        for pos in 0..3 {
            tap::begin(pos, &[5 + pos]);
            for checkpoint in trace.iter_checkpoints().filter(|&checkpoint| checkpoint != Checkpoint::Embedding) {
                let row = trace.rows(checkpoint).get(Position::new(pos)).unwrap().to_vec();
                tap::record(checkpoint, row.len(), &row);
            }
            tap::end();
            // Simulates a concurrent test, whose calls must not be recorded in this test's trace.
            thread::spawn(|| tap::begin(0, &[9, 9])).join().unwrap();
        }
    };
    let catch_panic_message = |engine: &dyn Fn()| {
        let payload = panic::catch_unwind(AssertUnwindSafe(|| tap::assert_parity(&model_path, engine))).unwrap_err();
        *payload.downcast::<String>().unwrap()
    };
    tap::assert_parity(&model_path, || run_engine(""));
    let message = catch_panic_message(&|| run_engine("--inject gate-up-swapped"));
    assert!(message.starts_with("DIVERGED  blk.0.ffn_act"), "{message}");
    assert!(message.contains("tests/integration/assertion.rs:"), "{message}");
    assert!(catch_panic_message(&|| ()).contains("recorded nothing"));
}
