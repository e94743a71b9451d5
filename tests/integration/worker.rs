//! The example HTTP server.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use crate::common::{TestDirectory, assert_all_ok, get_checkpoint, get_example_path, get_smollm2_path};

struct Worker {
    child: Child,
    address: String,
}

/// A server-sent event stream that has ended.
#[derive(Default)]
struct EventStream {
    /// The `data` of each event.
    events: Vec<Value>,
    last_event_name: String,
}

impl Worker {
    fn new(directory: &TestDirectory, model_path: &str, engine: &str) -> Self {
        let mut command = directory.create_program_command(get_example_path("worker"));
        command.args(["-m", model_path, "--engine", engine, "--trace", "trace.jsonl", "--port", "0"]);
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut first_line = String::new();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut first_line).unwrap();
        Self { child, address: first_line.trim().strip_prefix("listening on ").unwrap().into() }
    }

    /// Uses HTTP/1.0, so that the response has no chunked transfer encoding.
    fn send_request(&self, method_and_path: &str, body: &str) -> BufReader<TcpStream> {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        let length = body.len();
        write!(
            socket,
            "{method_and_path} HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {length}\r\n\r\n{body}"
        )
        .unwrap();
        BufReader::new(socket)
    }

    fn is_healthy(&self) -> bool {
        let mut response = String::new();
        self.send_request("GET /health", "").read_to_string(&mut response).unwrap();
        response.ends_with("\r\n\r\nok\n")
    }

    /// Posts `request` to `/execute`, and calls `on_event` as each event is received.
    fn execute_request(&self, request: Value, mut on_event: impl FnMut()) -> EventStream {
        let mut stream = EventStream::default();
        for line in self.send_request("POST /execute", &request.to_string()).lines().map(Result::unwrap) {
            if let Some(name) = line.strip_prefix("event: ") {
                stream.last_event_name = name.into();
            } else if let Some(data) = line.strip_prefix("data: ") {
                stream.events.push(serde_json::from_str(data).unwrap());
                on_event();
            }
        }
        stream
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

fn check_serving_while_recording(engine: &str) {
    let directory = TestDirectory::with_model("qwen2 --layers 8");
    let worker = Worker::new(&directory, "model.gguf", engine);
    // The trace must still grow after the first health check, or that check did not overlap the recording.
    let mut trace_sizes = Vec::new();
    let stream = worker.execute_request(json!({"tokens": Vec::from_iter(0..40), "max_tokens": 200}), || {
        assert!(worker.is_healthy());
        trace_sizes.push(directory.get_path("trace.jsonl").metadata().unwrap().len());
    });
    assert_eq!(stream.events.len(), 201);
    assert_eq!(stream.last_event_name, "end");
    assert!(trace_sizes[0] < trace_sizes[200]);
    assert_eq!(worker.execute_request(json!({"tokens": [512], "max_tokens": 1}), || {}).last_event_name, "error");
    assert_eq!(worker.execute_request(json!({"tokens": [3, 4, 5], "max_tokens": 4}), || {}).last_event_name, "end");
    drop(worker);
    let report = directory.run_compare("trace.jsonl -m model.gguf", 0);
    assert_eq!(assert_all_ok(&report), 123);
    assert_eq!(get_checkpoint(&report, "blk.7.ffn_act")["positions"], 239 + 6);
}

#[test]
fn serves_while_recording_and_the_trace_is_complete_after_sigkill() {
    check_serving_while_recording("rust:cpu");
}

#[test]
fn health_checks_succeed_while_a_trace_write_blocks() {
    let directory = TestDirectory::with_model("qwen2");
    // The writer blocks when the FIFO's 64 KiB buffer is full, which is far less than one forward call writes.
    directory.run_shell_checked("mkfifo trace.jsonl.bin");
    let mut fifo = File::options().read(true).write(true).open(directory.get_path("trace.jsonl.bin")).unwrap();
    let worker = Worker::new(&directory, "model.gguf", "rust:cpu");
    let request = json!({"tokens": Vec::from_iter(0..200), "max_tokens": 1});
    let _response = worker.send_request("POST /execute", &request.to_string());
    fifo.read_exact(&mut [0]).unwrap();
    assert!((0..20).all(|_| worker.is_healthy()));
    assert!(!directory.read_text("trace.jsonl").contains("logits"));
}

#[test]
#[ignore = "needs the files of scripts/models"]
fn streams_text_for_a_prompt() {
    let directory = TestDirectory::new();
    let model = get_smollm2_path("q8_0");
    let worker = Worker::new(&directory, model.trim_matches('\''), "rust:cpu");
    let stream = worker.execute_request(json!({"prompt": "What is the capital of France?", "max_tokens": 12}), || {});
    drop(worker);
    let text: String = stream.events.iter().filter_map(|event| event["text"].as_str()).collect();
    assert!(text.contains("Paris"), "{text}");
    directory.run_compare(&format!("trace.jsonl -m {model}"), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_worker_serves_while_recording() {
    check_serving_while_recording("rust:cuda");
}
