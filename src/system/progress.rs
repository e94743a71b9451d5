//! Progress bars on standard error. They are drawn only on a terminal, and only after [`enable_display`].

use std::sync::OnceLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

static DISPLAY: OnceLock<MultiProgress> = OnceLock::new();

pub fn enable_display() {
    DISPLAY.get_or_init(MultiProgress::new);
}

/// Starts a bar for `total` units of work. It is cleared on drop.
pub fn start_bar(message: &str, total: usize) -> ProgressBar {
    add_to_display(ProgressBar::new(total as u64), "{spinner} {msg} [{bar:30}] {percent}%, {elapsed}", message)
}

/// Starts a spinner for work of unknown length. It is cleared on drop.
pub fn start_spinner(message: &str) -> ProgressBar {
    add_to_display(ProgressBar::no_length(), "{spinner} {msg}, {elapsed}", message)
}

fn add_to_display(bar: ProgressBar, template: &str, message: &str) -> ProgressBar {
    let Some(display) = DISPLAY.get().filter(|display| !display.is_hidden()) else { return ProgressBar::hidden() };
    let style = ProgressStyle::with_template(template).expect("the templates above are valid").progress_chars("=> ");
    let bar = display.add(bar).with_style(style).with_message(message.to_owned()).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(120));
    bar
}
