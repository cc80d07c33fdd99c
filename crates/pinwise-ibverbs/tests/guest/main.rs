//! What only a real kernel shows: missing software, limits, other devices and removal.
//!
//! These tests change the machine that they run on and the process that they run in. The lab's
//! `rdma-core` scenario runs them in a guest, each in a process of its own; elsewhere they are
//! skipped.

mod connections;
mod limits;
mod software;

use std::{
    env,
    fmt::Debug,
    net::SocketAddr,
    process::Command,
    sync::Arc,
    time::{Duration, Instant},
};

use pinwise_verbs::*;
use rustix::event::{PollFd, PollFlags, poll};

const PATIENCE: Duration = Duration::from_secs(120);

fn lab(variable: &str) -> String {
    env::var(variable).expect("this test runs only in the lab's guest")
}

fn name() -> String {
    lab("LAB_GUEST_DEVICE")
}

fn any_port() -> SocketAddr {
    SocketAddr::new(lab("LAB_ADDRESS").parse().unwrap(), 0)
}

fn device() -> Arc<dyn Device> {
    pinwise_ibverbs::open(&name()).unwrap()
}

fn shell(script: &str) -> String {
    name();
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A change to the guest, undone when dropped.
struct Change(String);

fn change(script: &str, undo: &str) -> Change {
    shell(script);
    Change(undo.into())
}

impl Drop for Change {
    fn drop(&mut self) {
        shell(&self.0);
    }
}

#[track_caller]
fn assert_error<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = outcome.unwrap_err();
    let text = format!("{error:#}");
    println!("{text}");
    assert_eq!(error.kind(), kind, "{text}");
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in: {text}");
}

fn options() -> ConnectOptions {
    ConnectOptions { connect_timeout: PATIENCE, ..ConnectOptions::default() }
}

/// An engine with one completion queue, and the smallest queue pair to make on it.
struct End {
    engine: Box<dyn Engine>,
    spec: QpSpec,
}

impl End {
    fn new(device: &dyn Device) -> Self {
        let mut engine = device.create_engine().unwrap();
        let cq = engine.create_cq(8192, 0).unwrap().id;
        let spec = QpSpec {
            domain: device.create_domain().unwrap(),
            kind: QpKind::Reliable,
            port: 1,
            send_cq: cq,
            recv_cq: cq,
            srq: None,
            send_depth: 1,
            recv_depth: 1,
            send_segments: 1,
            recv_segments: 1,
            inline: Inline::UpTo(1000),
            old_post_send: false,
        };
        Self { engine, spec }
    }

    /// A queue pair with an empty receive posted.
    fn qp(&mut self) -> QpId {
        let qp = self.engine.create_qp(&self.spec).unwrap().id;
        // SAFETY: the queue has room, and the request has no segments.
        unsafe { self.engine.post_recv(qp, &[RecvRequest { id: 0, segments: 0 }], &[]) }.unwrap();
        qp
    }

    fn dial(&mut self, peer: SocketAddr) -> QpId {
        let qp = self.qp();
        self.engine.connect(qp, None, peer, &[], &options()).unwrap();
        qp
    }

    /// Sleeps until `found` finds something.
    #[track_caller]
    fn wait<T>(&mut self, mut found: impl FnMut(&mut dyn Engine) -> Option<T>) -> T {
        let limit = Instant::now() + PATIENCE;
        loop {
            self.engine.progress().unwrap();
            if let Some(found) = found(&mut *self.engine) {
                return found;
            }
            let wake = self.engine.arm(Wake::Any).unwrap().unwrap_or(limit);
            if let Some(found) = found(&mut *self.engine) {
                return found;
            }
            assert!(Instant::now() < limit, "nothing came");
            let nap = wake.min(limit).saturating_duration_since(Instant::now()).try_into().unwrap();
            poll(&mut [PollFd::new(&self.engine.descriptor(), PollFlags::IN)], Some(&nap)).unwrap();
        }
    }

    /// The next event, other than a port's.
    #[track_caller]
    fn event(&mut self) -> Event {
        let of_a_port = |e: &Event| matches!(e, Event::Device(e) if *e != DeviceEvent::Fatal);
        self.wait(|engine| std::iter::from_fn(|| engine.next_event()).find(|e| !of_a_port(e)))
    }

    /// How the next connection turns out.
    #[track_caller]
    fn outcome(&mut self) -> Result<QpId> {
        match self.event() {
            Event::Established { qp, .. } => Ok(qp),
            Event::Closed { cause, .. } => Err(cause),
            other => panic!("unexpected {other:?}"),
        }
    }

    /// Accepts requests until `count` connections are established.
    fn serve(&mut self, mut count: usize) {
        while count > 0 {
            match self.event() {
                Event::Request { request, .. } => {
                    let qp = self.qp();
                    self.engine.accept(request, qp, &[], &options()).unwrap();
                }
                Event::Established { .. } => count -= 1,
                other => panic!("unexpected {other:?}"),
            }
        }
    }
}
