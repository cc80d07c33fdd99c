//! `pinwise rds stress`.

mod control;
mod load;
mod realtime;
mod report;
mod task;

use std::{
    net::{SocketAddr, TcpListener},
    process::{self, ExitCode},
    sync::{
        Arc, OnceLock,
        atomic::Ordering::Relaxed,
        mpsc::{self, Receiver, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use pinwise::{Device, Error, ErrorKind, Result};
use pinwise_rds::{NodeConfig, Socket};
use serde_json::json;

use self::{
    control::{Control, PATIENCE, Word},
    load::Load,
    report::{HEADS, Row, Sample},
    task::{Switches, Tally, Task},
};
use crate::{
    number,
    output::{print, remark},
    service::DRAIN,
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
    #[arg(short = 'T', long, value_name = "TIME", value_parser = super::time, default_value = "0")]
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
    /// The device [default: the first; `soft` only if there is no other]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// Print JSON in place of text
    #[arg(long)]
    json: bool,
}

enum Event {
    Signal,
    Heard(Word),
    /// A task has stopped asking, and has its answers.
    Drained,
    Failed(Error),
}

/// The sockets of this end's tasks. Their buffers never fill, as the depth bounds what they hold.
fn bind(device: &Device, load: &Load, mut local: SocketAddr, port: u16) -> Result<Vec<Socket>> {
    load.check(port)?;
    let node = super::node(device, NodeConfig::new().flow_control(load.flow_control))?;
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
struct Pulse {
    received: u64,
    since: Instant,
}

impl Pulse {
    fn new(now: Instant) -> Self {
        Self { received: 0, since: now }
    }

    fn check(&mut self, now: Instant, received: u64) -> Result<()> {
        if received != self.received {
            *self = Self { received, since: now };
        } else if now - self.since > PATIENCE {
            let message = format!("the other end has sent nothing for {PATIENCE:?}");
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
    switches: &'a Switches,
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
        let mut pulse = Pulse::new(began);
        while end.is_none_or(|end| Instant::now() < end) {
            pulse.check(
                Instant::now(),
                self.tallies.iter().map(|it| it.heard.load(Relaxed)).sum(),
            )?;
            let until = end.map_or(next_row, |end| end.min(next_row));
            match self.events.recv_timeout(until.saturating_duration_since(Instant::now())) {
                Ok(Event::Failed(error)) => return Err(error),
                Ok(_) => break,
                Err(_) if Instant::now() < next_row || self.args.summary_only => {}
                Err(_) => {
                    let now = sample();
                    self.show(&now.since(&std::mem::replace(&mut last, now), tasks), false);
                }
            }
            next_row += ROW_EVERY * u32::from(Instant::now() >= next_row);
        }
        let summary = sample().since(&first, tasks);
        self.switches.stop.store(true, Relaxed);
        self.control.say(&Word::Stop)?;
        let deadline = Instant::now() + PATIENCE;
        let mut busy = tasks;
        let mut peer_is_done = false;
        while busy > 0 || !peer_is_done {
            match self.events.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(Event::Failed(error)) => return Err(error),
                Ok(Event::Heard(Word::Done)) => peer_is_done = true,
                Ok(Event::Drained) => {
                    busy -= 1;
                    if busy == 0 {
                        self.control.say(&Word::Done)?;
                    }
                }
                Ok(_) => {}
                Err(_) => {
                    let message =
                        format!("requests were still unanswered {PATIENCE:?} after the end");
                    return Err(Error::new(ErrorKind::TimedOut, message));
                }
            }
        }
        self.show(&summary, true);
        Ok(())
    }
}

/// Passes the other end's words on, up to its last.
fn listen(mut control: Control, events: &Sender<Event>) {
    loop {
        let event = control.hear(None).map_or_else(Event::Failed, Event::Heard);
        let is_last = !matches!(event, Event::Heard(Word::Stop));
        if events.send(event).is_err() || is_last {
            return;
        }
    }
}

fn meet(args: &Args) -> Result<(Control, Load)> {
    let local = args.recv_addr.as_deref().map(super::host).transpose()?;
    if let Some(peer) = &args.send_addr {
        args.load.check(args.port)?;
        let mut peer = super::host(peer)?;
        peer.set_port(args.port);
        let mut control = Control::connect(local, peer)?;
        control.say(&Word::Load(args.load.clone()))?;
        return Ok((control, args.load.clone()));
    }
    let mut local = local.unwrap_or(([0; 4], 0).into());
    local.set_port(args.port);
    let listener = TcpListener::bind(local)
        .map_err(|cause| Error::os(format_args!("cannot listen on {local}"), cause))?;
    remark("waiting", format_args!("for the other end on {local}"));
    Control::accept(listener)
}

fn stress(
    args: &Args,
    device: &Device,
    mut control: Control,
    load: &Load,
    signals: &OnceLock<Sender<Event>>,
) -> Result<()> {
    let [local, peer] = control.ends()?;
    let mut speaker = control.speaker()?;
    let sockets = bind(device, load, local, args.port)?;
    speaker.say(&Word::Ready)?;
    if !matches!(control.hear(Some(PATIENCE))?, Word::Ready) {
        return Err(Error::protocol("the other end spoke out of turn"));
    }
    let (sender, events) = mpsc::channel();
    let heard = sender.clone();
    let cannot_start = |cause| Error::os("cannot start a thread", cause);
    signals.get_or_init(|| sender.clone());
    thread::Builder::new().spawn(move || listen(control, &heard)).map_err(cannot_start)?;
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
    let switches = Switches::default();
    let asks = !load.one_way || args.send_addr.is_some();
    let mut run =
        Run { args, device, control: speaker, events, tallies: &tallies, switches: &switches };
    thread::scope(|scope| {
        let started = sockets.iter().zip(&tallies).try_for_each(|(socket, tally)| {
            let task = Task { socket, load, peer, asks, trace: args.trace, tally };
            let sender = &sender;
            let switches = &switches;
            let work = move || {
                let ended = task.run(switches, || drop(sender.send(Event::Drained)));
                ended.unwrap_or_else(|error| drop(sender.send(Event::Failed(error))));
            };
            thread::Builder::new().spawn_scoped(scope, work).map(drop).map_err(cannot_start)
        });
        let watched = started.and_then(|()| run.watch());
        switches.quit.store(true, Relaxed);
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
    let device = crate::devices::open(args.device.as_deref())?;
    crate::stat::answer();
    let signals = Arc::new(OnceLock::<Sender<Event>>::new());
    let running = signals.clone();
    Signals::watch(move || match running.get() {
        Some(events) => drop(events.send(Event::Signal)),
        None => process::exit(0),
    })?;
    let (control, load) = meet(args)?;
    let mut speaker = control.speaker()?;
    stress(args, &device, control, &load, &signals)
        // The other end may have gone, which is then the error.
        .inspect_err(|error| drop(speaker.say(&Word::Failed(error.to_string()))))?;
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_fails_once_nothing_has_come_for_too_long() {
        let began = Instant::now();
        let mut pulse = Pulse::new(began);
        let alive = [(29, 0), (50, 1), (79, 1), (81, 1)]
            .map(|(at, received)| pulse.check(began + Duration::from_secs(at), received).is_ok());
        assert_eq!(alive, [true, true, true, false]);
    }
}
