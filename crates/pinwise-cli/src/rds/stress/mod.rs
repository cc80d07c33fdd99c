//! `pinwise rds stress`.
//!
//! Each task has a thread and a socket, and one more thread reads the control connection. They and
//! the signal handler report to the main thread through one channel. That thread prints the rows
//! and decides when to stop.

mod control;
mod load;
mod realtime;
mod report;
mod task;

use std::{
    net::{SocketAddr, TcpListener},
    process::ExitCode,
    sync::{
        Arc, OnceLock,
        atomic::Ordering::Relaxed,
        mpsc::{self, Receiver, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use pinwise::{Cards, Device, Error, ErrorKind, Result};
use pinwise_base::system::{explain_unbound, wildcard};
use pinwise_rds::Socket;
use serde_json::json;

use self::{
    control::{Control, Message, STEP_TIMEOUT},
    load::Load,
    report::{HEADS, Row, Sample},
    task::{StopFlags, Tally, Task},
};
use crate::{
    number,
    output::{self, print, remark},
    rds::common,
    service::{DRAIN, device_list},
    signals::Signals,
};

const ROW_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
#[command(
    after_help = "Start it with no -s on one host, and then with -s on the other, which sets the load of both."
)]
pub(super) struct Args {
    /// This end's address [default: that of the control connection]
    #[arg(short = 'r', long, value_name = "ADDR")]
    recv_addr: Option<String>,
    /// The other end, which must be waiting already
    #[arg(short = 's', long, value_name = "HOST")]
    send_addr: Option<String>,
    /// The TCP port for control. Task N has RDS port PORT + 1 + N
    #[arg(short, long, value_parser = number::port, default_value = "4000")]
    port: u16,
    #[command(flatten)]
    load: Load,
    /// End after this long; 0 runs until Ctrl-C
    #[arg(short = 'T', long, value_name = "TIME", value_parser = number::time, default_value = "0")]
    runtime: Duration,
    /// Run this end's threads at the lowest real-time priority, which needs CAP_SYS_NICE
    #[arg(short = 'R', long)]
    realtime: bool,
    /// Print only the summary
    #[arg(short = 'z', long)]
    summary_only: bool,
    /// Measure the machine's use of its processors
    #[arg(short = 'c', long)]
    report_cpu: bool,
    /// Print a line for each message that this end sends
    #[arg(short = 'V', long)]
    trace: bool,
    /// The device [default: the card of the address; `soft` only if there is no other]
    #[arg(long, value_name = "NAME")]
    device: Vec<String>,
    /// Print JSON in place of text
    #[arg(long)]
    json: bool,
}

enum Event {
    Signal,
    Received(Message),
    /// A task has stopped asking, and has its answers.
    Drained,
    Failed(Error),
}

/// The sockets of this end's tasks. Their buffers never fill, as the depth bounds what they hold.
fn bind(cards: &Cards, load: &Load, mut local: SocketAddr, port: u16) -> Result<Vec<Socket>> {
    load.check(port)?;
    load.check_memory(&cards.with_address(local)?)?;
    let node = common::node(cards, local, load.node_config())?;
    let bind = |task| {
        local.set_port(port + 1 + task as u16);
        let socket = node.bind(local)?;
        socket.set_tos(load.tos);
        socket.set_send_buffer(usize::MAX);
        socket.set_receive_buffer(usize::MAX);
        Ok(socket)
    };
    (0..load.tasks).map(bind).collect()
}

/// Notices a peer that has stopped or been cut off, which leaves the control connection open.
struct Liveness {
    received: u64,
    since: Instant,
}

impl Liveness {
    fn new(now: Instant) -> Self {
        Self { received: 0, since: now }
    }

    fn check(&mut self, now: Instant, received: u64) -> Result<()> {
        if received != self.received {
            *self = Self { received, since: now };
        } else if now - self.since > STEP_TIMEOUT {
            let message = format!("the other end has sent nothing for {STEP_TIMEOUT:?}");
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        Ok(())
    }
}

struct Run<'a> {
    args: &'a Args,
    device: &'a Device,
    control: Control,
    events: Receiver<Event>,
    tallies: &'a [Tally],
    flags: &'a StopFlags,
}

impl Run<'_> {
    fn show(&self, row: &Row, is_summary: bool) {
        print(&match (self.args.json, is_summary) {
            (true, _) => {
                let kind = if is_summary { "average" } else { "interval" };
                format!("{}\n", json!({ "device": self.device.name(), kind: row }))
            }
            (false, true) => format!("{}  (average)\n", row.line()),
            (false, false) => format!("{}\n", row.line()),
        });
    }

    /// Prints rows until either end stops, and then waits until both have all of their answers.
    fn watch(&mut self) -> Result<()> {
        let sample = || Sample::take(self.tallies, self.args.report_cpu);
        let began = Instant::now();
        let first = sample();
        let tasks = self.tallies.len();
        let mut last = first;
        let mut next_row = began + ROW_EVERY;
        let end = (!self.args.runtime.is_zero()).then(|| began + self.args.runtime);
        let mut liveness = Liveness::new(began);
        while end.is_none_or(|end| Instant::now() < end) {
            liveness.check(
                Instant::now(),
                self.tallies.iter().map(|it| it.arrivals.load(Relaxed)).sum(),
            )?;
            let until = end.map_or(next_row, |end| end.min(next_row));
            match self.events.recv_timeout(until.saturating_duration_since(Instant::now())) {
                Ok(Event::Failed(error)) => return Err(error),
                Ok(_) => break,
                Err(_) if Instant::now() < next_row || self.args.summary_only => {}
                Err(_) => {
                    let now = sample();
                    self.show(&now.since(&last, tasks), false);
                    last = now;
                }
            }
            if Instant::now() >= next_row {
                next_row += ROW_EVERY;
            }
        }
        let summary = sample().since(&first, tasks);
        self.flags.stop.store(true, Relaxed);
        self.control.send(&Message::Stop)?;
        let deadline = Instant::now() + STEP_TIMEOUT;
        let mut busy = tasks;
        let mut peer_is_done = false;
        while busy > 0 || !peer_is_done {
            match self.events.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(Event::Failed(error)) => return Err(error),
                Ok(Event::Received(Message::Done)) => peer_is_done = true,
                Ok(Event::Drained) => {
                    busy -= 1;
                    if busy == 0 {
                        self.control.send(&Message::Done)?;
                    }
                }
                Ok(_) => {}
                Err(_) => {
                    let message =
                        format!("requests were still unanswered {STEP_TIMEOUT:?} after the end");
                    return Err(Error::new(ErrorKind::TimedOut, message));
                }
            }
        }
        self.show(&summary, true);
        Ok(())
    }
}

/// Passes the other end's messages on, up to its last.
fn listen(mut control: Control, events: &Sender<Event>) {
    loop {
        let event = control.receive(None).map_or_else(Event::Failed, Event::Received);
        let is_last = !matches!(event, Event::Received(Message::Stop));
        if events.send(event).is_err() || is_last {
            return;
        }
    }
}

/// Connects to the other end and states the load, or waits for the other end to do so.
fn agree_on_load(args: &Args, cards: &Cards) -> Result<(Control, Load)> {
    let local = args.recv_addr.as_deref().map(common::host).transpose()?;
    // What is sure to fail does so before it waits, or ends the other's wait. The waiting end has the
    // default load here.
    if args.send_addr.is_some() {
        args.load.check(args.port)?;
    }
    let card = local.and_then(|local| cards.with_address(local).ok());
    args.load.check_memory(&card.map_or_else(|| cards.best(), Ok)?)?;
    if let Some(peer) = &args.send_addr {
        let mut peer = common::host(peer)?;
        peer.set_port(args.port);
        let mut control = Control::connect(local, peer)?;
        control.send(&Message::Load(args.load.clone()))?;
        return Ok((control, args.load.clone()));
    }
    let mut local = local.unwrap_or_else(|| SocketAddr::new(wildcard(), 0));
    local.set_port(args.port);
    let listener = TcpListener::bind(local).map_err(|cause| {
        explain_unbound(Error::os(format_args!("cannot listen on {local}"), cause), local.ip())
    })?;
    remark("waiting", format_args!("for the other end on {local}"));
    Control::accept(listener)
}

fn stress(
    args: &Args,
    cards: &Cards,
    mut control: Control,
    load: &Load,
    signals: &OnceLock<Sender<Event>>,
) -> Result<()> {
    let local = control.local_addr()?;
    let peer = control.peer_addr()?;
    let mut writer = control.writer()?;
    let sockets = bind(cards, load, local, args.port)?;
    let device = sockets[0].node().device();
    writer.send(&Message::Ready)?;
    if !matches!(control.receive(Some(STEP_TIMEOUT))?, Message::Ready) {
        return Err(Error::protocol("the other end spoke out of turn"));
    }
    let (sender, events) = mpsc::channel();
    let control_events = sender.clone();
    let cannot_start = |cause| Error::os("cannot start a thread", cause);
    signals.get_or_init(|| sender.clone());
    thread::Builder::new().spawn(move || listen(control, &control_events)).map_err(cannot_start)?;
    let peer = (peer.ip().to_canonical(), args.port + 1);
    if !args.json {
        print(&format!(
            "{} to {} on {}\n{HEADS}",
            sockets[0].local_addr().ip(),
            peer.0,
            device.name()
        ));
    }

    let tallies = Vec::from_iter(sockets.iter().map(|_| Tally::default()));
    let flags = StopFlags::default();
    let asks = !load.one_way || args.send_addr.is_some();
    let mut run = Run { args, device, control: writer, events, tallies: &tallies, flags: &flags };
    thread::scope(|scope| {
        let started = sockets.iter().zip(&tallies).try_for_each(|(socket, tally)| {
            let task = Task { socket, load, peer, asks, trace: args.trace, tally };
            let sender = &sender;
            let flags = &flags;
            let work = move || {
                // The receiver outlives the scope, so these cannot fail.
                let tell = |event| {
                    let _ = sender.send(event);
                };
                if let Err(error) = task.run(flags, || tell(Event::Drained)) {
                    tell(Event::Failed(error));
                }
            };
            thread::Builder::new().spawn_scoped(scope, work).map(drop).map_err(cannot_start)
        });
        let watched = started.and_then(|()| run.watch());
        flags.quit.store(true, Relaxed);
        watched
    })?;
    if let Some(Event::Failed(error)) =
        run.events.try_iter().find(|it| matches!(it, Event::Failed(_)))
    {
        return Err(error);
    }
    sockets[0].node().shutdown(DRAIN).map(drop)
}

pub(super) fn run(args: &Args) -> Result<ExitCode> {
    // First, so that every thread inherits it.
    if args.realtime {
        realtime::enter()?;
    }
    let cards = common::cards(device_list(&args.device).as_deref())?;
    // A host with no usable card fails before it waits for a peer.
    cards.best()?;
    output::detach_stderr();
    crate::stat::answer();
    let signals = Arc::new(OnceLock::<Sender<Event>>::new());
    let running = signals.clone();
    Signals::watch(move || match running.get() {
        Some(events) => {
            let _ = events.send(Event::Signal);
        }
        None => output::exit(0),
    })?;
    let (control, load) = agree_on_load(args, &cards)?;
    let mut writer = control.writer()?;
    if let Err(error) = stress(args, &cards, control, &load, &signals) {
        // The other end may have gone, which is then the error.
        let _ = writer.send(&Message::Failed(error.to_string()));
        return Err(error);
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_fails_once_nothing_has_come_for_too_long() {
        let began = Instant::now();
        let mut liveness = Liveness::new(began);
        let alive = [(29, 0), (50, 1), (79, 1), (81, 1)].map(|(at, received)| {
            liveness.check(began + Duration::from_secs(at), received).is_ok()
        });
        assert_eq!(alive, [true, true, true, false]);
    }
}
