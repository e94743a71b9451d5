//! The cases whose candidate is llama.cpp: unmodified, on a modified model, or with patched kernels.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use llama_parity::gguf::{Gguf, MetadataValue};
use rand::seq::IndexedRandom;

use crate::ground_truth::{ExpectedFault, exceeds_rounding_noise, find_first_effect};
use crate::model::{Tensor, permute_qk_index};
use crate::model_files::{LLAMA, QWEN2, QWEN3, REAL, TRUNCATED, copy_model};
use crate::runner::{NO_PATCH, OneIn, Runner, TestCase};
use crate::traces::{Density, Recording};

/// The sequence length of every faulty case.
const FAULTY_TOKEN_COUNT: usize = 52;

pub fn run_healthy_cases(runner: &mut Runner) -> Result<()> {
    let source = match &runner.options.cuda_directory {
        Some(directory) => format!("llama.cpp:cuda@{}", directory.display()),
        None => "llama.cpp".into(),
    };
    for model_name in [LLAMA, QWEN2, QWEN3, TRUNCATED, REAL] {
        for weight_type in ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_K_M", "Q6_K"] {
            // The real model's row length is not a multiple of the Q6_K block size.
            if weight_type == "Q6_K" && matches!(model_name, TRUNCATED | REAL) {
                continue;
            }
            for flash in ["on", "off"] {
                let mut rng = runner.create_rng(&format!("{model_name} {weight_type} {flash}"));
                let token_count = match model_name {
                    LLAMA if weight_type == "F16" || (flash == "on" && weight_type == "Q4_K_M") => 2000,
                    TRUNCATED if flash == "on" && weight_type == "F16" => 1000,
                    REAL => *[2, 19, 52].choose(&mut rng).unwrap_or(&52),
                    _ => *[2, 7, 52, 52, 300].choose(&mut rng).unwrap_or(&52),
                };
                let label = format!("healthy {model_name} {weight_type} {source}, flash {flash}, {token_count} tokens");
                let one_in = match model_name {
                    REAL => OneIn { full: 2, quick: 1000 },
                    _ if token_count > 300 => OneIn { full: 1, quick: 1000 },
                    _ => OneIn { full: 1, quick: 6 },
                };
                if !runner.is_selected(&label, one_in) {
                    continue;
                }
                let model_path = runner.get_or_create_model(model_name, weight_type)?;
                let candidate =
                    runner.record_source(&[&source, "--flash-attn", flash], NO_PATCH, &model_path, token_count)?;
                let reference = runner.record_source(&["llama.cpp"], NO_PATCH, &model_path, token_count)?;
                let case = TestCase {
                    label: &label,
                    model_path: &model_path,
                    candidate: &candidate.checkpoints,
                    dtype: "f32",
                    reference: &reference,
                };
                let sparse_density = Density::SPARSE.choose(&mut rng).copied();
                for density in [Density::Ops, Density::Layers].into_iter().chain(sparse_density) {
                    if density != Density::DecodeOnly || token_count > 2 {
                        runner.run_case(case, density, None)?;
                    }
                }
            }
        }
    }
    Ok(())
}

type TensorEdit = fn(&Gguf, &mut Tensor);

/// If the name of `tensor` contains `pattern`, loads the values of the weight with `replacement` in its name instead.
fn substitute_weight(model: &Gguf, tensor: &mut Tensor, pattern: &str, replacement: &str) {
    if tensor.name.contains(pattern)
        && let Some(substitute) = model.get_weight(&tensor.name.replace(pattern, replacement))
    {
        tensor.values = substitute.dequantize_all();
    }
}

/// If the name of `tensor` contains `pattern`, calls `edit_value(column, value)` for each element.
fn edit_values(tensor: &mut Tensor, pattern: &str, edit_value: impl Fn(usize, &mut f32)) {
    if tensor.name.contains(pattern) {
        for (index, value) in tensor.values.iter_mut().enumerate() {
            edit_value(index % tensor.column_count, value);
        }
    }
}

/// Permutes the rows of a Q or K weight, or the elements of its bias, to the other RoPE layout.
fn permute_qk_rows(model: &Gguf, tensor: &mut Tensor) {
    if !(tensor.name.contains("attn_q.") || tensor.name.contains("attn_k.")) {
        return;
    }
    let head_size = model.get_count("attention.key_length").unwrap_or(1);
    let is_interleaved = model.get_architecture() == "llama";
    let row_length = if tensor.name.ends_with("bias") { 1 } else { tensor.column_count };
    let original = tensor.values.clone();
    for (row, values) in tensor.values.chunks_mut(row_length).enumerate() {
        let source_row = permute_qk_index(row, head_size, is_interleaved);
        values.copy_from_slice(&original[source_row * row_length..][..row_length]);
    }
}

/// Edits to a model's tensors, each with its expected cause id.
const TENSOR_EDITS: [(&str, TensorEdit); 8] = [
    ("wrong-weight", |model, tensor| substitute_weight(model, tensor, "blk.2.ffn_up", "blk.1.ffn_up")),
    ("wrong-weight", |model, tensor| substitute_weight(model, tensor, "blk.3.attn_norm", "blk.0.attn_norm")),
    ("bias-missing", |_, tensor| edit_values(tensor, "attn_q.bias", |_, value| *value = 0.0)),
    ("norm-offset", |_, tensor| edit_values(tensor, "ffn_norm", |_, value| *value += 1.0)),
    ("output-scale", |_, tensor| edit_values(tensor, "blk.1.ffn_down", |_, value| *value *= 0.5)),
    ("tail-dropped", |_, tensor| {
        let tail_start = tensor.column_count - 32;
        edit_values(tensor, "attn_output", |column, value| *value *= f32::from(column < tail_start));
    }),
    ("weight-transposed", |_, tensor| {
        if tensor.name.contains("blk.1.attn_output") {
            tensor.values = tensor.read_column_major();
        }
    }),
    ("qk-permutation", permute_qk_rows),
];

/// Edits to a model's metadata: the expected cause id, the key and the new value.
const METADATA_EDITS: [(&str, &str, f32); 3] = [
    ("rope-base", "rope.freq_base", 25_000.0),
    ("rope-scale", "rope.scaling.factor", 2.0),
    ("norm-epsilon", "attention.layer_norm_rms_epsilon", 1e-6),
];

pub fn run_modified_model_cases(runner: &mut Runner) -> Result<()> {
    for (model_name, weight_type) in [(QWEN2, "F16"), (QWEN2, "Q8_0"), (TRUNCATED, "F16"), (TRUNCATED, "Q8_0")] {
        let tensor_edits = TENSOR_EDITS.into_iter().map(|(cause, edit_tensor)| (cause, edit_tensor, None));
        let metadata_edits = METADATA_EDITS
            .into_iter()
            .map(|(cause, key, value)| (cause, (|_, _| {}) as TensorEdit, Some((key, MetadataValue::Float(value)))));
        for (index, (cause, edit_tensor, metadata)) in tensor_edits.chain(metadata_edits).enumerate() {
            // This text is a seed: see `Runner::create_rng`.
            let label = format!("doctored {index} of {model_name} {weight_type}");
            if !runner.is_selected(&label, OneIn { full: 1, quick: 5 }) {
                continue;
            }
            let source_path = runner.get_or_create_model(model_name, "F16")?;
            let healthy_path = runner.get_path("healthy.gguf");
            let modified_path = runner.get_path("modified.gguf");
            copy_model(&source_path, &healthy_path, weight_type, usize::MAX, |_, _| {}, &[])?;
            copy_model(&source_path, &modified_path, weight_type, usize::MAX, edit_tensor, metadata.as_slice())?;
            let faulty = runner.record_source(&["llama.cpp"], NO_PATCH, &modified_path, FAULTY_TOKEN_COUNT)?;
            let healthy = runner.record_source(&["llama.cpp"], NO_PATCH, &healthy_path, FAULTY_TOKEN_COUNT)?;
            run_faulty_case(runner, &label, &healthy_path, &faulty, &healthy, cause)?;
        }
    }
    Ok(())
}

/// Scores `faulty` with `healthy` as its reference. The rounding noise is the error of `healthy` against `rust:f64`.
fn run_faulty_case(
    runner: &mut Runner,
    label: &str,
    model_path: &Path,
    faulty: &Recording,
    healthy: &Recording,
    cause: &'static str,
) -> Result<()> {
    let unrounded = runner.record_source(&["rust:f64"], NO_PATCH, model_path, FAULTY_TOKEN_COUNT)?;
    let case = TestCase { label, model_path, candidate: &faulty.checkpoints, dtype: "f32", reference: healthy };
    for density in [Density::Ops, Density::Layers] {
        let Some((checkpoint, effect)) =
            find_first_effect(&faulty.checkpoints, &healthy.checkpoints, density, &healthy.calls)
        else {
            continue;
        };
        let window = density.get_window(&healthy.calls);
        let is_significant =
            exceeds_rounding_noise(effect, &checkpoint, &healthy.checkpoints, &unrounded.checkpoints, window);
        runner.run_case(case, density, Some(&ExpectedFault { checkpoint, cause, is_significant }))?;
    }
    Ok(())
}

/// The expected cause ids of patches 1 to 6 of `scripts/scorecard`.
const PATCH_CAUSES: [&str; 6] =
    ["norm-epsilon", "rope-base", "gqa-mapping", "gate-up-swapped", "norm-offset", "output-scale"];
/// The patch that is active only if RoPE is evaluated together with the nodes before it.
const FUSED_ONLY_PATCH: usize = 7;

pub fn run_patched_kernel_cases(runner: &mut Runner) -> Result<()> {
    const ALWAYS: OneIn = OneIn { full: 1, quick: 1 };
    let Some(directory) = &runner.options.patched_directory else { return Ok(()) };
    let source = format!("llama.cpp@{}", directory.display());
    for (model_name, weight_type) in [(LLAMA, "F16"), (TRUNCATED, "F16"), (TRUNCATED, "Q8_0")] {
        let format_label = |patch_id| format!("patch {patch_id} on {model_name} {weight_type}");
        for (patch_id, cause) in (1..).zip(PATCH_CAUSES) {
            let label = format_label(patch_id);
            if runner.is_selected(&label, ALWAYS) {
                let model_path = runner.get_or_create_model(model_name, weight_type)?;
                let faulty = runner.record_source(&[&source], patch_id, &model_path, FAULTY_TOKEN_COUNT)?;
                let healthy = runner.record_source(&[&source], NO_PATCH, &model_path, FAULTY_TOKEN_COUNT)?;
                run_faulty_case(runner, &label, &model_path, &faulty, &healthy, cause)?;
            }
        }
        // Recording every op disables this patch, so `compare` runs llama.cpp itself instead of reading a trace.
        let label = format_label(FUSED_ONLY_PATCH);
        if runner.is_selected(&label, ALWAYS) {
            let model_path = runner.get_or_create_model(model_name, weight_type)?;
            let unfused = runner.record_source(&[&source], FUSED_ONLY_PATCH, &model_path, FAULTY_TOKEN_COUNT)?;
            let start_time = Instant::now();
            let sources = [Path::new(&source), Path::new("rust:cpu")];
            let mut report = runner.compare_sources(&sources, &model_path, FUSED_ONLY_PATCH)?;
            if report["first_divergence"]["fused_only"] != true {
                report["first_divergence"].take();
            }
            let expected =
                ExpectedFault { checkpoint: "blk.0.ffn_norm".into(), cause: "rope-pairing", is_significant: true };
            let case = TestCase {
                label: &label,
                model_path: &model_path,
                candidate: &unfused.checkpoints,
                dtype: "f32",
                reference: &unfused,
            };
            runner.score_report(case, Density::Ops, Some(&expected), &report, start_time);
        }
    }
    Ok(())
}
