//! Runs a comparison from its sources to its result, with any repeated runs of the candidate.

use anyhow::{Error, Result, ensure};

use super::collector::{SideTraces, TraceCollector};
use super::{
    ComparisonInput, ComparisonRequest, ComparisonResult, DiffDetails, RepeatResult, RunDifference, Side, Verdict,
    Warning, compare_traces,
};
use crate::graph::CheckpointOrder;
use crate::llama_cpp::Tokenizer;
use crate::source::Source;

/// Runs a comparison. A failure of an engine is an error.
pub fn run_comparison(request: &ComparisonRequest) -> Result<ComparisonResult> {
    let (result, engine_failure) = run_with_partial_report(request)?;
    engine_failure.map_or(Ok(result), Err)
}

/// Runs a comparison. If an engine fails after recording something, this returns the result on that, and the failure.
pub fn run_with_partial_report(request: &ComparisonRequest) -> Result<(ComparisonResult, Option<Error>)> {
    let candidate = &request.sources[Side::Candidate];
    ensure!(
        request.settings.fault.is_none() || matches!(candidate, Source::Live(_)),
        "--inject needs the rust engine as the candidate"
    );
    ensure!(
        request.run_count == 1 || !matches!(candidate, Source::Trace(_)),
        "--repeat needs an engine as the candidate"
    );
    let mut collector = TraceCollector::new(request);
    match collect_and_compare(request, &mut collector) {
        Ok(result) => Ok((result, collector.engine_failure)),
        // A partial trace may be too short to compare. The engine's failure is then the cause.
        Err(error) => Err(collector.engine_failure.unwrap_or(error)),
    }
}

fn collect_and_compare(request: &ComparisonRequest, collector: &mut TraceCollector) -> Result<ComparisonResult> {
    let [candidate, reference] = collector.collect_both_sides()?;
    let (first_difference, most_different_run) = repeat_candidate(request, collector, &candidate, &reference)?.unzip();
    let mut result = compare_sides(request, collector, [&candidate, &reference])?;
    // Another order of summation also makes runs differ, so only the verdict on the other run shows a race.
    if result.get_verdict() != Verdict::Diverged
        && let Some(other_run) = most_different_run
    {
        let other_result = compare_sides(request, collector, [&other_run, &reference])?;
        if other_result.get_verdict() != Verdict::Pass {
            result = other_result;
        }
    }
    if result.get_verdict() == Verdict::Pass
        && first_difference.is_some_and(|difference| difference.max_relative_l2.is_infinite())
    {
        result.diagnostics.add_warning(Warning::RunsRecordedDifferentRows);
    }
    result.repeat = (request.run_count > 1).then_some(RepeatResult { run_count: request.run_count, first_difference });
    Ok(result)
}

/// Runs the candidate `run_count - 1` more times. Returns the first difference from `first_run`, and the run that differs most.
fn repeat_candidate(
    request: &ComparisonRequest,
    collector: &mut TraceCollector,
    first_run: &SideTraces,
    reference: &SideTraces,
) -> Result<Option<(RunDifference, SideTraces)>> {
    let order = CheckpointOrder::new(request.model.and_then(|model| model.get_graph().ok()));
    let mut found = None::<(RunDifference, SideTraces)>;
    for _ in 1..request.run_count {
        let run = collector.rerun_candidate(reference)?;
        let mut differences = Vec::from_iter(RunDifference::from_traces(&first_run.trace, &run.trace, &order)?);
        if let (Some(first_fused), Some(fused)) = (&first_run.fused_trace, &run.fused_trace) {
            differences.extend(RunDifference::from_traces(first_fused, fused, &order)?);
        }
        let Some(difference) = differences.into_iter().reduce(|a, b| a.merge_with(b, &order)) else { continue };
        found = Some(match found {
            Some((earlier, earlier_run)) => {
                let most_different_run =
                    if difference.max_relative_l2 > earlier.max_relative_l2 { run } else { earlier_run };
                (earlier.merge_with(difference, &order), most_different_run)
            }
            None => (difference, run),
        });
    }
    Ok(found)
}

fn compare_sides(
    request: &ComparisonRequest,
    collector: &mut TraceCollector,
    sides: [&SideTraces; 2],
) -> Result<ComparisonResult> {
    let input = ComparisonInput {
        sides: sides.map(SideTraces::as_input),
        model: request.model,
        selection: &request.selection,
        fixed_tolerance: request.fixed_tolerance,
    };
    let mut tokenizer = collector.tokenizer.as_mut().and_then(Tokenizer::as_available);
    let mut result = compare_traces(&input, tokenizer.as_deref_mut())?;
    if request.includes_diff_details {
        result.diff_details = Some(DiffDetails::new(&input, &result.checkpoints, tokenizer)?);
    }
    result.diagnostics.warnings.extend_from_slice(&collector.diagnostics.warnings);
    result.diagnostics.notes.extend_from_slice(&collector.diagnostics.notes);
    Ok(result)
}
