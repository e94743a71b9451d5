//! Downloads models from Hugging Face.

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use hf_hub::HFClientSync;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::ProgressBar;

use crate::gguf::list_split_names;
use crate::graph::Model;
use crate::system::progress;

/// Opens `OWNER/REPO/FILE`, which is downloaded into Hugging Face's cache unless it is already there.
pub fn open_hub_model(name: &str) -> Result<Model> {
    let paths = list_split_names(name).iter().map(|split_name| download_file(split_name)).collect::<Result<Vec<_>>>();
    let paths = paths
        .map_err(|error| anyhow!("cannot download hf:{name}: {error}; a private or gated model requires HF_TOKEN"))?;
    Model::open(&paths[0]).map_err(|error| anyhow!("{error:#}; remove the file to download it again"))
}

/// Returns the path of the cached copy of `OWNER/REPO/FILE`.
fn download_file(name: &str) -> Result<PathBuf> {
    let [owner, repository_name, file_name] = name.trim_start_matches('/').splitn(3, '/').collect::<Vec<_>>()[..]
    else {
        bail!("expected hf:OWNER/REPO/FILE");
    };
    let repository = HFClientSync::new()?.model(owner, repository_name);
    let create_request = || repository.download_file().filename(file_name);
    if let Ok(cached_path) = create_request().local_files_only(true).send() {
        return Ok(cached_path);
    }
    let progress_bar = progress::start_bar(&format!("downloading {file_name}"), usize::MAX);
    Ok(create_request().progress(DownloadProgress(progress_bar)).send()?)
}

struct DownloadProgress(ProgressBar);

impl ProgressHandler for DownloadProgress {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                if let Some(file) = files.last() {
                    self.0.set_position(file.bytes_completed);
                }
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.0.set_position(*bytes_completed),
            DownloadEvent::Complete => self.0.finish_and_clear(),
        }
    }
}
