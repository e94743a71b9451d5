//! Decides whether a fault of a side that loaded the original weights is in the GGUF or in that engine.

use crate::diagnosis::{DiagnosedFault, FaultExplanation};
use crate::fault::{Cause, FaultKind, HeadLayout};
use crate::graph::Graph;
use crate::trace::Trace;

use super::Explanation;

/// Returns the explanation in terms of the model file, if `trace` has the original weights and a wrong conversion would give
/// `fault`.
pub fn explain_as_file_fault(fault: &DiagnosedFault, trace: &Trace, graph: &Graph) -> Option<Explanation> {
    // The file is the same in every forward call.
    if !trace.has_original_weights() || fault.scope.positions.depends_on_calls() {
        return None;
    }
    // Original weights have the halves layout, so a conversion permutes Q and K only if the graph's layout is interleaved.
    let expected = graph.find_first_rope().map_or(HeadLayout::Halves, |rope| HeadLayout::from_pairing(rope.pairing));
    let cause = fault.explanation.get_cause();
    let is_in_file = match (cause, &fault.explanation) {
        (Cause::NonFinite | Cause::Precision | Cause::StaleBuffer, _) => false,
        _ if trace.get_header().is_some_and(|header| header.defines_model) => true,
        // If the permutation is away from the graph's layout, the file is correct and the engine is not.
        (_, FaultExplanation::Hypothesis { fault, .. })
            if let FaultKind::HeadPermutation { layout, .. } = fault.kind =>
        {
            layout == expected
        }
        (Cause::RopePairing, _) => expected == HeadLayout::Interleaved,
        (
            Cause::WrongWeight
            | Cause::WeightTransposed
            | Cause::BiasMissing
            | Cause::NormOffset
            | Cause::Dequantization,
            _,
        ) => true,
        (Cause::OutputScale | Cause::TailDropped | Cause::Unknown, _) => {
            fault.suspect_range.is_none() && graph.nodes[fault.local_error.node_id].op.get_weight().is_some()
        }
        _ => false,
    };
    is_in_file.then(|| match cause {
        Cause::RopePairing | Cause::QkPermutation => Explanation::FileHeadLayout { expected },
        _ => Explanation::OriginalModel { fault: fault.explanation.clone() },
    })
}
