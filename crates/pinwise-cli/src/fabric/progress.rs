//! Shows how far the test is: as a bar on a terminal, and as a line now and then in a launcher's log.

use std::{
    cell::Cell,
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};
use pinwise_fabric::{Observer, Stage};

use crate::{output::remark, signals::Signals};

const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct Display<'a> {
    signals: &'a Signals,
    bar: Option<ProgressBar>,
    stage: Cell<Option<Stage>>,
    /// A test that is over by then shows no line.
    first_line: Instant,
    next_line: Cell<Instant>,
}

/// What is being counted, how many are done, and of how many.
fn count(stage: Stage) -> (&'static str, u64, u64) {
    match stage {
        Stage::Gathering { here, of } => ("hosts here:", here as u64, of as u64),
        Stage::Testing(progress) => {
            let what = if progress.retesting { "testing suspects again, round" } else { "round" };
            (what, progress.round.into(), progress.rounds.into())
        }
    }
}

impl<'a> Display<'a> {
    pub(super) fn new(signals: &'a Signals) -> Self {
        let style = ProgressStyle::with_template(" {elapsed_precise} [{bar:30}] {wide_msg}");
        let style = style.expect("the template is valid").progress_chars("=> ");
        let bar = io::stderr().is_terminal().then(|| ProgressBar::new(1).with_style(style));
        let first_line = Instant::now() + Duration::from_secs(1);
        Self { signals, bar, stage: Cell::new(None), first_line, next_line: Cell::new(first_line) }
    }

    fn draw(&self) {
        let Some((what, done, all)) = self.stage.get().map(count) else { return };
        let text = format!("{what} {done} of {all}");
        if let Some(bar) = &self.bar {
            bar.set_length(all);
            bar.set_position(done);
            bar.set_message(text);
        } else if Instant::now() >= self.next_line.get() {
            self.next_line.set(Instant::now() + LINE_INTERVAL);
            remark("progress", text);
        }
    }
}

impl Observer for Display<'_> {
    fn progress(&self, stage: Stage) {
        let earlier = self.stage.replace(Some(stage));
        // The end of the wait for hosts is news, if the log has shown that wait.
        if let (Some(Stage::Gathering { .. }), Stage::Testing(_)) = (earlier, stage) {
            self.next_line.set(self.first_line);
        }
    }

    fn tick(&self) -> bool {
        self.draw();
        self.signals.caught().is_none()
    }
}

impl Drop for Display<'_> {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}
