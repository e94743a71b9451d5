//! Finds the commit that introduced a divergence.

mod candidate;
mod mark;
mod worktree;

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use schemars::JsonSchema;
use serde::Serialize;

pub use self::candidate::BisectCandidate;
pub use self::mark::{Mark, SkipReason};
use self::mark::{classify_commit, matches_target};
use self::worktree::Worktree;
use crate::comparison::{Attribution, ComparisonResult, Divergence, SummarySubject};
use crate::system::interrupt::{InterruptGuard, check_interrupt};
use crate::system::process::run_command;
use crate::system::progress;

pub struct Bisection<'a> {
    pub repository: &'a Path,
    pub good_revision: &'a str,
    pub bad_revision: &'a str,
    /// A shell command.
    pub build_command: &'a str,
    /// Compares the engine that has been built in a directory.
    pub compare_worktree: &'a dyn Fn(&Path) -> Result<ComparisonResult>,
    /// It is called with each commit that has been tested.
    pub on_commit: &'a dyn Fn(&Commit, &Mark),
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Commit {
    pub hash: String,
    pub subject: String,
}

/// Where a divergence was introduced.
#[derive(Clone, Debug)]
pub struct BisectResult {
    /// The commits that may be the first bad one, oldest first. There are several if commits were skipped.
    pub commits: Vec<Commit>,
    /// The divergence that was bisected, as the earliest known bad commit has it.
    pub divergence: Option<Divergence>,
}

impl Bisection<'_> {
    /// Returns the comparison of the earliest commit that is known to be bad, and the result of the search.
    pub fn find_first_bad_commit(&self) -> Result<(ComparisonResult, BisectResult)> {
        let _guard = InterruptGuard::new();
        let good_hash = worktree::resolve_revision(self.repository, self.good_revision)?;
        let bad_hash = worktree::resolve_revision(self.repository, self.bad_revision)?;
        ensure!(good_hash != bad_hash, "--good and --bad are the same commit");
        let worktree = Worktree::new(self.repository, &bad_hash)?;
        let (target, mut earliest_bad_result) = self.test_endpoints(&worktree, &good_hash, &bad_hash)?;
        worktree.start_bisect(&good_hash, &bad_hash)?;
        let mut tested_hashes = HashSet::from([bad_hash]);
        let is_finished = |tested: &HashSet<String>| {
            anyhow::Ok(worktree.list_remaining_commits()?.iter().all(|hash| tested.contains(hash)))
        };
        while !is_finished(&tested_hashes)? {
            let hash = worktree.get_next_commit()?;
            ensure!(tested_hashes.insert(hash.clone()), "git bisect selected {hash} a second time");
            let mark = match self.test_commit(&worktree, &hash)? {
                Ok(result) => {
                    let mark = classify_commit(&result, &target);
                    if matches!(mark, Mark::Bad) {
                        earliest_bad_result = result;
                    }
                    mark
                }
                Err(error) => Mark::Skip(SkipReason::Failed(error)),
            };
            (self.on_commit)(&read_commit(&worktree, &hash)?, &mark);
            // git fails when only skipped commits remain, which is expected, and when a merge base is bad, which is an error.
            let is_merge_base = !worktree.list_remaining_commits()?.contains(&hash);
            let mark_outcome = worktree.mark_commit(&mark.to_string(), &hash);
            if is_merge_base || !is_finished(&tested_hashes)? {
                mark_outcome?;
            }
        }
        let commits = worktree
            .list_remaining_commits()?
            .iter()
            .map(|hash| read_commit(&worktree, hash))
            .collect::<Result<_>>()?;
        let divergence =
            earliest_bad_result.divergences.iter().find(|divergence| matches_target(divergence, &target)).cloned();
        Ok((earliest_bad_result, BisectResult { commits, divergence }))
    }

    /// Returns the first divergence that the bad revision has and the good revision lacks, and the bad revision's result.
    fn test_endpoints(
        &self,
        worktree: &Worktree,
        good_hash: &str,
        bad_hash: &str,
    ) -> Result<(Divergence, ComparisonResult)> {
        let Self { good_revision, bad_revision, .. } = self;
        let bad_result =
            self.test_commit(worktree, bad_hash)?.with_context(|| format!("cannot test --bad {bad_revision}"))?;
        let divergences: Vec<_> = bad_result
            .divergences
            .iter()
            .filter(|divergence| divergence.attribution != Attribution::Reference)
            .collect();
        ensure!(
            !divergences.is_empty(),
            "--bad {bad_revision} does not diverge; check whether --good and --bad are swapped, or use --probe thorough or the failing prompt"
        );
        (self.on_commit)(&read_commit(worktree, bad_hash)?, &Mark::Bad);
        let good_result =
            self.test_commit(worktree, good_hash)?.with_context(|| format!("cannot test --good {good_revision}"))?;
        let target =
            divergences.iter().find(|divergence| matches!(classify_commit(&good_result, divergence), Mark::Good));
        let mark = classify_commit(&good_result, target.unwrap_or(&divergences[0]));
        let subject = SummarySubject::from(divergences[0]);
        ensure!(
            !matches!(mark, Mark::Bad),
            "--good {good_revision} also diverges at {subject}; choose an earlier revision"
        );
        (self.on_commit)(&read_commit(worktree, good_hash)?, &mark);
        let target = target.with_context(|| format!("cannot test --good {good_revision} at {subject}"))?;
        Ok(((*target).clone(), bad_result))
    }

    /// The inner error is a failure of the commit's build or engine, and the outer one a failure of the bisection.
    fn test_commit(&self, worktree: &Worktree, hash: &str) -> Result<Result<ComparisonResult>> {
        worktree.check_out_commit(hash)?;
        let outcome =
            self.build_worktree(worktree.get_path()).and_then(|()| (self.compare_worktree)(worktree.get_path()));
        check_interrupt().map(|()| outcome)
    }

    fn build_worktree(&self, directory: &Path) -> Result<()> {
        let _spinner = progress::start_spinner("building");
        let log_path = directory.with_extension("log");
        let log_file = File::create(&log_path)?;
        let mut command = worktree::create_isolated_command("sh");
        command.args(["-c", self.build_command]).current_dir(directory).stdout(log_file.try_clone()?).stderr(log_file);
        if run_command(&mut command, None)?.is_some_and(|status| status.success()) {
            return Ok(());
        }
        let log = String::from_utf8_lossy(&fs::read(log_path)?).into_owned();
        match log.lines().find(|line| line.contains("error")).or(log.trim_end().lines().next_back()) {
            Some(line) => bail!("the build failed: {}", line.trim()),
            None => bail!("the build failed"),
        }
    }
}

fn read_commit(worktree: &Worktree, hash: &str) -> Result<Commit> {
    Ok(Commit { hash: hash.into(), subject: worktree.read_subject(hash)? })
}
