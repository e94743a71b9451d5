//! Prints the mean duration of `tap::record` in nanoseconds. Usage: `record ROWS WIDTH CALLS`.

use std::hint::black_box;
use std::time::Instant;

use llama_parity::tap;

fn main() -> anyhow::Result<()> {
    let arguments = std::env::args().skip(1).map(|argument| argument.parse()).collect::<Result<Vec<usize>, _>>()?;
    let [row_count, width, call_count] = arguments[..] else { anyhow::bail!("usage: record ROWS WIDTH CALLS") };
    let values = vec![0.5f32; row_count * width];
    let start_time = Instant::now();
    tap::begin(0, &vec![1; row_count]);
    for layer in 0..call_count {
        tap::record(format_args!("blk.{layer}.out"), width, black_box(&values));
    }
    tap::end();
    println!("{}", start_time.elapsed().as_secs_f64() * 1e9 / call_count as f64);
    Ok(())
}
