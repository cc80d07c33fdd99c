//! The leader's end of one control connection: a task that beats, gives orders, and notices silence.

use std::{cell::OnceCell, net::IpAddr, rc::Rc, time::Duration};

use pinwise::{Error, Result};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::{mpsc, oneshot},
    task::spawn_local,
    time::{MissedTickBehavior, interval, timeout},
};

use crate::{
    rules::Loss,
    wire::{self, BEATS, Inbox, Order, Plan, Reply},
};

/// How a rank left the test, and the words for it.
pub(super) type Lost = (Loss, String);

struct Request {
    order: Order,
    allowed: Duration,
    reply: oneshot::Sender<Reply>,
}

/// A rank whose agent has answered. Dropping it ends the connection.
pub(super) struct Member {
    requests: mpsc::Sender<Request>,
    lost: Rc<OnceCell<Lost>>,
    /// The rank's end of the connection.
    ip: IpAddr,
    /// The leader's end.
    leader_ip: IpAddr,
}

impl Member {
    pub(super) fn start(stream: TcpStream, plan: &Plan) -> Result<Self> {
        let gone = |cause| Error::os("it left as it joined", cause);
        let ip = stream.peer_addr().map_err(gone)?.ip().to_canonical();
        let leader_ip = stream.local_addr().map_err(gone)?.ip().to_canonical();
        // One order, and the `Done` that may interrupt it.
        let (requests, receiver) = mpsc::channel(2);
        let lost = Rc::new(OnceCell::new());
        let mut task =
            Task { stream, inbox: Inbox::default(), beat: plan.beat(), awaited: None, receiver };
        let outcome = lost.clone();
        spawn_local(async move {
            // The loss is noted before dropping the task tells whoever waits for a reply.
            if let Err(loss) = task.run().await {
                let _ = outcome.set(loss);
            }
        });
        Ok(Self { requests, lost, ip, leader_ip })
    }

    /// The reply, or none if the rank is lost. It is lost if it takes longer than `allowed`.
    pub(super) async fn ask(&self, order: Order, allowed: Duration) -> Option<Reply> {
        if self.lost().is_some() {
            return None;
        }
        let (reply, replied) = oneshot::channel();
        self.requests.send(Request { order, allowed, reply }).await.ok()?;
        replied.await.ok()
    }

    /// Tells it that the test is over, and waits until it has closed its end.
    pub(super) async fn dismiss(&self, allowed: Duration) {
        let (reply, replied) = oneshot::channel();
        if self.requests.send(Request { order: Order::Done, allowed, reply }).await.is_ok() {
            let _ = timeout(allowed, replied).await;
        }
    }

    pub(super) fn lost(&self) -> Option<&Lost> {
        self.lost.get()
    }

    /// Leaves it out of the test from now on.
    pub(super) fn expel(&self, why: impl Into<String>) {
        let _ = self.lost.set((Loss::Failed, why.into()));
    }

    /// The address of its host, as `other` would reach it.
    pub(super) fn ip_seen_by(&self, other: &Self) -> IpAddr {
        if self.ip.is_loopback() { other.leader_ip } else { self.ip }
    }
}

struct Task {
    stream: TcpStream,
    inbox: Inbox,
    beat: Duration,
    /// Who waits for a reply, and how much longer.
    awaited: Option<(oneshot::Sender<Reply>, Duration)>,
    receiver: mpsc::Receiver<Request>,
}

fn died(cause: std::io::Error) -> Lost {
    (Loss::Died, format!("its connection to the leader broke: {cause}"))
}

impl Task {
    /// Time is counted in beats, of which a leader that was paused makes up only one. So its own pause
    /// is blamed on nobody.
    async fn run(&mut self) -> Result<(), Lost> {
        let mut beats = interval(self.beat);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        beats.reset();
        let mut missed = 0;
        let mut bytes = [0; 2048];
        loop {
            tokio::select! {
                biased;
                _ = beats.tick() => {
                    missed += 1;
                    self.keep_time(missed).await?;
                }
                request = self.receiver.recv() => {
                    let Some(Request { order, allowed, reply }) = request else { return Ok(()) };
                    self.awaited = Some((reply, allowed + self.beat));
                    self.send(&order).await?;
                    if order == Order::Done {
                        // Closing with bytes unread would reset the connection, and could lose `Done`.
                        while self.stream.read(&mut bytes).await.is_ok_and(|len| len > 0) {}
                        return Ok(());
                    }
                }
                read = self.stream.read(&mut bytes) => {
                    missed = 0;
                    self.receive(&bytes[..read.map_err(died)?])?;
                }
            }
        }
    }

    async fn keep_time(&mut self, missed: u32) -> Result<(), Lost> {
        if missed > BEATS {
            return Err((Loss::Hung, format!("it was silent for {:?}", self.beat * BEATS)));
        }
        if let Some((_, left)) = &mut self.awaited {
            let stuck = || (Loss::Hung, "it did not finish a step of the test".to_owned());
            *left = left.checked_sub(self.beat).ok_or_else(stuck)?;
        }
        self.send(&Order::Beat).await
    }

    async fn send(&mut self, order: &Order) -> Result<(), Lost> {
        let frame = wire::encode(order);
        let written = timeout(self.beat * BEATS, self.stream.write_all(&frame)).await;
        written.map_err(|_| (Loss::Hung, "it has stopped reading".to_owned()))?.map_err(died)
    }

    fn receive(&mut self, bytes: &[u8]) -> Result<(), Lost> {
        if bytes.is_empty() {
            return Err((Loss::Died, "its connection to the leader was closed".to_owned()));
        }
        self.inbox.push(bytes);
        let strange = |error| (Loss::Failed, format!("it does not speak the protocol: {error}"));
        while let Some(reply) = self.inbox.take().map_err(strange)? {
            match reply {
                Reply::Beat => {}
                Reply::Failed(why) => return Err((Loss::Failed, wire::clip(&why))),
                _ => {
                    let unasked = || strange(Error::protocol("it replied to no order"));
                    let (asker, _) = self.awaited.take().ok_or_else(unasked)?;
                    // The asker is gone if the test was interrupted.
                    let _ = asker.send(reply);
                }
            }
        }
        Ok(())
    }
}
