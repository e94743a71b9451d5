//! What a report is written from.

use crate::bisect::BisectResult;
use crate::comparison::{ComparisonResult, Divergence};

pub struct Report {
    pub result: ComparisonResult,
    /// The model, as `-m` named it.
    pub model_name: Option<String>,
    /// The shell command that repeats the run.
    pub command: String,
    pub bisect: Option<BisectResult>,
}

impl Report {
    /// Returns the divergence that the report leads with: the one that was bisected, or else the first in graph order.
    pub(super) fn get_first_divergence(&self) -> Option<&Divergence> {
        match &self.bisect {
            Some(bisect) => bisect.divergence.as_ref(),
            None => self.result.divergences.first(),
        }
    }
}
