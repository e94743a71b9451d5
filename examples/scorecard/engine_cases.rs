//! The cases whose candidate is the test engine.

use anyhow::Result;
use llama_parity::gguf::Gguf;
use rand::RngExt;
use rand::seq::IndexedRandom;

use crate::engine::{RunConfig, run_sequence};
use crate::faults::{CallScope, FAULTS, InjectedFault};
use crate::ground_truth::{ExpectedFault, exceeds_rounding_noise, find_first_effect};
use crate::model::Model;
use crate::model_files::{LLAMA, QWEN2, QWEN3, REAL, TRUNCATED, parse_layer_index};
use crate::numeric_format::NumericFormat::{Bf16, F16, F16Accumulator, F32, Int8, Int8F16, Tf32};
use crate::runner::{NO_PATCH, OneIn, Runner, TestCase};
use crate::traces::Density;

pub fn run_healthy_cases(runner: &mut Runner) -> Result<()> {
    let configurations = [
        (F32, "F32"),
        (F32, "Q8_0"),
        (Tf32, "F32"),
        (F16, "F16"),
        (F16, "Q4_0"),
        (F16Accumulator, "F16"),
        (Bf16, "BF16"),
        (Bf16, "F16"),
        (Bf16, "Q8_0"),
        (Int8, "Q8_0"),
        (Int8, "Q4_0"),
        (Int8, "Q4_K_M"),
        (Int8F16, "Q8_0"),
    ];
    for model_name in [LLAMA, QWEN2, QWEN3, TRUNCATED, REAL] {
        for (format, weight_type) in configurations {
            let mut rng = runner.create_rng(&format!("{model_name} {weight_type} {format}"));
            let token_counts: &[usize] = if model_name == REAL { &[2, 19, 52] } else { &[2, 7, 19, 52, 52, 150] };
            let token_count = *token_counts.choose(&mut rng).unwrap_or(&52);
            let permutes_qk = model_name != QWEN3 && rng.random_ratio(1, 4);
            let label = format!(
                "healthy {model_name} {weight_type} {format}, {token_count} tokens{}",
                if permutes_qk { ", other order" } else { "" }
            );
            let one_in = if model_name == REAL { OneIn { full: 2, quick: 1000 } } else { OneIn { full: 1, quick: 6 } };
            if !runner.is_selected(&label, one_in) || model_name == REAL && !matches!(format, F16 | Bf16 | Int8) {
                continue;
            }
            let model_path = runner.get_or_create_model(model_name, weight_type)?;
            let model = Model::load(&Gguf::open(&model_path)?);
            let reference = runner.record_source(&["llama.cpp"], NO_PATCH, &model_path, token_count)?;
            let candidate = run_sequence(RunConfig { permutes_qk, ..RunConfig::new(&model, format) }, &reference.calls);
            let case = TestCase {
                label: &label,
                model_path: &model_path,
                candidate: &candidate,
                dtype: format.get_storage_dtype(),
                reference: &reference,
            };
            for density in Density::ALL {
                if density != Density::DecodeOnly || token_count > 2 {
                    runner.run_case(case, density, None)?;
                }
            }
        }
    }
    Ok(())
}

pub fn run_faulty_cases(runner: &mut Runner) -> Result<()> {
    let configurations = [
        (LLAMA, "F16", F32),
        (QWEN2, "Q4_0", F32),
        (QWEN3, "F16", F16),
        (QWEN2, "F16", Bf16),
        (LLAMA, "Q4_0", Int8),
        (QWEN3, "Q8_0", Int8),
        (TRUNCATED, "Q8_0", F32),
        (TRUNCATED, "F16", F16),
        (TRUNCATED, "F16", Bf16),
        (TRUNCATED, "Q8_0", Int8),
    ];
    for (model_name, weight_type, format) in configurations {
        let format_label = |fault| format!("{fault} in {model_name} {weight_type} {format}");
        let one_in = if model_name == TRUNCATED { OneIn { full: 2, quick: 24 } } else { OneIn { full: 1, quick: 5 } };
        let faults: Vec<_> =
            FAULTS.iter().filter(|(fault, _)| runner.is_selected(&format_label(*fault), one_in)).collect();
        if faults.is_empty() {
            continue;
        }
        let model_path = runner.get_or_create_model(model_name, weight_type)?;
        let model = Model::load(&Gguf::open(&model_path)?);
        let reference = runner.record_source(&["llama.cpp"], NO_PATCH, &model_path, 52)?;
        let calls = &reference.calls;
        let config = RunConfig::new(&model, format);
        let healthy = run_sequence(config, calls);
        let healthy_f32 = run_sequence(RunConfig { format: F32, ..config }, calls);
        for &(fault, cause) in faults {
            let mut rng = runner.create_rng(&format_label(fault));
            let first_layer = rng.random_range(1..model.layer_count);
            let layers = *[None, None, Some((first_layer, first_layer)), Some((first_layer, model.layer_count))]
                .choose(&mut rng)
                .unwrap_or(&None);
            let call_scope = *[CallScope::All, CallScope::All, CallScope::All, CallScope::Decode, CallScope::Prefill]
                .choose(&mut rng)
                .unwrap_or(&CallScope::All);
            let mut densities = vec![Density::Ops, Density::Layers];
            if let Some(&density) = Density::SPARSE.choose(&mut rng)
                && (model_name != TRUNCATED || rng.random_ratio(1, 4))
            {
                densities.push(density);
            }
            let injected = InjectedFault { fault, layers, calls: call_scope };
            let faulty = run_sequence(RunConfig { faults: &[injected], ..config }, calls);
            for density in densities {
                let Some((checkpoint, effect)) = find_first_effect(&faulty, &healthy, density, calls) else {
                    continue;
                };
                // The rounding noise is that of one op or one layer in a dense trace, and that of the entire forward
                // pass up to `checkpoint` in a sparse trace.
                let unrounded = if density <= Density::Layers {
                    let segment =
                        if density == Density::Layers { checkpoint.trim_end_matches("out") } else { &checkpoint };
                    let last_layer = parse_layer_index(&checkpoint);
                    &run_sequence(RunConfig { f32_checkpoints: Some(segment), last_layer, ..config }, calls)
                } else {
                    &healthy_f32
                };
                let is_significant =
                    exceeds_rounding_noise(effect, &checkpoint, &healthy, unrounded, density.get_window(calls));
                let case = TestCase {
                    label: &format!("{}, layers {layers:?}, {call_scope:?}, effect {effect:.0e}", format_label(fault)),
                    model_path: &model_path,
                    candidate: &faulty,
                    dtype: format.get_storage_dtype(),
                    reference: &reference,
                };
                runner.run_case(case, density, Some(&ExpectedFault { checkpoint, cause, is_significant }))?;
            }
        }
    }
    Ok(())
}
