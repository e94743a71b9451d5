//! Records a baseline: a trace with a sketch of each row, which is small enough to commit.

use anyhow::{Result, ensure};

use super::{EngineSettings, Probe, Source, TraceOutput, record_temporary_trace};
use crate::graph::Model;
use crate::trace::{RecordInfo, Recorder, Selection, Trace};

/// Writes a baseline of `source`, which is an engine to run on `probe` or a stored trace. `validate_trace` is called with
/// the full trace before anything is written.
pub fn record_baseline(
    source: &Source,
    model: &Model,
    settings: &EngineSettings,
    probe: &Probe,
    output: TraceOutput,
    validate_trace: impl FnOnce(&Trace) -> Result<()>,
) -> Result<()> {
    let mut trace = if let Source::Trace(path) = source {
        Trace::open_with_display_path(path, path, &model.list_custom_checkpoints())?
    } else {
        let record = |output: TraceOutput| source.record_probe(model, settings, probe, output);
        let (trace, failure) = record_temporary_trace("the engine's trace", model, output.selection, record)?;
        failure.map_or(Ok(trace), Err)?
    };
    validate_trace(&trace)?;
    if let Source::Command(command) = source {
        ensure!(
            probe.reconcile_trace(&mut trace),
            "cmd:{command} did not feed all the tokens in PARITY_PROBE, which a baseline requires"
        );
    }
    write_sketches(&trace, output)
}

/// Writes the tokens of `trace`, and a sketch of each selected row.
fn write_sketches(trace: &Trace, output: TraceOutput) -> Result<()> {
    ensure!(!trace.is_truncated(), "{} is truncated", trace.get_path().display());
    let header = trace.get_header().cloned().unwrap_or_default();
    let recorder = Recorder::create(output.path, &header, Selection::default(), output.encoding)?;
    for call in Probe::from_trace(trace)?.iter_calls() {
        recorder.tokens(call.start, &call.tokens)?;
    }
    for checkpoint in trace.iter_checkpoints().filter(|&checkpoint| output.selection.covers_checkpoint(checkpoint)) {
        for record in trace.get_records(checkpoint) {
            if !record.is_complete() || checkpoint.is_ragged() {
                let message =
                    format!("{checkpoint} cannot be sketched: a sketch requires complete rows of equal width");
                return Err(trace.create_record_error(record, message).into());
            }
            let entry = RecordInfo::new(checkpoint, record.start, record.value_count, record.dtype);
            recorder.record_sketch(&entry, &trace.read_values(record)?)?;
        }
    }
    for end in trace.list_record_ends() {
        recorder.end(end)?;
    }
    Ok(())
}
