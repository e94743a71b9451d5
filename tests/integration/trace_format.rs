//! The trace recorder and reader, through the library.

use std::fs;
use std::path::Path;

use half::{bf16, f16};
use llama_parity::trace::{Checkpoint, Dtype, Encoding, Header, Position, Recorder, Selection, Stage, Trace};

use crate::common::{TestDirectory, read_trace_row};

const HEADER: &str = r#"{"parity":1,"tokens":[5,6]}"#;

fn parse_trace(text: &str) -> Result<Trace, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    Trace::open(file.path()).map_err(|error| error.to_string())
}

fn read_row(trace: &Trace, checkpoint: &str, pos: usize) -> Vec<f32> {
    read_trace_row(trace, checkpoint, 0, pos)
}

/// Formats a trace with one `logits` record, which also has the JSON members `fields`.
fn format_logits_trace(fields: &str) -> String {
    format!("{HEADER}\n{{\"checkpoint\":\"logits\",{fields}}}\n")
}

fn parse_logits_trace(fields: &str) -> Trace {
    parse_trace(&format_logits_trace(fields)).unwrap()
}

fn create_recorder(path: &Path, selection: Selection, encoding: Encoding) -> Recorder {
    Recorder::create(path, &Header::default(), selection, encoding).unwrap()
}

#[test]
fn special_values_round_trip_bitwise() {
    let directory = TestDirectory::new();
    let values = [0.1, -0.0, f32::MAX, 1e-45, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    for encoding in [Encoding::SideFile, Encoding::Inline] {
        let recorder = create_recorder(&directory.get_path("trace.jsonl"), Selection::default(), encoding);
        // An odd number of f16 values is first, so that the f32 values after them are unaligned.
        recorder.record(Checkpoint::Embedding, Position::new(3), 7, &values.map(f16::from_f32)).unwrap();
        recorder.record(Checkpoint::OutputNorm, Position::new(3), 7, &values).unwrap();
        recorder.record(Checkpoint::Logits, Position::new(3), 7, &values.map(bf16::from_f32)).unwrap();
        let trace = directory.open_trace("trace.jsonl");
        let read_bits = |checkpoint| Vec::from_iter(read_row(&trace, checkpoint, 3).into_iter().map(f32::to_bits));
        assert_eq!(read_bits("embedding"), values.map(|value| f16::from_f32(value).to_f32().to_bits()));
        assert_eq!(read_bits("output_norm"), values.map(f32::to_bits));
        assert_eq!(read_bits("logits"), values.map(|value| bf16::from_f32(value).to_f32().to_bits()));
        assert_eq!(trace.get_records(Checkpoint::Logits)[0].dtype, Dtype::Bf16);
    }
}

#[test]
fn each_record_is_written_before_its_call_returns() {
    let directory = TestDirectory::new();
    let selection = Selection { max_value_count: Some(2), ..Selection::default() };
    let recorder = create_recorder(&directory.get_path("trace.jsonl"), selection, Encoding::SideFile);
    recorder.record(Checkpoint::Embedding, Position::new(0), 3, &[1f32, 2., 3., 4., 5., 6.]).unwrap();
    let partial_trace = directory.open_trace("trace.jsonl");
    assert_eq!(read_row(&partial_trace, "embedding", 1), [4., 5.]);
    assert!(partial_trace.is_truncated());
    recorder.end(Position::new(2)).unwrap();
    assert!(!directory.open_trace("trace.jsonl").is_truncated());
    assert!(recorder.record(Checkpoint::Logits, Position::new(0), 3, &[1f32; 4]).is_err());
}

#[test]
fn checkpoints_sort_in_graph_order_and_their_names_round_trip() {
    let names = ["embedding", "blk.2.attn_norm", "blk.2.q_rope", "blk.2.out", "blk.10.attn_q", "output_norm", "logits"];
    let checkpoints = names.map(|name| name.parse::<Checkpoint>().unwrap());
    assert!(checkpoints.is_sorted());
    assert_eq!(checkpoints.map(|checkpoint| checkpoint.to_string()), names);
    assert_eq!("l_out-5".parse(), Ok(Checkpoint::Layer(5, Stage::Out)));
    assert_eq!("result_norm".parse(), Ok(Checkpoint::OutputNorm));
    assert!("Qcur-0".parse::<Checkpoint>().is_err());
}

#[test]
fn every_non_finite_literal_is_parsed() {
    let parse_literal = |literal: &str| {
        let trace =
            parse_logits_trace(&format!(r#""max":{literal},"shape":[1,3],"values":[{literal}, 1.5, {literal}]"#));
        let values = read_row(&trace, "logits", 0);
        assert_eq!(values[1], 1.5, "{literal}");
        assert_eq!(values[0].to_string(), values[2].to_string(), "{literal}");
        values[0]
    };
    for literal in
        ["nan", "-nan", "NaN", "NAN", "\"nan\"", "\"NaN\"", "null", "-nan(ind)", "nan(0x8000)", "1.#QNAN0", "-1.#IND00"]
    {
        assert!(parse_literal(literal).is_nan(), "{literal}");
    }
    for literal in ["inf", "+Inf", "Infinity", "INF", "\"inf\"", "\"Infinity\"", "1.#INF00"] {
        assert_eq!(parse_literal(literal), f32::INFINITY, "{literal}");
    }
    for literal in ["-inf", "-Inf", "-Infinity", "\"-inf\"", "-1.#INF"] {
        assert_eq!(parse_literal(literal), f32::NEG_INFINITY, "{literal}");
    }
}

#[test]
fn every_shape_and_array_syntax_is_parsed() {
    for shape in ["[4]", "[1,4]", "[1, 2, 2]", "\"[1,4]\"", "\"(1, 4)\"", "\"1x4\""] {
        let trace = parse_logits_trace(&format!(r#""shape":{shape},"values":[1,2,3,4]"#));
        assert_eq!(read_row(&trace, "logits", 0), [1., 2., 3., 4.], "{shape}");
    }
    for values in ["[[1, 2], [3, 4]]", "[1,2,3,4,]"] {
        let trace = parse_logits_trace(&format!(r#""shape":[2,2],"values":{values}"#));
        assert_eq!(read_row(&trace, "logits", 1), [3., 4.], "{values}");
    }
}

#[test]
fn line_endings_line_order_and_log_lines_do_not_change_the_rows() {
    let [first, second] =
        [0, 1].map(|pos| format!(r#"{{"checkpoint":"logits","pos":{pos},"shape":[2],"values":[{pos},7]}}"#));
    let cases = [
        (format!("\u{feff}{HEADER}\r\n\r\n{first}\r\n{second}\r\n"), 0),
        (format!("{second}\n{first}\n{first}\n{HEADER}"), 0),
        (
            format!(
                "loading {{model}}\n{HEADER}{first}\n{{\"level\":\"info\",\"tokens\":2}}\n[12:00] {second}\ndone {{"
            ),
            3,
        ),
    ];
    for (text, skipped_line_count) in cases {
        let trace = parse_trace(&text).unwrap();
        assert_eq!([read_row(&trace, "logits", 0), read_row(&trace, "logits", 1)], [[0., 7.], [1., 7.]]);
        assert_eq!(trace.get_tokens().len(), 2);
        assert_eq!(trace.count_skipped_lines(), skipped_line_count);
        assert!(!trace.is_truncated());
    }
}

#[test]
fn legacy_dialects_are_parsed() {
    let numbered_records = ["C0", "C1", "C5", "C10", "C23", "C24", "C25"].map(|code| {
        format!(r#"{{"team":"x","ref":"ours","chk":"{code}","tok":2,"dims":2,"dtype":"f16","values":[1,2]}}"#)
    });
    let trace = parse_trace(&numbered_records.join("\n")).unwrap();
    let names: Vec<_> = trace.iter_checkpoints().map(|checkpoint| checkpoint.to_string()).collect();
    assert_eq!(names, ["embedding", "blk.0.out", "blk.5.out", "blk.10.out", "blk.23.out", "output_norm", "logits"]);
    assert_eq!(read_row(&trace, "blk.5.out", 2), [1., 2.]);

    let named_record =
        r#"{"team":"x","checkpoint":"logits","token_idx":7,"shape":"[1,900]","dtype":"f32","values":[3,4]}"#;
    let trace = parse_trace(named_record).unwrap();
    assert_eq!(read_row(&trace, "logits", 7), [3., 4.]);
    assert_eq!(trace.get_records(Checkpoint::Logits)[0].width, Some(900));
}

#[test]
fn print_precision_is_inferred_from_the_digits() {
    let get_max_error = |values: &str, magnitude| {
        let trace = parse_logits_trace(&format!(r#""shape":[2],"values":{values}"#));
        trace.get_records(Checkpoint::Logits)[0].print_precision.get_max_error(magnitude)
    };
    assert!((get_max_error("[0.001200,-0.000031]", 1e-3) / 5e-7 - 1.0).abs() < 1e-9);
    assert!((get_max_error("[1.23457e-05,1234.5]", 1000.0) / 5e-3 - 1.0).abs() < 1e-9);
}

#[test]
fn invalid_record_is_rejected_with_its_line_number() {
    let valid = r#"{"checkpoint":"logits","shape":[2],"values":[1,2]}"#;
    let cases = [
        (
            format_logits_trace(r#""shape":[2,3],"values":[1,2,3]"#),
            ":2: logits: expected 6 values for shape [2, 3], found 3",
        ),
        (format_logits_trace(r#""shape":[2],"dtype":"int8","values":[1,2]"#), ":2: logits: \"dtype\" must be"),
        (format_logits_trace(r#""shape":[2],"pos":-1,"values":[1,2]"#), ":2: logits: \"pos\" must be"),
        (format_logits_trace(r#""shape":[2],"pos":3735928559,"values":[1,2]"#), "exceeds the maximum position"),
        (format_logits_trace(r#""shape":[2],"dtype":"f32","offset":0"#), ":2: the values are in the side file"),
        (format!("{HEADER}\n{}\n{valid}", &valid[..30]), ":2: malformed record"),
        (format!("{HEADER}\n{}\n{valid}", &valid[20..]), ":2: malformed record"),
        (format!("{valid}\n{}", valid.replace("1,2", "1,3")), ":2: logits at position 0 is also on line 1"),
        (r#"{"parity":2}"#.into(), ":1: the trace is in format 2"),
        ("hello\n".into(), "not a trace"),
    ];
    for (text, expected_message) in cases {
        let error = parse_trace(&text).err().expect(expected_message);
        assert!(error.contains(expected_message), "expected {expected_message:?}, found {error:?}");
    }
}
