//! The progress bar. Its thread only reads counters that the measuring threads leave.

use std::{
    io::{self, IsTerminal},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use indicatif::{HumanCount, ProgressBar, ProgressDrawTarget, ProgressStyle};
use pinwise::ByteSize;
use pinwise_bench::Monitor;

const TICK: Duration = Duration::from_millis(250);
/// A run that is over within this many ticks shows no bar.
const QUIET_TICKS: u32 = 4;
const STEPS: u64 = 1000;

/// It is cleared when dropped.
pub(super) struct Bar {
    bar: ProgressBar,
    _stop_when_dropped: mpsc::Sender<()>,
}

fn style(bounded: bool) -> ProgressStyle {
    let template = if bounded {
        " {elapsed_precise} [{bar:30}] {percent:>3}%  {wide_msg}"
    } else {
        " {elapsed_precise} {wide_msg}"
    };
    ProgressStyle::with_template(template).expect("the templates are valid").progress_chars("=> ")
}

impl Bar {
    /// A bar, if standard error is a terminal.
    pub(super) fn start(monitor: Monitor) -> Option<Self> {
        if !io::stderr().is_terminal() {
            return None;
        }
        let bar = ProgressBar::with_draw_target(Some(STEPS), ProgressDrawTarget::hidden());
        let (stop, stopped) = mpsc::channel::<()>();
        let drawn = bar.clone();
        let draw = move || {
            let mut ticks = 0u32;
            while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                let Some(progress) = monitor.progress() else { continue };
                let count = HumanCount(progress.messages);
                let size = ByteSize(progress.size.into());
                if ticks == 0 {
                    drawn.reset_elapsed();
                    drawn.set_style(style(progress.fraction.is_some()));
                } else if ticks == QUIET_TICKS {
                    drawn.set_draw_target(ProgressDrawTarget::stderr());
                }
                ticks = ticks.saturating_add(1);
                drawn.set_position((progress.fraction.unwrap_or(0.0) * STEPS as f64) as u64);
                drawn.set_message(format!("{count} messages of {size}; Ctrl-C stops"));
            }
        };
        thread::Builder::new().name("progress".into()).spawn(draw).ok()?;
        Some(Self { bar, _stop_when_dropped: stop })
    }

    /// Runs `print` with the bar out of the way.
    pub(super) fn suspend(bar: Option<&Self>, print: impl FnOnce()) {
        match bar {
            Some(Self { bar, .. }) => bar.suspend(print),
            None => print(),
        }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
