//! The command that repeats this run.

use std::env;

use crate::report::quote_command;

/// The options that take the path of a report, and do not affect the comparison.
const REPORT_OPTIONS: [&str; 5] = ["--json", "--csv", "--markdown", "--junit", "--html"];

/// Returns this process's command line without its report options, which may name temporary files.
pub fn format_repeat_command() -> String {
    let mut kept_arguments = vec!["llama-parity".into()];
    let mut arguments = env::args_os().skip(1);
    while let Some(argument) = arguments.next() {
        match &*argument.to_string_lossy() {
            "--by-position" => {}
            option if REPORT_OPTIONS.contains(&option) => _ = arguments.next(),
            option if option.split_once('=').is_some_and(|(name, _)| REPORT_OPTIONS.contains(&name)) => {}
            // A prompt may itself look like an option.
            "-p" | "--prompt" => kept_arguments.extend([argument.clone()].into_iter().chain(arguments.next())),
            _ => kept_arguments.push(argument.clone()),
        }
    }
    quote_command(kept_arguments)
}
