//! A temporary git worktree, which has its own `git bisect` state.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf, absolute};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

/// Creates a command without the environment variables that would redirect git to the user's checkout.
pub fn create_isolated_command(program: &str) -> Command {
    let mut command = Command::new(program);
    for name in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"] {
        command.env_remove(name);
    }
    command
}

/// Runs git in `directory`, and returns its trimmed standard output.
fn run_git(directory: &Path, arguments: &[&str]) -> Result<String> {
    let mut command = create_isolated_command("git");
    // The user's hooks apply to their own checkout only.
    command.arg("-C").arg(directory).args(["-c", "core.hooksPath=/dev/null"]).args(arguments);
    // In a separate process group, git does not receive the terminal's Ctrl-C in the middle of an operation.
    command.process_group(0);
    let output = command.stdin(Stdio::null()).output().context("cannot run git")?;
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
    ensure!(output.status.success(), "git {}: {}", arguments[0], if stderr.is_empty() { stdout } else { stderr });
    Ok(stdout)
}

/// Returns the full commit hash of `revision`.
pub fn resolve_revision(repository: &Path, revision: &str) -> Result<String> {
    // This fails with git's own message if `repository` is not one.
    run_git(repository, &["rev-parse", "--git-dir"])?;
    run_git(repository, &["rev-parse", "--verify", "--end-of-options", &format!("{revision}^{{commit}}")])
        .ok()
        .with_context(|| format!("{revision} is not a commit"))
}

pub struct Worktree {
    repository: PathBuf,
    path: String,
    _temporary_directory: TempDir,
}

impl Worktree {
    pub fn new(repository: &Path, hash: &str) -> Result<Self> {
        let temporary_directory = tempfile::tempdir().context("cannot create a temporary directory")?;
        let path = absolute(temporary_directory.path().join("parity-bisect"))?.to_string_lossy().into_owned();
        run_git(repository, &["worktree", "add", "--detach", &path, hash])?;
        Ok(Self { repository: repository.into(), path, _temporary_directory: temporary_directory })
    }

    pub fn get_path(&self) -> &Path {
        Path::new(&self.path)
    }

    fn run_git(&self, arguments: &[&str]) -> Result<String> {
        run_git(self.get_path(), arguments)
    }

    /// Untracked files are kept, so that builds are incremental.
    pub fn check_out_commit(&self, hash: &str) -> Result<()> {
        self.run_git(&["checkout", "--force", "--detach", hash]).map(drop)
    }

    pub fn read_subject(&self, hash: &str) -> Result<String> {
        self.run_git(&["log", "-1", "--no-show-signature", "--format=%s", hash])
    }

    pub fn start_bisect(&self, good_hash: &str, bad_hash: &str) -> Result<()> {
        self.run_git(&["bisect", "start", "--no-checkout", bad_hash, good_hash, "--"]).map(drop)
    }

    /// `subcommand` is `good`, `bad` or `skip`.
    pub fn mark_commit(&self, subcommand: &str, hash: &str) -> Result<()> {
        self.run_git(&["bisect", subcommand, hash]).map(drop)
    }

    /// Returns the hash of the commit that git selected to test next.
    pub fn get_next_commit(&self) -> Result<String> {
        self.run_git(&["rev-parse", "BISECT_HEAD"])
    }

    /// Lists the hashes of the commits that may still be the first bad one, oldest first.
    pub fn list_remaining_commits(&self) -> Result<Vec<String>> {
        let arguments =
            ["rev-list", "--topo-order", "--reverse", "refs/bisect/bad", "--not", "--glob=refs/bisect/good-*"];
        Ok(self.run_git(&arguments)?.lines().map(Into::into).collect())
    }
}

impl Drop for Worktree {
    fn drop(&mut self) {
        // If this fails, the directory is still removed, and git later prunes the worktree's metadata.
        let _ = run_git(&self.repository, &["worktree", "remove", "--force", "--force", &self.path]);
    }
}
