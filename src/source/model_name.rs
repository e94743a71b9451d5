//! Opens the model that `-m` names.

use std::path::Path;

use anyhow::Result;

use super::synth::SynthName;
use crate::graph::Model;

/// Opens a GGUF path, `hf:OWNER/REPO/FILE`, or `synth:` followed by the arguments of the `synth` command.
pub fn open_model(name: &Path) -> Result<Model> {
    let Some(text) = name.to_str() else { return Model::open(name) };
    if let Some(synth_name) = SynthName::parse_model_name(text)? {
        return synth_name.open_model();
    }
    match text.strip_prefix("hf:") {
        #[cfg(feature = "hub")]
        Some(hub_name) => super::hub::open_hub_model(hub_name),
        #[cfg(not(feature = "hub"))]
        Some(hub_name) => anyhow::bail!("cannot download hf:{hub_name}: this build lacks the default feature `hub`"),
        None => Model::open(name),
    }
}
