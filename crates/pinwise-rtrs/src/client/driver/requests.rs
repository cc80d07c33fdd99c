//! A request's way from the queue to a chunk and a path, and back to its caller.

use std::time::Instant;

use pinwise::{Error, ErrorKind};
use pinwise_runtime::Context;

use super::{Driver, TAKEN};
use crate::client::job::{Destination, Job, SENDS};

impl Driver {
    pub(super) fn job(&mut self, chunk: u16) -> &mut Job {
        self.jobs[usize::from(chunk)].as_mut().expect(TAKEN)
    }

    /// A request is over once it has its response, and the server's rkey to its buffer has ended.
    pub(super) fn finish_if_done(&mut self, chunk: u16) {
        let is_done = |job: &mut Job| job.outcome.is_some() && !job.is_returning();
        if let Some(mut job) = self.jobs[usize::from(chunk)].take_if(is_done) {
            let outcome = job.outcome.take().unwrap_or(Ok(()));
            job.finish(outcome);
            self.session.free_chunk(chunk);
        }
    }

    /// Frees the chunks of unsent requests that have failed, or whose callers have gone.
    pub(super) fn drop_unwanted(&mut self) {
        self.queue.retain(Job::is_wanted);
        let is_unwanted = |job: &Job| !job.is_wanted() && !job.is_returning();
        for chunk in self
            .session
            .withdraw(|chunk| self.jobs[usize::from(chunk)].as_ref().is_some_and(is_unwanted))
        {
            self.jobs[usize::from(chunk)] = None;
            self.session.free_chunk(chunk);
        }
    }

    /// Sends requests while there are chunks, paths and room.
    pub(super) fn send(&mut self, cx: &mut Context<'_>) {
        while !self.queue.is_empty()
            && let Some(chunk) = self.session.take_chunk()
        {
            self.jobs[usize::from(chunk)] = self.queue.pop_front();
        }
        let Some(geometry) = self.geometry else { return };
        loop {
            let has_room = |id| {
                let io = self.paths.get(&id).and_then(|path| path.connections.as_ref()?.io);
                let room = |io| Some(cx.on_connection(io)?.worker().send_room(io));
                io.and_then(room).is_some_and(|room| room >= SENDS)
            };
            let Some((chunk, id)) = self.session.next(has_room) else { return };
            let Some(path) = self.paths.get_mut(&id) else { return };
            let Some(up) = &mut path.connections else { return };
            let (Some(connection), Some(slots)) = (up.io, &up.slots) else { return };
            let Some(mut cx) = cx.on_connection(connection) else { return };
            let job = self.jobs[usize::from(chunk)].as_mut().expect(TAKEN);
            if job.is_returning() {
                return;
            } else if !job.is_wanted() {
                self.drop_unwanted();
                continue;
            }
            let remote = up.keys[usize::from(chunk)];
            let to = Destination { connection, domain: &up.domain, chunk, remote, geometry, slots };
            match job.send(cx.worker(), to) {
                Ok(()) => {
                    path.requests += 1;
                    if let Some(meter) = &mut up.meter {
                        meter.sent(job.bytes_sent());
                    }
                    self.session.handle_sent(id);
                }
                // The end of another request frees its MR for this one, and starts another turn.
                Err(error) if error.kind() == ErrorKind::OverBudget && self.has_outstanding() => {
                    return;
                }
                // The connection is up and has room, so that is the request's own fault.
                Err(error) => {
                    let job = self.job(chunk);
                    job.fail(&error);
                    job.recall(cx.worker(), chunk);
                }
            }
        }
    }

    /// Whether a request awaits its response, or the return of its buffer.
    fn has_outstanding(&self) -> bool {
        let is_out = |(chunk, job): (u16, &Option<Job>)| {
            job.as_ref()
                .is_some_and(|job| job.is_returning() || self.session.sent_on(chunk).is_some())
        };
        (0..).zip(&self.jobs).any(is_out)
    }

    /// Gives new buffers to the reads whose own a lost card has not given back. A read that has had its
    /// response fails instead, as the data has gone with the buffer.
    pub(super) fn replace_lost_buffers(&mut self, cx: &mut Context<'_>, cause: &Error) {
        for chunk in 0..self.jobs.len() as u16 {
            let Some(job) = &mut self.jobs[usize::from(chunk)] else { continue };
            // A closed connection's loans have come back by now, if its card has answered at all.
            let is_closed = |&(id, _): &_| job.is_returning() && cx.on_connection(id).is_none();
            let Some((_, len)) = job.lent.filter(is_closed) else { continue };
            let buffer = match job.outcome {
                None => self.cards.take(len),
                Some(_) => Err(cause.clone()),
            };
            job.set_buffer(buffer);
            self.finish_if_done(chunk);
        }
    }

    /// Fails all requests once there has been no path for too long.
    pub(super) fn give_up_if_stranded(&mut self, now: Instant) {
        if self.session.has_path() {
            self.stranded = None;
        } else if now - *self.stranded.get_or_insert(now) >= self.config.reconnect_timeout {
            let causes = self.paths.values().filter_map(|path| {
                let cause = path
                    .connections
                    .as_ref()
                    .and_then(|connections| connections.cause.as_ref())
                    .or(path.last_error.as_ref())?;
                Some(format!("; {}: {cause}", path.address))
            });
            let waited = self.config.reconnect_timeout;
            let causes = causes.collect::<String>();
            let error = Error::new(
                ErrorKind::Disconnected,
                format!("no path has been up for {waited:?}{causes}"),
            );
            let unanswered = self.jobs.iter_mut().flatten().filter(|job| job.outcome.is_none());
            for job in unanswered.chain(&mut self.queue) {
                job.fail(&error);
            }
            self.drop_unwanted();
        }
    }
}
