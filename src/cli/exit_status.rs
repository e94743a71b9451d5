//! The exit statuses of the program.

use crate::comparison::Verdict;
use crate::suite::CaseStatus;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExitStatus {
    Success = 0,
    Diverged = 1,
    Error = 2,
    Inconclusive = 3,
}

impl From<Verdict> for ExitStatus {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Pass => Self::Success,
            Verdict::Diverged => Self::Diverged,
            Verdict::Inconclusive => Self::Inconclusive,
        }
    }
}

impl From<CaseStatus> for ExitStatus {
    fn from(status: CaseStatus) -> Self {
        match status {
            CaseStatus::Pass => Self::Success,
            CaseStatus::Diverged => Self::Diverged,
            CaseStatus::Error => Self::Error,
            CaseStatus::Inconclusive => Self::Inconclusive,
        }
    }
}
