//! `suite`.

use serde_json::{Value, json};

use crate::common::{TestDirectory, assert_diagnostic, get_cause, get_location, has_exited, list_diagnostic_ids};

/// Runs `suite`, asserts `expected_status`, and returns the `cases` of its JSON output.
#[track_caller]
fn run_suite(directory: &TestDirectory, options: &str, expected_status: i32) -> Vec<Value> {
    let output = directory.run_command(&format!("suite {options} --json -"));
    assert_eq!(output.status, expected_status, "{}", output.stderr);
    output.parse_json()["cases"].as_array().unwrap().clone()
}

/// Returns the error message of a case that must have the status `error`.
#[track_caller]
fn get_error_message(case: &Value) -> &str {
    assert_eq!(case["status"], "error");
    case["summary"].as_str().unwrap()
}

#[test]
fn every_case_runs_and_the_exit_status_is_the_most_severe() {
    let directory = TestDirectory::with_model("llama");
    let config = r#"
        [[matrix]]
        models = ["model.gguf"]
        candidates = ["cmd:sleep 600 & echo $! >pid; wait", "cmd:kill -SEGV $$"]
        timeout = 2

        [[matrix]]
        models = ["model.gguf", "synth:qwen2 --type Q8_0"]
        candidates = ["rust:cpu"]
        settings = ["--detail layers", "--inject activation@1", "--tokens '5'"]
    "#;
    directory.write_file("parity.toml", format!("\u{feff}{}", config.replace('\n', "\r\n")));
    let cases = run_suite(&directory, "--markdown suite.md --junit suite.xml", 2);
    let statuses: Vec<_> = cases.iter().map(|case| &case["status"]).collect();
    assert_eq!(statuses, ["error", "error", "pass", "diverged", "inconclusive", "pass", "diverged", "inconclusive"]);
    assert!(get_error_message(&cases[0]).starts_with("timed out after 2 s"), "{}", cases[0]);
    assert!(get_error_message(&cases[1]).starts_with("the candidate failed: cmd:kill"), "{}", cases[1]);
    assert_eq!(get_location(&cases[3]["report"]).0, "blk.1.ffn_act");
    assert_eq!(get_cause(&cases[3]["report"]).0, "activation");
    assert_diagnostic(&cases[4]["report"], "warnings", json!({"id": "only-position-zero-compared"}));
    assert!(has_exited(&directory.read_text("pid")));

    let junit = directory.read_text("suite.xml");
    assert!(junit.contains(r#"tests="8""#) && junit.contains(r#"failures="2" errors="4""#), "{junit}");
    let markdown = directory.read_text("suite.md");
    assert_eq!(markdown.lines().filter(|line| line.starts_with("| ")).count(), 9);
    assert!(markdown.contains("| blk.1.ffn\\_act: activation") && markdown.contains("| Only position 0"), "{markdown}");

    for (shard, expected_status) in [("3/8", 0), ("5/8", 3), ("4/4", 1)] {
        for shard_case in run_suite(&directory, &format!("--shard {shard}"), expected_status) {
            let is_same_case =
                |case: &Value| ["name", "status", "summary"].iter().all(|key| case[key] == shard_case[key]);
            assert!(cases.iter().any(is_same_case), "{shard}: {}", shard_case["name"]);
        }
    }
    let stdout = directory.run_command("suite --shard 3/3").stdout;
    assert!(stdout.contains("PASS  2 of 2 cases passed\nNot exercised by any case: forward calls of 2"), "{stdout}");
    assert_eq!(directory.run_command("suite --shard 0/2").status, 2);
}

#[test]
fn configuration_error_has_its_line_number() {
    let directory = TestDirectory::new();
    let cases = [
        ("\n[[matrix]]\nmodels = ['m']\nprobe = ['default']", "parity.toml:4: unknown field `probe`"),
        ("[[matrix]]\nmodels = ['m']\nprobes = ['full']", "parity.toml:3: unknown variant `full`"),
        ("[[matrix]]\nmodels = 'm'", "parity.toml:2: invalid type"),
        (
            "[[matrix]]\nmodels = ['m']\n[[matrix]]\nmodels = ['m']\nsettings = ['--detial ops']",
            "parity.toml:3: in this matrix: unexpected argument '--detial'",
        ),
        ("[[matrix]]\ncandidates = ['rust']", "`models` is required"),
        ("parity = 2\n[[matrix]]\nmodels = ['m']", "parity.toml:1: unsupported suite format 2, expected 1"),
    ];
    for (config, expected_message) in cases {
        directory.write_file("parity.toml", config);
        directory.assert_error("suite", expected_message);
    }
    directory.assert_error("suite missing.toml", "cannot read missing.toml");
}

#[test]
fn baselines_change_only_on_request() {
    let directory = TestDirectory::new();
    directory.run_shell_checked("mkdir ci; echo rust:cpu >ci/engine; ln -s $(which llama-parity) ci/parity");
    let candidate = "cmd:./parity record $(cat engine) -m $PARITY_MODEL -o $PARITY_TRACE";
    directory.write_file(
        "ci/suite.toml",
        format!("[[matrix]]\nmodels = ['synth:qwen2']\ncandidates = ['{candidate}']\nreferences = ['baseline']"),
    );
    let run_case = |options: &str, expected_status| {
        run_suite(&directory, &format!("ci/suite.toml {options}"), expected_status).remove(0)
    };
    assert!(get_error_message(&run_case("", 2)).contains("--update-baselines"));
    run_case("--update-baselines", 0);
    let read_baseline_checksum = || directory.run_shell_checked("cd ci/baselines; ls; cat * | cksum");
    let initial_checksum = read_baseline_checksum();
    assert!(initial_checksum.starts_with("synth-qwen2-"));
    run_case("", 0);

    directory.write_file("ci/engine", "rust:cpu --inject rope-base");
    assert_eq!(get_cause(&run_case("", 1)["report"]).0, "rope-base");
    run_case("--update-baselines", 1);
    directory.write_file("ci/engine", "rust:cpu --tokens 1,2,3");
    assert!(get_error_message(&run_case("--update-baselines", 2)).contains("did not feed all"));
    // These tokens are a prefix of the probe.
    directory.write_file("ci/engine", "rust:cpu --tokens 335,363,373");
    assert!(list_diagnostic_ids(&run_case("", 3)["report"], "warnings").contains(&"incomplete-probe"));
    assert_eq!(read_baseline_checksum(), initial_checksum);
    directory.assert_error("suite ci/suite.toml --json ./ci/suite.toml", "one of the inputs");
}
