//! The JSON report and its schema. Its keys are a public contract, and are independent of the names in the code.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::Report;
use super::messages::{
    describe_coverage_gap, describe_divergence, describe_evidence, describe_help, describe_method, describe_note,
    describe_scope, describe_warning, format_prompt, group_formats_by_name, name_format,
};
use crate::bisect::Commit;
use crate::comparison::{
    Attribution, CheckpointStatus, CheckpointSummary, CoverageGap, DiffMetrics, Divergence, Explanation,
    LogitAgreement, Method, NoReplayReason, Note, RepeatResult, SideSummary, SummarySubject, Verdict, Warning,
};
use crate::diagnosis::FaultScope;
use crate::fault::Cause;
use crate::replay::RowError;
use crate::trace::{Checkpoint, CheckpointKind, FORMAT_VERSION, Header};

/// The schema's type for a serialized diagnostic.
type Object = Map<String, Value>;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Report")]
struct ReportJson<'a> {
    parity: u32,
    verdict: Verdict,
    first_divergence: Option<DivergenceJson<'a>>,
    /// Each independent fault once, in graph order.
    divergences: Vec<DivergenceJson<'a>>,
    #[serde(flatten)]
    bisect: Option<BisectJson<'a>>,
    /// Why the evidence cannot support a pass.
    #[serde(rename = "doubts")]
    warnings: Vec<String>,
    /// Facts about the evidence that do not change the verdict.
    notes: Vec<String>,
    /// The code paths that the candidate's run did not exercise.
    not_exercised: Vec<String>,
    details: DetailsJson<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    repeat: Option<&'a RepeatResult>,
    /// The tokens as text, or as ids for a model with no tokenizer.
    prompt: Option<String>,
    /// Whether there was a replay, or only a diff.
    replayed: bool,
    /// The magnitude of error that would have been detected.
    method: String,
    /// The model, as `-m` named it.
    model: Option<&'a str>,
    /// The command line that repeats the run.
    command: &'a str,
    candidate: SideJson<'a>,
    reference: SideJson<'a>,
    checkpoints: Vec<CheckpointJson<'a>>,
}

/// The diagnostics as data. Each object has an `id`, and the numbers that its sentence has.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Details")]
struct DetailsJson<'a> {
    /// One for each of `doubts`.
    #[schemars(with = "Vec<Object>")]
    warnings: &'a [Warning],
    /// One for each of `notes`.
    #[schemars(with = "Vec<Object>")]
    notes: &'a [Note],
    /// One for each of `not_exercised`.
    #[schemars(with = "Vec<Object>")]
    not_exercised: &'a [CoverageGap],
    /// Why the candidate was not replayed, if it was not.
    #[schemars(with = "Option<Object>")]
    no_replay: Option<&'a NoReplayReason>,
}

/// Where `bisect` found that the first divergence was introduced.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Bisect")]
struct BisectJson<'a> {
    /// The full hash, or null if skipped commits leave several.
    commit: Option<&'a str>,
    /// Each commit that it could be, oldest first.
    commits: &'a [Commit],
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Divergence")]
struct DivergenceJson<'a> {
    /// A checkpoint, or a recorded weight.
    checkpoint: String,
    position: usize,
    seq: u32,
    side: Attribution,
    cause: CauseJson<'a>,
    /// The local error and its tolerance, and the error that remains with the cause applied.
    #[serde(skip_serializing_if = "Option::is_none")]
    evidence: Option<String>,
    /// The first and the last op that may have the fault, if the trace is too sparse to identify one.
    #[serde(skip_serializing_if = "Option::is_none")]
    range: Option<[Checkpoint; 2]>,
    /// What to record in order to narrow `range`.
    #[serde(rename = "advice", skip_serializing_if = "Option::is_none")]
    help: Option<String>,
    /// The source location in the engine that recorded the row.
    #[serde(skip_serializing_if = "Option::is_none")]
    origin: Option<&'a str>,
    /// Whether it appears only with kernel fusion on.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    fused_only: bool,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Explanation")]
struct CauseJson<'a> {
    id: Cause,
    summary: String,
    /// The layers, positions and heads that have the fault. The summary includes this.
    #[serde(skip_serializing_if = "Option::is_none")]
    scope: Option<String>,
    /// The summary as data. It has a `type`, and the numbers that the summary has.
    #[schemars(with = "Object")]
    details: &'a Explanation,
    /// The scope as data.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Object>")]
    scope_details: Option<&'a FaultScope>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Side")]
struct SideJson<'a> {
    /// The engine's name, or else the trace's path.
    name: &'a str,
    #[serde(flatten)]
    header: &'a Header,
    /// The inferred numeric formats, each with the checkpoint kinds that have it.
    #[serde(rename = "arithmetic")]
    #[schemars(with = "BTreeMap<String, Vec<String>>")]
    formats: BTreeMap<String, BTreeSet<CheckpointKind>>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "CheckpointReport")]
struct CheckpointJson<'a> {
    /// A name from a trace, which need not be a valid checkpoint.
    checkpoint: String,
    status: CheckpointStatus,
    /// For a name that is no checkpoint, the most similar one that is.
    #[serde(skip_serializing_if = "Option::is_none")]
    nearest: Option<Checkpoint>,
    /// The number of rows that were compared.
    positions: usize,
    #[serde(flatten)]
    metrics: Option<DiffMetrics>,
    /// With no replay, the diff threshold of the worst row.
    #[serde(rename = "limit", skip_serializing_if = "Option::is_none")]
    threshold: Option<f64>,
    #[serde(flatten)]
    agreement: Option<&'a LogitAgreement>,
    /// The worst row of the side that has a fault, or else of the candidate.
    #[serde(flatten)]
    local_error: Option<LocalErrorJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    candidate: Option<LocalErrorJson>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reference: Option<LocalErrorJson>,
}

/// The row with the highest ratio of local error to tolerance. Both are relative to the RMS of the row.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "LocalError")]
struct LocalErrorJson {
    /// The local error: the RMS of the recorded values minus their f64 replay.
    #[serde(rename = "own_error")]
    local_error: f64,
    /// The tolerance: the largest local error that rounding explains.
    #[serde(rename = "budget")]
    tolerance: f64,
    /// The numeric format that gave the tolerance.
    #[serde(rename = "arithmetic")]
    format: String,
}

impl<'a> From<&'a Report> for ReportJson<'a> {
    fn from(report: &'a Report) -> Self {
        let result = &report.result;
        let diagnostics = &result.diagnostics;
        let [candidate, reference] = result.sides.each_ref().map(SideJson::from);
        let bisect = report.bisect.as_ref().map(|bisect| BisectJson {
            commit: if let [commit] = &bisect.commits[..] { Some(&commit.hash) } else { None },
            commits: &bisect.commits,
        });
        Self {
            parity: FORMAT_VERSION,
            verdict: result.get_verdict(),
            first_divergence: report.get_first_divergence().map(Into::into),
            divergences: result.divergences.iter().map(Into::into).collect(),
            bisect,
            warnings: diagnostics.warnings.iter().map(describe_warning).collect(),
            notes: diagnostics.notes.iter().map(describe_note).collect(),
            not_exercised: result.coverage_gaps.iter().map(describe_coverage_gap).collect(),
            details: DetailsJson {
                warnings: &diagnostics.warnings,
                notes: &diagnostics.notes,
                not_exercised: &result.coverage_gaps,
                no_replay: if let Method::DiffOnly { reason, .. } = &result.method { Some(reason) } else { None },
            },
            repeat: result.repeat.as_ref(),
            prompt: format_prompt(result),
            replayed: result.method.has_replay(),
            method: describe_method(&result.method),
            model: report.model_name.as_deref(),
            command: &report.command,
            candidate,
            reference,
            checkpoints: result.checkpoints.iter().map(Into::into).collect(),
        }
    }
}

impl<'a> From<&'a Divergence> for DivergenceJson<'a> {
    fn from(divergence: &'a Divergence) -> Self {
        Self {
            checkpoint: SummarySubject::from(divergence).to_string(),
            position: divergence.position.pos,
            seq: divergence.position.seq,
            side: divergence.attribution,
            cause: CauseJson {
                id: divergence.get_cause(),
                summary: describe_divergence(divergence),
                scope: divergence.scope.as_ref().and_then(describe_scope),
                details: &divergence.explanation,
                scope_details: divergence.scope.as_ref(),
            },
            evidence: describe_evidence(divergence),
            range: divergence.suspect_range.as_ref().map(|range| [range.first, range.last]),
            help: describe_help(divergence),
            origin: divergence.origin.as_deref(),
            fused_only: divergence.is_fused_only,
        }
    }
}

impl<'a> From<&'a SideSummary> for SideJson<'a> {
    fn from(side: &'a SideSummary) -> Self {
        Self { name: &side.name, header: &side.header, formats: group_formats_by_name(side) }
    }
}

impl<'a> From<&'a CheckpointSummary> for CheckpointJson<'a> {
    fn from(summary: &'a CheckpointSummary) -> Self {
        let [candidate, reference] = summary.worst_local_errors.map(|row| row.map(Into::into));
        Self {
            checkpoint: summary.subject.to_string(),
            status: summary.status,
            nearest: if let SummarySubject::Unknown { nearest, .. } = summary.subject { Some(nearest) } else { None },
            positions: summary.position_count,
            metrics: summary.metrics,
            threshold: summary.get_diff_threshold(),
            agreement: summary.agreement.as_ref(),
            local_error: summary.worst_local_error.map(Into::into),
            candidate,
            reference,
        }
    }
}

impl From<RowError> for LocalErrorJson {
    fn from(row: RowError) -> Self {
        Self {
            local_error: row.get_relative_error(),
            tolerance: row.get_relative_tolerance(),
            format: name_format(row.format),
        }
    }
}

pub fn write_json(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    write_pretty_json(&ReportJson::from(report), out)
}

pub fn write_pretty_json(value: &impl Serialize, out: &mut dyn Write) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, value)?;
    writeln!(out)
}

/// Returns the JSON Schema of what [`write_json`] writes.
pub fn create_report_schema() -> Schema {
    // A number that is not finite is written as null.
    let allow_null_numbers = RecursiveTransform(|schema: &mut Schema| {
        if schema.get("type").is_some_and(|kind| kind == "number") {
            schema.insert("type".into(), json!(["number", "null"]));
        }
    });
    let settings = SchemaSettings::default().for_serialize().with_transform(allow_null_numbers);
    settings.into_generator().into_root_schema_for::<ReportJson>()
}
