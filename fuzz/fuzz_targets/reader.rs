//! Parses arbitrary bytes as a trace, and reads every record. The side file starts at the first zero byte.
#![no_main]

use std::hint::black_box;

use llama_parity::trace::{Checkpoint, Trace};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (text, side_file) = bytes.split_at(bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len()));
    let Ok(mut trace) = Trace::from_bytes(text.into(), side_file.into()) else { return };
    trace.renumber_sequences_from(side_file.len() as u32 % 3);
    for checkpoint in trace.iter_checkpoints() {
        let mut rows = trace.rows(checkpoint);
        for position in rows.iter_positions() {
            let record = rows.find_record(position).expect("every listed position has a record");
            if let Ok(row) = rows.get(position) {
                assert!(checkpoint.is_ragged() || row.len() == record.value_count);
            }
        }
    }
    for record in trace.iter_records().chain(trace.get_weights().values()) {
        if let Ok(values) = trace.read_values(record) {
            assert_eq!(values.len(), record.row_count * record.value_count);
        }
    }
    black_box((trace.is_truncated(), trace.list_call_boundaries(), trace.describe_progress(), trace.get_name()));
    black_box(trace.iter_unknown_names().map(Checkpoint::find_nearest).count());
});
