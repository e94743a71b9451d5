//! Property tests of the trace format and the diff, on seeded random traces.

use std::fs;

use half::{bf16, f16};
use llama_parity::comparison::{ComparisonInput, SideInput, Verdict, compare_traces};
use llama_parity::trace::{
    Checkpoint, Element, Encoding, Header, Position, Recorder, Selection, Stage, Trace, get_side_file_path,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const CHECKPOINTS: [Checkpoint; 4] =
    [Checkpoint::Embedding, Checkpoint::Layer(0, Stage::Out), Checkpoint::OutputNorm, Checkpoint::Logits];
const ROW_COUNT: usize = 6;
const WIDTH: usize = 24;
const VALUE_COUNT: usize = CHECKPOINTS.len() * ROW_COUNT * WIDTH;

#[derive(Clone, Copy, Debug)]
struct Layout {
    rows_per_record: usize,
    encoding: Encoding,
}

const DEFAULT_LAYOUT: Layout = Layout { rows_per_record: ROW_COUNT, encoding: Encoding::SideFile };

fn generate_layout() -> impl Strategy<Value = Layout> {
    (1..=ROW_COUNT, prop_oneof![Just(Encoding::Inline), Just(Encoding::SideFile)])
        .prop_map(|(rows_per_record, encoding)| Layout { rows_per_record, encoding })
}

struct SerializedTrace {
    lines: Vec<String>,
    side_file: Vec<u8>,
}

impl SerializedTrace {
    fn from_values<T: Element>(values: &[T], layout: Layout) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("trace.jsonl");
        let recorder = Recorder::create(&path, &Header::default(), Selection::default(), layout.encoding).unwrap();
        recorder.tokens(Position::new(0), &[7; ROW_COUNT]).unwrap();
        for (checkpoint, rows) in CHECKPOINTS.into_iter().zip(values.chunks(ROW_COUNT * WIDTH)) {
            for (index, rows) in rows.chunks(layout.rows_per_record * WIDTH).enumerate() {
                recorder.record(checkpoint, Position::new(index * layout.rows_per_record), WIDTH, rows).unwrap();
            }
        }
        recorder.end(Position::new(ROW_COUNT)).unwrap();
        Self {
            lines: fs::read_to_string(&path).unwrap().lines().map(String::from).collect(),
            side_file: fs::read(get_side_file_path(&path)).unwrap_or_default(),
        }
    }

    fn into_trace(self) -> Trace {
        Trace::from_bytes(self.lines.join("\n").into(), self.side_file).unwrap()
    }
}

fn create_trace<T: Element>(values: &[T], layout: Layout) -> Trace {
    SerializedTrace::from_values(values, layout).into_trace()
}

/// Returns the verdict, and the checkpoint and position of the first divergence.
fn compute_verdict(candidate: &Trace, reference: &Trace) -> (Verdict, Option<(Checkpoint, usize)>) {
    let sides = [candidate, reference].map(SideInput::from_stored_trace);
    let input = ComparisonInput { sides, model: None, selection: &Selection::default(), fixed_tolerance: None };
    let result = compare_traces(&input, None).unwrap();
    let location = result.divergences.first().map(|divergence| (divergence.checkpoint, divergence.position.pos));
    (result.get_verdict(), location)
}

fn is_round_trip_exact<T: Element>(values: &[T], layout: Layout) -> bool {
    let trace = create_trace(values, layout);
    let read_values: Vec<f32> = trace.iter_records().flat_map(|record| trace.read_values(record).unwrap()).collect();
    // The inline encoding does not preserve the sign and the payload of a NaN.
    let is_equal = |(&read, &written): (&f32, &T)| {
        read.to_bits() == written.into().to_bits()
            || layout.encoding == Encoding::Inline && read.is_nan() && written.into().is_nan()
    };
    read_values.len() == values.len() && read_values.iter().zip(values).all(is_equal)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn values_round_trip_bitwise(bits in vec(any::<u32>(), VALUE_COUNT), layout in generate_layout()) {
        let iter_low_bits = || bits.iter().map(|&bits| bits as u16);
        prop_assert!(is_round_trip_exact(&Vec::from_iter(bits.iter().copied().map(f32::from_bits)), layout));
        prop_assert!(is_round_trip_exact(&Vec::from_iter(iter_low_bits().map(f16::from_bits)), layout));
        prop_assert!(is_round_trip_exact(&Vec::from_iter(iter_low_bits().map(bf16::from_bits)), layout));
    }

    #[test]
    fn verdict_is_independent_of_line_order_and_encoding(
        values in vec(-4f32..4.0, VALUE_COUNT),
        first_scaled_index in 0..VALUE_COUNT,
        factor in prop_oneof![Just(1.0), 1f32..1.01, -9f32..9.0],
        layout in generate_layout(),
        sort_keys in vec(any::<u32>(), 64),
    ) {
        let reference = create_trace(&values, DEFAULT_LAYOUT);
        let mut scaled_values = values;
        scaled_values[first_scaled_index..].iter_mut().for_each(|value| *value *= factor);
        let expected = compute_verdict(&create_trace(&scaled_values, DEFAULT_LAYOUT), &reference);
        prop_assert!(factor != 1.0 || expected.0 == Verdict::Pass);

        let mut shuffled = SerializedTrace::from_values(&scaled_values, layout);
        let mut keyed_lines = Vec::from_iter(sort_keys.into_iter().zip(shuffled.lines));
        keyed_lines.sort();
        shuffled.lines = keyed_lines.into_iter().map(|(_, line)| line).collect();
        prop_assert_eq!(compute_verdict(&shuffled.into_trace(), &reference), expected);
    }

    #[test]
    fn nan_never_passes(
        values in vec(-4f32..4.0, VALUE_COUNT),
        nan_index in 0..VALUE_COUNT,
        nan_side_mask in 1..4,
        layout in generate_layout(),
    ) {
        let mut values_with_nan = values.clone();
        values_with_nan[nan_index] = f32::NAN;
        let [candidate, reference] = [1, 2].map(|side_bit| {
            create_trace(if nan_side_mask & side_bit == 0 { &values } else { &values_with_nan }, layout)
        });
        let expected_location = (CHECKPOINTS[nan_index / (ROW_COUNT * WIDTH)], nan_index / WIDTH % ROW_COUNT);
        prop_assert_eq!(compute_verdict(&candidate, &reference), (Verdict::Diverged, Some(expected_location)));
    }
}
