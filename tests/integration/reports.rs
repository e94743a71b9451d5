//! The output formats: terminal, Markdown, JUnit, CSV and HTML, and the output of `show`. Each must escape users' text.

use serde_json::json;

use crate::common::{TestDirectory, create_logits_traces, create_model_and_trace};

/// Text with HTML, Markdown, XML, spreadsheet and terminal syntax.
const INJECTION_PAYLOAD: &str =
    "</script><img src=x onerror=\"document.title='run'\"> [a](http://b) | `c` @d \u{1b}[2J]]> =1+1\n# e";

/// Writes each report format for a faulty trace whose engine, source file and one checkpoint are named
/// [`INJECTION_PAYLOAD`]. Also returns the terminal report.
fn write_reports_with_payload() -> (TestDirectory, String) {
    let directory = TestDirectory::with_model("qwen2");
    let mut lines = directory.record_anonymous_trace("-m model.gguf --tokens 1,2,3,4,5,6,7,8,9 --inject gqa-mapping@1");
    lines.iter_mut().for_each(|line| line["file"] = json!(INJECTION_PAYLOAD));
    lines[0]["engine"] = json!(INJECTION_PAYLOAD);
    lines.push(json!({"checkpoint": INJECTION_PAYLOAD, "shape": [1], "values": [0]}));
    directory.write_json_lines("trace.jsonl", &lines);
    let output = directory.run_command(
        "compare trace.jsonl -m model.gguf --html report.html --markdown report.md --junit report.xml --csv report.csv",
    );
    assert_eq!(output.status, 1, "{}", output.stderr);
    (directory, output.stdout)
}

/// Returns the part of `markdown` in which markup is interpreted: all but its code blocks and code spans.
fn remove_markdown_code(markdown: &str) -> String {
    let mut prose = String::new();
    for text in markdown.split("\n```").step_by(2) {
        for line in text.lines() {
            let mut characters = line.chars();
            while let Some(character) = characters.next() {
                match character {
                    '\\' => prose.extend([character].into_iter().chain(characters.next())),
                    '`' => assert!(characters.any(|next| next == '`'), "unterminated code span: {line}"),
                    _ => prose.push(character),
                }
            }
            prose.push('\n');
        }
    }
    prose
}

#[test]
fn demo_prints_a_pass_and_then_a_divergence() {
    let stdout = TestDirectory::new().run_checked("demo");
    assert!(stdout.find("PASS").unwrap() < stdout.find("DIVERGED  blk.0.q_rope, from position 1").unwrap());
}

#[test]
fn terminal_report_starts_with_the_verdict_and_fits_24_lines() {
    let directory = TestDirectory::with_model("llama --layers 24");
    for (options, headline) in [("", "PASS"), ("--inject rope-pairing@9", "DIVERGED  blk.9.q_rope, from position 1")] {
        let stdout = directory.run_command(&format!("compare -m model.gguf {options}")).stdout;
        assert!(stdout.starts_with(headline), "{stdout}");
        for expected in ["Relative L2 errors, each in its worst row.", "Model: model.gguf", "Command: "] {
            assert!(stdout.lines().any(|line| line.trim_start().starts_with(expected)), "{expected}\n{stdout}");
        }
        assert!(stdout.lines().count() <= 24, "{stdout}");
    }
}

#[test]
fn terminal_report_says_what_to_record_next() {
    let (directory, _) = create_model_and_trace("llama", "--inject gate-up-swapped@1 --detail layers --layers 0,3");
    let stdout = directory.run_command("compare trace.jsonl -m model.gguf").stdout;
    assert!(stdout.lines().any(|line| line.contains("Help: ") && line.contains("layers 1 to 3")), "{stdout}");
    let stdout = directory.run_checked("compare -m model.gguf --detail layers");
    assert!(stdout.contains("record every op"), "{stdout}");
}

#[test]
fn every_format_escapes_user_text() {
    let (directory, terminal) = write_reports_with_payload();
    let markdown = directory.read_text("report.md");
    let junit = directory.read_text("report.xml");
    let csv = directory.read_text("report.csv");
    for text in [&terminal, &markdown, &junit, &csv] {
        assert!(text.contains("onerror") && !text.contains('\u{1b}') && !text.contains("\n# e"), "{text}");
    }
    for text in [&terminal, &markdown, &junit] {
        assert!(text.contains("Not exercised"), "{text}");
    }

    assert!(markdown.starts_with("### DIVERGED  blk.1.attn, from position 0"), "{markdown}");
    assert!(markdown.contains("| blk.1.attn | "), "{markdown}");
    assert!(markdown.chars().all(|character| character == '\n' || matches!(character, ' '..='~')), "{markdown}");
    for markup in ["<", " `c", ") | "] {
        assert!(!markdown.contains(markup), "{markup}\n{markdown}");
    }
    let prose = remove_markdown_code(&markdown);
    for markup in ["[a]", "http://", "@d"] {
        assert!(markdown.contains(markup) && !prose.contains(markup), "{markup}\n{markdown}");
    }

    assert!(csv.starts_with("checkpoint,") && csv.contains("\"'</script>"), "{csv}");
    assert_eq!(directory.read_text("report.html").matches("</script>").count(), 2);
    let parse_junit = "import xml.etree.ElementTree as tree; suite = tree.parse('report.xml').find('testsuite'); \
        print(suite.get('name')[:13], [case.get('name') for case in suite if case.find('failure') is not None], len(suite))";
    let junit_summary = directory.run_shell_checked(&format!("python3 -c \"{parse_junit}\""));
    assert_eq!(junit_summary, "</script><img ['verdict', 'blk.1.attn'] 65\n");
}

#[test]
fn inconclusive_verdict_is_a_junit_error() {
    let output = TestDirectory::with_model("llama").run_command("compare -m model.gguf --tokens 5 --junit -");
    assert_eq!(output.status, 3);
    assert!(output.stdout.contains("<error message=\"INCONCLUSIVE"), "{}", output.stdout);
}

#[test]
fn csv_has_a_row_per_checkpoint_or_position_and_escapes_formulas() {
    let directory = create_logits_traces(json!([[1, 2], [3, 4]]), json!([[1, 2], [3, 4]]));
    let formula_record = r#"{"checkpoint":"=SUM(1,2)\u001b","shape":[1],"values":[0]}"#;
    directory.write_file("candidate", directory.read_text("candidate") + formula_record);
    let read_leading_columns = |options: &str, column_count: usize| {
        let stdout = directory.run_checked(&format!("compare candidate reference --csv report.csv {options}"));
        assert!(!stdout.contains('\u{1b}'));
        let rows = csv::Reader::from_path(directory.get_path("report.csv")).unwrap().into_records();
        Vec::from_iter(rows.map(|row| Vec::from_iter(row.unwrap().iter().take(column_count)).join(" ")))
    };
    assert_eq!(read_leading_columns("", 3), ["logits ok 2", "'=SUM(1,2)\\u{1b} unchecked 0"]);
    assert_eq!(read_leading_columns("--by-position", 4)[..2], ["logits 0 0 ok", "logits 0 1 ok"]);
}

#[test]
fn show_prints_statistics_and_values() {
    let directory = create_logits_traces(json!([[1, 3, "nan"], [5, 7, "-inf"]]), json!([]));
    let stdout = directory.run_checked("show candidate logits --position 1");
    let normalized = Vec::from_iter(stdout.split_whitespace()).join(" ");
    let expected = "logits [2, 3] f32 1.000000 7.000000 4.000000 2.236068 1 1 position 1 5.000000 7.000000 -inf";
    assert!(normalized.ends_with(expected), "{normalized}");
    directory.assert_error("show candidate blk.0.out", "has no blk.0.out");
}

/// Loads `report.html` in Chromium, runs `script`, and returns the DOM before the page's script elements.
fn render_html_report(directory: &TestDirectory, script: &str) -> String {
    directory.write_file("scripted.html", format!("{}<script>{script}</script>", directory.read_text("report.html")));
    let offline_flags =
        "--no-first-run --disable-background-networking --disable-component-update --disable-sync --disable-quic";
    let sandbox_flag = "$([ $(id -u) = 0 ] && echo --no-sandbox)";
    let dom = directory.run_shell_checked(&format!(
        "chromium --headless --disable-gpu {sandbox_flag} {offline_flags} --user-data-dir=profile \
         --dump-dom file://$PWD/scripted.html"
    ));
    dom.split("<script id=\"data\"").next().unwrap().into()
}

#[test]
#[ignore = "needs Chromium"]
fn html_report_renders_its_charts_and_escapes_user_text() {
    let (directory, _) = write_reports_with_payload();
    let dom = render_html_report(&directory, "");
    assert!(!dom.contains("<img"), "{dom}");
    for expected in [
        "<title>DIVERGED  blk.1.attn,",
        "&lt;/script&gt;&lt;img",
        "Cause (gqa-mapping)",
        "class=\"local-error\"",
        "class=\"tolerance\"",
        "Difference by head",
        "by column",
        "Worst values",
        "Top tokens",
    ] {
        assert!(dom.contains(expected), "{expected}\n{dom}");
    }
    // A click on the last row of the heatmap selects the logits, and the faulty checkpoint has the darkest row.
    let script = "const box = getElement('map').getBoundingClientRect(), { cellHeight } = getMapLayout();
        getElement('map').dispatchEvent(new MouseEvent('click', { clientX: box.right - 5, clientY: box.top + 62.5 * cellHeight }));
        const readGreen = (_, row) => getElement('map').getContext('2d').getImageData(box.width - 5, (row + 0.5) * cellHeight, 1, 1).data[1];
        const greenValues = checkpoints.map(readGreen);
        document.title = `${getElement('chosen').value} / ${checkpoints[greenValues.indexOf(Math.min(...greenValues))].name}`;";
    let dom = render_html_report(&directory, script);
    assert!(dom.contains("<title>logits (propagated) / blk.1.attn<"), "{dom}");
    assert!(dom.contains("Top tokens at position 8"), "{dom}");
    for (arguments, expected_status) in
        [("-m model.gguf", 0), ("trace.jsonl recorded.jsonl", 0), ("-m model.gguf --inject non-finite", 1)]
    {
        assert_eq!(directory.run_command(&format!("compare {arguments} --html report.html")).status, expected_status);
        assert!(render_html_report(&directory, "").contains("between the sides"), "{arguments}");
    }
}
