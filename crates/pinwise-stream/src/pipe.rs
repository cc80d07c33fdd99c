//! What a stream's user and its driver share, and what a read or a write does to that.
//!
//! A `Pipe` is behind one lock, which the user takes for each call and the driver for each turn. Neither
//! waits for anything while holding it.

use std::{
    io::{self, IoSlice},
    mem,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use pinwise::{Charge, Error, ErrorKind, Pool};
use pinwise_runtime::{Runtime, Share};
use tokio::io::ReadBuf;

use crate::{inbound::Inbound, outbound::Outbound, wire::WINDOW};

/// How far this end's half of the stream has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Writing {
    Open,
    /// The end is to be sent after the bytes that wait.
    Ending,
    Ended,
}

/// Who has the other side of a pipe.
#[derive(Debug)]
pub(crate) enum Holder {
    User,
    /// The stream was dropped. Its driver is kept running until the last bytes have left.
    Lingering {
        _runtime: Arc<Runtime>,
    },
    /// It was dropped before anybody had it, as in the backlog of a listener that ends.
    Nobody,
}

#[derive(Debug)]
pub(crate) struct Pipe {
    pub(crate) inbound: Inbound,
    pub(crate) outbound: Outbound,
    pub(crate) pool: Pool,
    pub(crate) share: Share,
    pub(crate) writing: Writing,
    /// Some of what was written, or the end, would be lost if this process ended now.
    pub(crate) is_unflushed: bool,
    /// Somebody waits for that to end.
    pub(crate) is_flushing: bool,
    pub(crate) peer_has_ended: bool,
    pub(crate) peer_has_dropped: bool,
    /// Why the connection has closed.
    pub(crate) failure: Option<Error>,
    pub(crate) holder: Holder,
    pub(crate) reader: Option<Waker>,
    pub(crate) writer: Option<Waker>,
    driver: Waker,
    /// The driver will look at this pipe without being woken again.
    pub(crate) is_driver_due: bool,
    _heap: Charge,
}

impl Pipe {
    pub(crate) fn new(
        buffer: usize,
        pool: Pool,
        share: Share,
        heap: Charge,
        driver: Waker,
    ) -> Self {
        Self {
            inbound: Inbound::new(buffer),
            outbound: Outbound::new(buffer),
            pool,
            share,
            writing: Writing::Open,
            is_unflushed: false,
            is_flushing: false,
            peer_has_ended: false,
            peer_has_dropped: false,
            failure: None,
            holder: Holder::User,
            reader: None,
            writer: None,
            driver,
            is_driver_due: false,
            _heap: heap,
        }
    }

    pub(crate) fn wake_driver(&mut self) {
        if !mem::replace(&mut self.is_driver_due, true) {
            self.driver.wake_by_ref();
        }
    }

    pub(crate) fn discard_outbound(&mut self) {
        self.outbound.discard(&mut self.share);
    }

    /// Whether a read would return now.
    pub(crate) fn is_readable(&self) -> bool {
        self.inbound.is_readable() || self.is_at_end() || self.failure.is_some()
    }

    fn is_at_end(&self) -> bool {
        self.peer_has_ended && self.inbound.is_empty()
    }

    pub(crate) fn poll_read(
        &mut self,
        cx: &Context<'_>,
        target: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.inbound.is_readable() {
            let unread = self.inbound.unread();
            let has_freed = self.inbound.read(target, &mut self.share);
            // With less than half a window unread the peer can still send, and its next message brings
            // the driver here.
            if has_freed || unread >= WINDOW / 2 {
                self.wake_driver();
            }
            return Poll::Ready(Ok(()));
        }
        if self.is_at_end() || target.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        if let Some(failure) = &self.failure {
            let cut_off = failure.clone().context("the stream was cut off before its end");
            return Poll::Ready(Err(cut_off.into()));
        }
        self.reader = Some(cx.waker().clone());
        Poll::Pending
    }

    pub(crate) fn poll_write(
        &mut self,
        cx: &Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.writing != Writing::Open {
            return Poll::Ready(Err(broken_pipe("cannot write: the stream is shut down")));
        }
        self.check_peer()?;
        if slices.iter().all(|slice| slice.is_empty()) {
            return Poll::Ready(Ok(0));
        }
        let taken = self.outbound.write(slices, self.is_driver_due, &self.pool, &mut self.share);
        if taken == 0 {
            self.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        self.is_unflushed = true;
        self.wake_driver();
        Poll::Ready(Ok(taken))
    }

    pub(crate) fn poll_flush(&mut self, cx: &Context<'_>) -> Poll<io::Result<()>> {
        if !self.is_unflushed {
            return Poll::Ready(Ok(()));
        }
        self.check_peer()?;
        if !mem::replace(&mut self.is_flushing, true) {
            self.wake_driver();
        }
        self.writer = Some(cx.waker().clone());
        Poll::Pending
    }

    pub(crate) fn poll_shutdown(&mut self, cx: &Context<'_>) -> Poll<io::Result<()>> {
        if self.writing == Writing::Open {
            self.writing = Writing::Ending;
            self.wake_driver();
        }
        std::task::ready!(self.poll_flush(cx))?;
        // The end means nothing to a peer that will read no more, so only lost bytes are an error.
        if self.writing == Writing::Ended || self.peer_has_dropped {
            return Poll::Ready(Ok(()));
        }
        self.check_peer()?;
        self.writer = Some(cx.waker().clone());
        Poll::Pending
    }

    /// Fails if the peer will take no more bytes.
    fn check_peer(&self) -> io::Result<()> {
        if self.peer_has_dropped {
            return Err(broken_pipe("cannot write: the peer has dropped the stream"));
        }
        self.failure.clone().map_or(Ok(()), |failure| Err(failure.context("cannot write").into()))
    }
}

fn broken_pipe(message: &str) -> io::Error {
    io::Error::new(io::ErrorKind::BrokenPipe, Error::new(ErrorKind::Disconnected, message))
}
