//! What a report states about its run: the model, each side's settings, and the command that repeats it.

use serde_json::Value;

use crate::common::{TestDirectory, get_cause, get_checkpoint, get_location};

#[test]
fn every_format_has_the_model_the_settings_and_a_command_that_repeats_the_run() {
    let directory = TestDirectory::new();
    directory.run_checked("synth qwen2 -o 'my model_1.gguf'");
    let options = "-m 'my model_1.gguf' --cache-type q8_0 --flash-attn on --inject activation@1";
    let output =
        directory.run_command(&format!("compare {options} --json report.json --markdown report.md --html report.html"));
    assert_eq!(output.status, 1, "{}", output.stderr);
    let report: Value = serde_json::from_str(&directory.read_text("report.json")).unwrap();
    let command = report["command"].as_str().unwrap();
    for text in [output.stdout, directory.read_text("report.md"), directory.read_text("report.html")] {
        assert!(!text.contains(['\u{200b}', '\u{200c}', '\u{200d}', '\u{2060}', '\u{ad}', '\u{feff}']), "{text}");
        for expected in [command, "my model", "KV cache q8", "flash attention on", "KV cache f32"] {
            assert!(text.contains(expected), "{expected}\n{text}");
        }
    }
    let repeated = directory.run_shell(&format!("{command} --json -")).parse_json();
    assert_eq!(repeated["first_divergence"], report["first_divergence"]);
}

#[test]
fn evidence_and_table_have_the_numbers_of_the_same_row() {
    let directory = TestDirectory::with_model("qwen2");
    for fault in ["rope-base", "attention-scale@2", "activation@1"] {
        let output = directory.run_command(&format!("compare -m model.gguf --inject {fault} --json report.json"));
        let report: Value = serde_json::from_str(&directory.read_text("report.json")).unwrap();
        let (name, _) = get_location(&report);
        let [local_error, tolerance] =
            ["own_error", "budget"].map(|key| format!("{:.1e}", get_checkpoint(&report, name)[key].as_f64().unwrap()));
        let evidence = report["first_divergence"]["evidence"].as_str().unwrap();
        assert!(evidence.contains(&format!("error {local_error} exceeds tolerance {tolerance}")), "{evidence}");
        let mut rows = output.stdout.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        let row = rows.find(|cells| cells.first() == Some(&name)).unwrap();
        assert_eq!(row[2..], [&local_error, &tolerance, "DIVERGED"], "{}", output.stdout);
    }
}

#[test]
fn crash_names_its_side() {
    let directory = TestDirectory::with_model("llama");
    directory.assert_error("compare 'cmd:kill -SEGV $$' rust:cpu -m model.gguf", "the candidate failed");
    directory.assert_error("compare rust:cpu 'cmd:kill -SEGV $$' -m model.gguf", "the reference failed");
}

#[test]
fn synth_name_is_the_model_that_synth_writes() {
    let directory = TestDirectory::with_model("qwen2 --layers 2 --type Q8_0");
    directory.run_shell_checked(
        "mkdir temporary; TMPDIR=temporary llama-parity record rust:cpu -m 'synth:qwen2 --layers 2 --type Q8_0' \
         -o trace.jsonl && rmdir temporary",
    );
    directory.run_compare("trace.jsonl -m model.gguf", 0);
    directory.assert_error("compare trace.jsonl -m synth:qwen2", "(from synth:qwen2), found");
    let generate_text = |model| directory.run_checked(&format!("generate rust:cpu -m {model} --tokens 1,2 -n 4"));
    assert_eq!(generate_text("'synth:qwen2 --layers 2 --type Q8_0'"), generate_text("model.gguf"));
    for (name, expected_message) in [
        ("synth:", "expected an architecture"),
        ("synth:unknown", "possible values: llama"),
        ("'synth:qwen2 -o x'", "unexpected argument '-o'"),
    ] {
        directory.assert_error(&format!("compare -m {name}"), expected_message);
    }
}

#[test]
fn failing_suite_case_prints_a_command_that_repeats_it() {
    let directory = TestDirectory::new();
    directory.run_shell_checked("mkdir ci");
    directory.write_file(
        "ci/suite.toml",
        "[[matrix]]\nmodels = ['synth:llama --layers 2']\ncandidates = ['rust:cpu']\n\
         settings = ['--detail layers', '--inject activation@1']",
    );
    let output = directory.run_command("suite ci/suite.toml --markdown suite.md");
    assert_eq!(output.status, 1, "{}", output.stderr);
    let commands: Vec<_> = output.stdout.lines().filter_map(|line| line.trim().strip_prefix("Command: ")).collect();
    let [command] = commands[..] else { panic!("expected one command: {}", output.stdout) };
    assert_eq!(directory.read_text("suite.md").matches(command).count(), 1);
    let repeated = directory.run_shell(&command.replacen("compare", "compare --json -", 1));
    assert_eq!(repeated.status, 1, "{command}\n{}", repeated.stderr);
    assert_eq!(get_cause(&repeated.parse_json()), ("activation", "candidate"));
}

#[test]
fn help_defines_checkpoint_and_replay() {
    for arguments in ["-h", "compare -h"] {
        let help = TestDirectory::new().run_checked(arguments);
        let description = Vec::from_iter(help.split("Usage:").next().unwrap().split_whitespace()).join(" ");
        for definition in ["named activation tensor", "f64"] {
            assert!(description.contains(definition), "{description}");
        }
    }
}
