//! Two ends that one thread drives, and the waits on them.

use std::{
    ops::{Index, IndexMut},
    os::fd::OwnedFd,
    thread,
    time::Instant,
};

use rustix::event::epoll;

use super::*;

pub(crate) type Side = usize;
/// The end that connects.
pub(crate) const A: Side = 0;
/// The end that accepts.
pub(crate) const B: Side = 1;

pub(crate) struct Rig {
    ends: [Option<End>; 2],
    /// If there is one, waits sleep on it and do not spin.
    sleeper: Option<OwnedFd>,
}

impl Index<Side> for Rig {
    type Output = End;

    fn index(&self, side: Side) -> &End {
        self.ends[side].as_ref().unwrap()
    }
}

impl IndexMut<Side> for Rig {
    fn index_mut(&mut self, side: Side) -> &mut End {
        self.ends[side].as_mut().unwrap()
    }
}

/// B goes first: a kernel iWARP connector cannot be destroyed while its request awaits an answer.
impl Drop for Rig {
    fn drop(&mut self) {
        self.ends[B] = None;
    }
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(|_, _| {})
    }

    pub(crate) fn with(adjust: impl Fn(&mut dyn Engine, &mut QpSpec)) -> Self {
        Self::of(End::new(&adjust), End::new(&adjust))
    }

    pub(crate) fn of(a: End, b: End) -> Self {
        Self { ends: [Some(a), Some(b)], sleeper: None }
    }

    pub(crate) fn connected() -> Self {
        let mut rig = Self::new();
        rig.connect();
        rig
    }

    /// Moves one end to a rig of its own, so that this one's waits no longer drive it.
    pub(crate) fn split(&mut self, side: Side) -> Self {
        let mut other = Self { ends: [None, None], sleeper: None };
        other.ends[side] = self.ends[side].take();
        other
    }

    /// Undoes [`split`](Self::split).
    pub(crate) fn join(&mut self, mut other: Self) {
        for (mine, theirs) in self.ends.iter_mut().zip(&mut other.ends) {
            *mine = mine.take().or(theirs.take());
        }
    }

    /// Makes the waits sleep as the strictest caller would: edge-triggered, with no timer of its
    /// own.
    pub(crate) fn sleep_in_waits(&mut self) {
        let sleeper = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        for end in self.ends.iter().flatten() {
            let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
            epoll::add(&sleeper, end.engine.descriptor(), epoll::EventData::new_u64(0), flags)
                .unwrap();
        }
        self.sleeper = Some(sleeper);
    }

    pub(crate) fn step(&mut self) {
        for end in self.ends.iter_mut().flatten() {
            end.engine.progress().unwrap();
            end.collect();
        }
    }

    /// Drives the ends until `ready` gives a value.
    #[track_caller]
    pub(crate) fn until<T>(
        &mut self,
        what: &str,
        mut ready: impl FnMut(&mut Self) -> Option<T>,
    ) -> T {
        let patience = subject().patience;
        let deadline = Instant::now() + patience;
        let mut wake_at = None;
        for round in 0.. {
            if let Some(value) = ready(self) {
                return value;
            }
            match (&self.sleeper, wake_at) {
                (Some(sleeper), Some(time)) => sleep_until(sleeper, time),
                (None, _) if round > 100 => thread::sleep(Duration::from_micros(200)),
                _ => {}
            }
            if Instant::now() >= deadline {
                break;
            }
            self.step();
            if self.sleeper.is_some() {
                wake_at = Some(self.arm().fold(deadline, Instant::min));
            }
        }
        let state = |end: &End| format!("{:?} {:?} {:?}", end.events, end.sent, end.received);
        let [a, b] = self.ends.each_ref().map(|end| end.as_ref().map(state).unwrap_or_default());
        panic!("waited {patience:?} for {what}\nA has: {a}\nB has: {b}");
    }

    fn arm(&mut self) -> impl Iterator<Item = Instant> {
        self.ends.iter_mut().flatten().filter_map(|end| {
            let due = end.engine.arm(Wake::Any).unwrap();
            end.collect();
            due
        })
    }

    /// Drives the ends for a while, so that what must not happen has its chance.
    pub(crate) fn idle_for(&mut self, time: Duration) {
        let end = Instant::now() + time;
        while Instant::now() < end {
            self.step();
            thread::sleep(Duration::from_millis(1));
        }
        self.step();
    }

    pub(crate) fn idle(&mut self) {
        self.idle_for(Duration::from_millis(50));
    }

    /// Waits for the next completion of a send queue, whatever it is.
    #[track_caller]
    pub(crate) fn next_sent(&mut self, side: Side) -> Completion {
        self.until("a send queue's completion", |rig| rig[side].sent.pop_front())
    }

    /// The next completion of a send queue must be this request's success.
    #[track_caller]
    pub(crate) fn sent(&mut self, side: Side, id: u64) {
        let completion = self.next_sent(side);
        self.assert_success(side, completion, id);
    }

    /// The next completion of a receive must be this request's success.
    #[track_caller]
    pub(crate) fn received(&mut self, side: Side, id: u64) -> Completion {
        let completion = self.until("a receive", |rig| rig[side].received.pop_front());
        self.assert_success(side, completion, id);
        completion
    }

    #[track_caller]
    fn assert_success(&self, side: Side, completion: Completion, id: u64) {
        assert_eq!(
            (completion.status, completion.id, completion.qp_number),
            (Status::Success, id, self[side].qp.number),
            "events: {:?}",
            self[side].events
        );
    }

    /// Posts a request and waits for its success.
    #[track_caller]
    pub(crate) fn run(&mut self, side: Side, work: Work) {
        let id = self[side].post(work);
        self.sent(side, id);
    }

    /// Returns once the peer has placed what this side wrote: a read follows the writes. It is of
    /// one byte, as siw answers an empty one wrongly while it is sending.
    #[track_caller]
    pub(crate) fn settle(&mut self, side: Side) {
        let source = self[1 - side].exposed(&[1], Access::READ);
        let sink = self[side].local(&[0]);
        self.run(side, Work::new(Op::Read(source.target(0)), sink.all()));
    }

    /// Sends `len` bytes from one side to the other, and compares them.
    #[track_caller]
    pub(crate) fn message(&mut self, from: Side, len: usize) {
        let to = 1 - from;
        let bytes = pattern(len, len);
        let source = self[from].local(&bytes);
        let sink = self[to].local(&vec![0; len]);
        let receive = self[to].expect(sink.all());
        self.run(from, Work::send(source.all()));
        assert_eq!(self.received(to, receive).len as usize, len);
        assert_bytes(&sink.bytes(), &bytes);
    }

    /// Writes `len` bytes to the other side and reads them back, comparing both copies.
    #[track_caller]
    pub(crate) fn write_and_read_back(&mut self, from: Side, len: usize) {
        let remote = self[1 - from].exposed(&vec![0; len], Access::READ | Access::WRITE);
        self.write_and_read_back_at(from, remote.target(0), len);
        assert_bytes(&remote.bytes(), &pattern(0, len));
    }

    /// Writes `pattern(0, len)` to a target and reads it back.
    #[track_caller]
    pub(crate) fn write_and_read_back_at(&mut self, from: Side, target: Target, len: usize) {
        let source = self[from].local(&pattern(0, len));
        let sink = self[from].local(&vec![0; len]);
        self.run(from, Work::new(Op::Write(target), source.all()));
        self.run(from, Work::new(Op::Read(target), sink.all()));
        assert_bytes(&sink.bytes(), &source.bytes());
    }

    /// Shows that the connection works both ways.
    #[track_caller]
    pub(crate) fn exchange(&mut self) {
        self.message(A, 300);
        self.message(B, 200);
    }

    /// Waits for the current queue pair to be established, and returns the private data.
    #[track_caller]
    pub(crate) fn established(&mut self, side: Side) -> Vec<u8> {
        let id = self[side].qp.id;
        let outcome = self.until("Established", |rig| {
            rig[side].take(|event| match event {
                Event::Established { qp, data } if *qp == id => Some(Ok(data.clone())),
                Event::Closed { qp, cause, .. } if *qp == id => Some(Err(cause.clone())),
                _ => None,
            })
        });
        outcome.expect("the connection failed")
    }

    /// Waits for the current queue pair to close, and returns the cause and the private data.
    #[track_caller]
    pub(crate) fn closed(&mut self, side: Side) -> (Error, Vec<u8>) {
        let id = self[side].qp.id;
        self.until(["A to close", "B to close"][side], |rig| {
            rig[side].take(|event| match event {
                Event::Closed { qp, cause, data } if *qp == id => {
                    Some((cause.clone(), data.clone()))
                }
                _ => None,
            })
        })
    }

    /// Waits for a connection request at B, and returns it with its private data.
    #[track_caller]
    pub(crate) fn request(&mut self) -> (Box<dyn Request>, Vec<u8>) {
        self.until("a connection request", |rig| match rig[B].take_request()? {
            Event::Request { request, data, .. } => Some((request, data)),
            _ => None,
        })
    }

    pub(crate) fn listen(&mut self) -> (ListenerId, SocketAddr) {
        self[B].engine.listen(any_port()).unwrap()
    }

    pub(crate) fn dial(
        &mut self,
        to: SocketAddr,
        data: &[u8],
        options: &ConnectOptions,
    ) -> Result<()> {
        let qp = self[A].qp.id;
        self[A].engine.connect(qp, None, to, data, options)
    }

    pub(crate) fn accept(
        &mut self,
        request: Box<dyn Request>,
        data: &[u8],
        options: &ConnectOptions,
    ) -> Result<()> {
        let qp = self[B].qp.id;
        self[B].engine.accept(request, qp, data, options)
    }

    /// Connects the current queue pairs: through the connection manager, if there is an address.
    #[track_caller]
    pub(crate) fn connect(&mut self) {
        match subject().address() {
            Some(_) => self.connect_with(&options(), &options()).unwrap(),
            None => self.connect_directly(&options()).unwrap(),
        }
    }

    /// Connects the current queue pairs through the connection manager, unless a call refuses.
    #[track_caller]
    pub(crate) fn connect_with(&mut self, a: &ConnectOptions, b: &ConnectOptions) -> Result<()> {
        let (listener, address) = self.listen();
        self.connect_to(address, a, b)?;
        self[B].engine.close_listener(listener);
        Ok(())
    }

    /// Likewise, to an address that B listens on.
    #[track_caller]
    pub(crate) fn connect_to(
        &mut self,
        address: SocketAddr,
        a: &ConnectOptions,
        b: &ConnectOptions,
    ) -> Result<()> {
        self.dial(address, &[], a)?;
        let (request, _) = self.request();
        self.accept(request, &[], b)?;
        self.established(A);
        self.established(B);
        Ok(())
    }

    /// Chooses both ends of a direct connection, and carries the addresses as a user would.
    pub(crate) fn addresses(&mut self, path: &Path) -> [Address; 2] {
        [A, B].map(|side| {
            let qp = self[side].qp.id;
            Address::from_bytes(&self[side].engine.local_address(qp, path).unwrap().0.to_bytes())
                .unwrap()
        })
    }

    pub(crate) fn aim(
        &mut self,
        side: Side,
        peer: &Address,
        options: &ConnectOptions,
    ) -> Result<()> {
        let qp = self[side].qp.id;
        self[side].engine.connect_direct(qp, peer, options)
    }

    /// Connects the current queue pairs directly, unless a call refuses.
    #[track_caller]
    pub(crate) fn connect_directly(&mut self, options: &ConnectOptions) -> Result<()> {
        // These settings are fields of the route header, which InfiniBand has only on request.
        let needs_header = options.tos.is_some() || options.flow_label.is_some();
        let is_by_lid = port().link == LinkLayer::InfiniBand;
        let gid_index = (needs_header && is_by_lid).then_some(0);
        let [a, b] =
            self.addresses(&Path { peer: subject().address(), gid_index, ..Path::default() });
        self.aim(A, &b, options)?;
        self.aim(B, &a, options)?;
        self.established(A);
        self.established(B);
        Ok(())
    }

    /// Posts a request that B must refuse for its key, range or rights, which ends the connection.
    #[track_caller]
    pub(crate) fn refused(&mut self, work: Work) {
        let op = work.op;
        let id = self[A].post(work);
        self.until("the refusal", |rig| {
            (rig[A].is_closed() || !rig[A].sent.is_empty()).then_some(())
        });
        let completion = self[A].sent.pop_front().expect("the request has no completion");
        assert_eq!(completion.id, id);
        match (completion.status, op) {
            (Status::RemoteAccess, _) => {}
            // iWARP does not acknowledge a write, and may say no more than that the connection
            // ended.
            (Status::Success, Op::Write(_)) | (Status::Flushed, _) if !is_infiniband() => {}
            (status, _) => panic!("{op:?} ended in {status:?}"),
        }
        self.closed(A);
        // Without the connection manager, B hears of it only if its card raises an event.
        if subject().address().is_some() {
            self.closed(B);
        }
    }
}

fn sleep_until(sleeper: &OwnedFd, time: Instant) {
    let timeout = time.saturating_duration_since(Instant::now()).try_into().unwrap();
    let mut events = Vec::with_capacity(2);
    epoll::wait(sleeper, rustix::buffer::spare_capacity(&mut events), Some(&timeout)).unwrap();
}
