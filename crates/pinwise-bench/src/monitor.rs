//! Watching and stopping a test from another thread.
//!
//! Measuring threads touch only its atomics. The mutex is shared by the thread that runs the test
//! and by whoever shows its progress.

use std::{
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use pinwise::{Error, Result};
use pinwise_base::sync::lock;

use crate::{Length, Settings};

/// A [`Bench`](crate::Bench)'s progress and stop flag. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Monitor {
    stop: Arc<AtomicBool>,
    /// Why a server has cut the test off.
    aborted: Arc<OnceLock<Error>>,
    messages: Arc<AtomicU64>,
    stage: Arc<Mutex<Option<Stage>>>,
}

#[derive(Clone, Copy, Debug)]
struct Stage {
    size: u32,
    /// Its index among the sizes.
    index: usize,
    size_count: usize,
    length: Length,
    queue_pairs: u32,
    started: Instant,
}

/// How far a test has come.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// The size that is running.
    pub size: u32,
    /// Its messages so far, on all queue pairs together. This lags by up to 50 ms.
    pub messages: u64,
    /// The part of the whole test that is done, from 0 to 1. An endless run has none.
    pub fraction: Option<f64>,
}

impl Monitor {
    /// Ends the test early. What was measured is still reported, a pinwise peer stops too, and
    /// [`serve`](crate::Bench::serve) or [`connect`](crate::Bench::connect) returns `Ok`.
    pub fn stop(&self) {
        self.stop.store(true, Relaxed);
    }

    /// Whether this end was told to stop.
    pub fn is_stopped(&self) -> bool {
        self.stop.load(Relaxed)
    }

    /// Makes the test fail with `why`, whatever its peer does.
    pub(crate) fn abort(&self, why: Error) {
        self.aborted.get_or_init(|| why);
    }

    /// Fails once the test has been [aborted](Self::abort).
    pub(crate) fn check(&self) -> Result<()> {
        self.aborted.get().cloned().map_or(Ok(()), Err)
    }

    /// The progress, while this end measures. It takes no lock that a measuring thread does.
    pub fn progress(&self) -> Option<Progress> {
        let stage = (*lock(&self.stage))?;
        let messages = self.messages.load(Relaxed);

        let part = match stage.length {
            Length::Count { iterations } => {
                Some(messages as f64 / iterations as f64 / f64::from(stage.queue_pairs))
            }
            Length::Timed { seconds, .. } => {
                Some(stage.started.elapsed().as_secs_f64() / f64::from(seconds))
            }
            Length::Endless { .. } => None,
        };
        let fraction =
            part.map(|part| (stage.index as f64 + part.min(1.0)) / stage.size_count as f64);
        Some(Progress { size: stage.size, messages, fraction })
    }

    /// Starts on the size with this index.
    pub(crate) fn begin(&self, settings: &Settings, index: usize) {
        let mut stage = lock(&self.stage);
        self.messages.store(0, Relaxed);
        *stage = Some(Stage {
            size: settings.sizes[index],
            index,
            size_count: settings.sizes.len(),
            length: settings.length,
            queue_pairs: settings.queue_pairs,
            started: Instant::now(),
        });
    }

    /// Ends the measuring, so that there is no progress to show.
    pub(crate) fn end(&self) {
        *lock(&self.stage) = None;
    }

    pub(crate) fn add(&self, messages: u64) {
        self.messages.fetch_add(messages, Relaxed);
    }
}
