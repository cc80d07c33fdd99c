//! One QP's send queue, and what waits for room in it. It decides which work requests are signalled,
//! and touches no other connection.

use std::collections::VecDeque;

use pinwise::{
    Access, Buffer, ConnectionId, Error, Features, Remote, Request, Result, Window, Worker,
};

use super::{chunks::ChunksOnCard, session::Post, sizing::longest_answer};
use crate::{wire, wire::Immediate};

/// Heartbeats and fences that may wait, beyond two posts for each chunk.
const SPARE: usize = 256;

/// The `wr_id` of the window bind that carries out a [`Post::Invalidate`]. Every other work request's is 0.
pub(super) struct InvalidateTag {
    pub(super) chunk: u16,
    pub(super) serial: u32,
}

impl InvalidateTag {
    const MARK: u64 = 1 << 63;

    pub(super) fn parse(tag: u64) -> Option<Self> {
        (tag & Self::MARK != 0).then_some(Self { chunk: tag as u16, serial: (tag >> 16) as u32 })
    }

    fn emit(self) -> u64 {
        Self::MARK | u64::from(self.serial) << 16 | u64::from(self.chunk)
    }
}

pub(super) struct SendQueue {
    pub(super) id: ConnectionId,
    backlog: VecDeque<Post>,
    longest_backlog: usize,
    /// The keys so far, while a path's windows are first opened.
    keys: Vec<Remote>,
    /// Work requests since the last signalled one, and the most that there may be.
    unsignalled: u32,
    longest_run: u32,
    /// Signalled requests that have not completed.
    pub(super) awaited: u32,
    /// Has every response signalled, so that [`is_quiet`](Self::is_quiet) covers it.
    pub(super) signal_all: bool,
    /// The bytes of the client's writes that have been seen to complete.
    pub(super) written: u64,
}

impl SendQueue {
    pub(super) fn new(worker: &Worker, id: ConnectionId, depth: u16) -> Self {
        Self {
            id,
            backlog: VecDeque::new(),
            longest_backlog: 2 * usize::from(depth) + SPARE,
            keys: Vec::new(),
            unsignalled: 0,
            longest_run: worker.info(id).map_or(1, |info| info.send_depth / 8),
            awaited: 0,
            // On `soft`, pages may be given back only while no response is half sent.
            signal_all: worker.device().supports(Features::HOST_PROGRESS),
            written: 0,
        }
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.awaited == 0 && self.backlog.is_empty()
    }

    pub(super) fn push(&mut self, post: Post) -> Result<()> {
        if self.backlog.len() >= self.longest_backlog {
            return Err(Error::protocol("the client goes on sending, and takes no responses"));
        }
        self.backlog.push_back(post);
        Ok(())
    }

    /// Posts as much as there is room for. `windows` are the path's, if it has any.
    pub(super) fn flush(
        &mut self,
        worker: &mut Worker,
        chunks: &ChunksOnCard,
        windows: &[Window],
    ) -> Result<()> {
        let id = self.id;
        let most = longest_answer(!windows.is_empty());
        while let Some(&post) = self.backlog.front()
            && let room = worker.send_room(id)
            && room >= most
        {
            // Whenever the queue is too full to go on, a completion is on its way.
            let mut signal =
                self.signal_all || room < 2 * most || self.unsignalled >= self.longest_run;
            match post {
                Post::Immediate(what) => {
                    let request = Request::write_with_immediate((), Remote::default(), what.emit());
                    worker.post(id, request.signalled(signal))?;
                }
                Post::Keys if self.keys.len() < windows.len() => {
                    let window = &windows[self.keys.len()];
                    self.keys.push(worker.bind_window(
                        id,
                        window,
                        Access::WRITE,
                        signal.then_some(0),
                    )?);
                    self.count(signal);
                    continue;
                }
                Post::Keys => {
                    let mut keys = std::mem::take(&mut self.keys);
                    // With fixed rkeys, one descriptor covers every chunk.
                    if windows.is_empty() {
                        keys.push(chunks.memory.remote());
                    }
                    let mut list = Buffer::from(wire::emit_info_response(&keys));
                    list.register(&chunks.domain)?;
                    worker.post(id, Request::send(list))?;
                    signal = true;
                }
                Post::Invalidate { chunk, serial } => {
                    let tag = InvalidateTag { chunk, serial }.emit();
                    worker.bind_window(
                        id,
                        &windows[usize::from(chunk)],
                        Access::empty(),
                        Some(tag),
                    )?;
                    signal = true;
                }
                Post::Answer { chunk, errno, target } => {
                    let to = target.unwrap_or_default();
                    let data = chunks.part(chunk, to.len())?;
                    let response = Immediate::Response { chunk: chunk.into(), errno }.emit();
                    match windows.get(usize::from(chunk)) {
                        None => worker.post(
                            id,
                            Request::write_with_immediate(data, to, response).signalled(signal),
                        )?,
                        Some(window) => {
                            // The rkey needs a Send of its own, so a read's data goes ahead of it.
                            let key = worker.bind_window(id, window, Access::WRITE, None)?.key();
                            if !to.is_empty() {
                                worker.post(id, Request::write(data, to).signalled(false))?;
                            }
                            let key = wire::emit_new_key(chunk, key);
                            worker.post(
                                id,
                                Request::send_with_immediate(&key, response).signalled(signal),
                            )?;
                        }
                    }
                }
            }
            self.count(signal);
            self.backlog.pop_front();
        }
        Ok(())
    }

    fn count(&mut self, signalled: bool) {
        self.awaited += u32::from(signalled);
        self.unsignalled = if signalled { 0 } else { self.unsignalled + 1 };
    }
}
