//! Sleeping under tokio.
//!
//! It has tokio's reactor watch the worker's descriptor, and uses tokio's timers. It spawns no
//! task.

use super::{Event, Worker};
use crate::Result;

impl Worker {
    /// As [`wait`](Self::wait), as a task of tokio. It needs this crate's `tokio` feature.
    ///
    /// Posts are sent and `soft` serves its peers while this is awaited, so [`flush`](Self::flush)
    /// before awaiting anything else for long. Dropping the future loses no event, which makes it
    /// fit for `select!` and `timeout`. A busy worker still yields to other tasks.
    ///
    /// ```
    #[doc = include_str!("../../examples/tokio.rs")]
    /// ```
    ///
    /// # Panics
    ///
    /// Outside a runtime that has I/O and time enabled. The worker stays with the first runtime
    /// that it sleeps on, and takes one more file descriptor from then on.
    pub async fn wait_tokio(&mut self) -> Result<Event> {
        tokio::task::coop::consume_budget().await;
        let mut idle_since = None;
        loop {
            if let Some(event) = self.poll()? {
                self.end_wait(idle_since);
                return Ok(event);
            }
            if self.polls_on(&mut idle_since) {
                tokio::task::yield_now().await;
                continue;
            }
            let due = self.arm(crate::Wake::Any)?;
            let slept = self.sleep_until(due).await;
            slept.map_err(|cause| crate::Error::os("cannot wait for the device", cause))?;
        }
    }

    #[cfg(feature = "tokio")]
    async fn sleep_until(&mut self, due: Option<std::time::Instant>) -> std::io::Result<()> {
        use std::{io::ErrorKind::WouldBlock, os::fd::AsFd, time::Instant};

        use tokio::{net::unix::pipe::Receiver, task::coop::consume_budget, time::timeout_at};

        // Tokio's timers would round the present up to their next millisecond.
        if due.is_some_and(|due| due <= Instant::now()) {
            consume_budget().await;
            return Ok(());
        }
        // A pipe's reading end is tokio's one safe way to watch any descriptor.
        let watched_fd = match self.watched_fd.take() {
            Some(watched_fd) => watched_fd,
            None => Receiver::from_owned_fd_unchecked(self.as_fd().try_clone_to_owned()?)?,
        };
        let watched_fd = self.watched_fd.insert(watched_fd);
        match due {
            Some(due) => timeout_at(due.into(), watched_fd.readable()).await.unwrap_or(Ok(()))?,
            None => watched_fd.readable().await?,
        }
        // Tokio takes it to be readable until a read says otherwise.
        let _ = watched_fd.try_io(|| Err::<(), _>(WouldBlock.into()));
        // `readable` spends none of the task's budget.
        consume_budget().await;
        Ok(())
    }
}
