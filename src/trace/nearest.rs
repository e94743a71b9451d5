//! Suggests a valid checkpoint name for an unknown one.

use strum::IntoEnumIterator;

use super::{Checkpoint, Stage};

/// Pairs of another engine's name and a checkpoint kind, for names that edit distance alone would not match.
const ALIASES: [(&str, &str); 20] = [
    ("embed_tokens", "embedding"),
    ("input_layernorm", "attn_norm"),
    ("q_proj", "attn_q"),
    ("k_proj", "attn_k"),
    ("v_proj", "attn_v"),
    ("qcur", "attn_q"),
    ("kcur", "attn_k"),
    ("vcur", "attn_v"),
    ("o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("gate_proj", "ffn_gate"),
    ("up_proj", "ffn_up"),
    ("down_proj", "ffn_down"),
    ("ffn_out", "ffn_down"),
    ("mlp", "ffn_down"),
    ("output", "out"),
    ("hidden_states", "out"),
    ("final_norm", "output_norm"),
    ("norm", "output_norm"),
    ("lm_head", "logits"),
];

impl Checkpoint {
    /// Returns the standard checkpoint most similar to `name`. The first integer in `name` is used as the layer index.
    pub fn find_nearest(name: &str) -> Self {
        let name = name.to_lowercase();
        let layer = name.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse().ok());
        let is_significant = |word: &&str| !["", "blk", "block", "layer", "layers", "model"].contains(word);
        let stem = name.split(|c: char| !c.is_ascii_alphabetic()).filter(is_significant).collect::<Vec<_>>().join("_");
        let stem = ["self_attn_", "mlp_"].iter().find_map(|prefix| stem.strip_prefix(prefix)).unwrap_or(&stem);
        if let Some(layer) = layer
            && stem.is_empty()
        {
            return Self::Layer(layer, Stage::Out);
        }
        let mut checkpoints: Vec<_> = Stage::iter().map(|stage| Self::Layer(layer.unwrap_or(0), stage)).collect();
        if layer.is_none() {
            checkpoints.extend([Self::Embedding, Self::OutputNorm, Self::Logits]);
        }
        let compute_similarity = |checkpoint: &Self| {
            let kind = checkpoint.get_kind().to_string();
            let aliases = ALIASES.iter().filter(|(_, alias_kind)| *alias_kind == kind).map(|(alias, _)| *alias);
            aliases.chain([&*kind]).map(|known| strsim::normalized_damerau_levenshtein(stem, known)).fold(0.0, f64::max)
        };
        checkpoints
            .into_iter()
            .max_by(|a, b| compute_similarity(a).total_cmp(&compute_similarity(b)))
            .expect("Stage has at least one variant")
    }
}
