//! `pinwise rds echo`: one thread that reads a socket and sends each message back.
//!
//! A client that is slow or dead must not hold up the others. So an echo that cannot be sent is
//! held in its client's queue, and one that stays unacknowledged is cancelled. The budget is
//! charged for both.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    net::SocketAddr,
    pin::{Pin, pin},
    process::ExitCode,
    sync::{Arc, OnceLock},
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use pinwise::{Budget, ErrorKind, Result, Waiter};
use pinwise_rds::{ConnectionState, Datagram, NodeConfig, SendOptions, Socket};
use pinwise_runtime::{HeapAccount, RuntimeConfig};
use serde_json::json;

use crate::{
    address, number,
    output::remark,
    rds::common,
    service::{Allow, Common, DRAIN, Serving},
};

/// Echoes that are held up are tried again when there may be room, but no more often than this.
const RETRY: Duration = Duration::from_millis(1);
/// A client loses its echoes if it takes none for this long, or leaves one unacknowledged.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);
/// With echoes held up for this long, those that are stuck are given up to make room.
const CROWDED: Duration = Duration::from_secs(5);
/// How often it looks for those, while any echo is outstanding.
const PURGE: Duration = Duration::from_secs(5);
/// What a held echo counts for beside its bytes.
const HELD_OVERHEAD: usize = 192;
/// The heap of one suspect, in a B-tree whose nodes may be half empty.
const SUSPECT: usize = 2 * size_of::<((SocketAddr, u8, u64), Instant)>();

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// The socket to answer on; port 0 picks one; a PORT alone is on the cards' only address
    #[arg(short, long, value_name = "[ADDR:]PORT")]
    listen: String,
    #[command(flatten)]
    allow: Allow,
    /// Use RDS's credits with peers that have them on
    #[arg(long)]
    flow_control: bool,
    /// The socket's receive buffer; as much again may be held for slow clients [default: 4 MiB]
    #[arg(long, value_name = "SIZE", value_parser = number::bytes)]
    receive_buffer: Option<usize>,
    /// The most connections: one for each peer and type of service [default: 4096]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_connections: Option<u32>,
    #[command(flatten)]
    common: Common,
}

/// One client's echoes that could not be sent yet, so that it holds up no other.
struct Held {
    messages: VecDeque<Datagram>,
    /// When it last took one.
    since: Instant,
}

struct Echo<'a> {
    socket: &'a Socket,
    held: HashMap<SocketAddr, Held>,
    /// With `most_held` bytes held, reading stops, and so the port congests.
    held_bytes: usize,
    most_held: usize,
    /// The echoes that the queues in `held` have room for.
    held_capacity: usize,
    /// Reading stops too while the budget refuses the heap of those queues.
    heap: HeapAccount,
    charged_for_held: usize,
    charged_for_suspects: usize,
    /// None while no echo is outstanding.
    next_purge: Option<Instant>,
    /// The echoes that were unacknowledged at the last purge, by client, type of service and number,
    /// each with the time of the first purge that found it.
    suspects: BTreeMap<(SocketAddr, u8, u64), Instant>,
    echoed: u64,
    dropped: u64,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Whether the echo was queued.
fn offer(socket: &Socket, message: &Datagram) -> Result<bool> {
    match socket.try_send(message, message.source(), SendOptions::new().tos(message.tos())) {
        Ok(_) => Ok(true),
        Err(error) if error.kind() == ErrorKind::Disconnected => Err(error),
        Err(_) => Ok(false),
    }
}

impl Echo<'_> {
    fn answer(&mut self, message: Datagram) -> Result<()> {
        let client = message.source();
        // Port 0 would answer the echo, and so on for ever.
        if client.port() == 0 {
            return Ok(());
        }
        self.next_purge.get_or_insert_with(|| Instant::now() + PURGE);
        if !self.held.contains_key(&client) && offer(self.socket, &message)? {
            self.echoed += 1;
            return Ok(());
        }
        self.held_bytes += message.len() + HELD_OVERHEAD;
        let new = || Held { messages: VecDeque::new(), since: Instant::now() };
        let queue = &mut self.held.entry(client).or_insert_with(new).messages;
        self.held_capacity -= queue.capacity();
        queue.push_back(message);
        self.held_capacity += queue.capacity();
        Ok(())
    }

    fn retry(&mut self) -> Result<()> {
        let now = Instant::now();
        for held in self.held.values_mut() {
            while let Some(message) = held.messages.front() {
                if offer(self.socket, message)? {
                    self.echoed += 1;
                    held.since = now;
                } else if now - held.since >= CLIENT_TIMEOUT {
                    self.dropped += 1;
                } else {
                    break;
                }
                self.held_bytes -= message.len() + HELD_OVERHEAD;
                held.messages.pop_front();
            }
        }
        self.held.retain(|_, held| !held.messages.is_empty());
        self.held.shrink_to(2 * self.held.len());
        self.held_capacity = self.held.values().map(|held| held.messages.capacity()).sum();
        Ok(())
    }

    /// Whether it may take another message, which it may have to hold.
    fn has_room(&mut self) -> bool {
        // The next message may double a queue or the table.
        let bytes = 2 * self.held_capacity * size_of::<Datagram>()
            + 3 * self.held.capacity() * size_of::<(SocketAddr, Held)>();
        self.heap.resize(&mut self.charged_for_held, bytes).is_ok()
            && self.held_bytes <= self.most_held
    }

    /// Cancels the echoes to clients that have left one unacknowledged for `CLIENT_TIMEOUT`.
    ///
    /// When room is short it also cancels those to hosts that are down, and to clients that have
    /// left one unacknowledged since the last purge.
    fn purge(&mut self, now: Instant) -> Result<()> {
        let info = self.socket.node().info()?;
        let is_crowded = self.held.values().any(|held| now - held.since >= CROWDED);
        let down = info.connections.iter().filter(|it| it.state != ConnectionState::Up);
        let down = BTreeSet::from_iter(down.map(|it| (it.remote, it.tos)));
        let unacknowledged = (info.retransmit_queue.iter().chain(&info.send_queue))
            .filter(|it| it.local == self.socket.local_addr())
            .map(|it| (it.remote, it.tos, it.sequence));
        self.suspects = BTreeMap::from_iter(
            unacknowledged.map(|echo| (echo, *self.suspects.get(&echo).unwrap_or(&now))),
        );
        // They are needed most when memory is short, and the node lists a bounded number.
        let _ = self.heap.resize(&mut self.charged_for_suspects, self.suspects.len() * SUSPECT);
        let stuck = self.suspects.iter().filter(|&(&(client, tos, _), &since)| {
            now - since >= CLIENT_TIMEOUT
                || is_crowded && (since < now || down.contains(&(client.ip(), tos)))
        });
        for client in BTreeSet::from_iter(stuck.map(|(echo, _)| echo.0)) {
            let echoes = self.socket.cancel(client);
            tracing::warn!(peer = %client, echoes, "gave up on a client that acknowledges no echo");
            self.dropped += echoes as u64;
        }
        let is_settled = self.suspects.is_empty() && self.held.is_empty();
        self.next_purge = (!is_settled).then(|| now + PURGE);
        Ok(())
    }

    /// Serves until `ending` is set, and then until it has nothing left or that time has come. The
    /// `waker` unparks this thread.
    fn serve(&mut self, ending: &OnceLock<Instant>, waker: &Waker) -> Result<()> {
        let cx = &mut Context::from_waker(waker);
        let socket = self.socket;
        let mut memory = None;
        let mut next_retry = Instant::now();
        while ending.get().is_none_or(|&deadline| Instant::now() < deadline) {
            let now = Instant::now();
            if self.next_purge.is_some_and(|due| due <= now) {
                self.purge(now)?;
            }
            let ending = ending.get().copied();
            let mut sendable = None;
            let mut retry_at = None;
            if !self.held.is_empty() && now < next_retry {
                retry_at = Some(next_retry);
            } else if !self.held.is_empty() {
                sendable = Some(socket.sendable());
                let mut outcome = Ok(());
                memory.get_or_insert_with(|| Waiter::new(Budget::process())).attempt(waker, || {
                    outcome = self.retry();
                    !self.held.is_empty()
                });
                outcome?;
                next_retry = Instant::now() + RETRY;
            }
            if self.held.is_empty() {
                memory = None;
            }

            let mut received = pin!(socket.recv_async());
            if self.has_room()
                && let Poll::Ready(message) = received.as_mut().poll(cx)
            {
                self.answer(message?)?;
            } else if ending.is_some() && self.held.is_empty() {
                break;
            } else if sendable.as_mut().is_none_or(|it| Pin::new(it).poll(cx).is_pending()) {
                match [self.next_purge, retry_at, ending].into_iter().flatten().min() {
                    Some(due) => {
                        thread::park_timeout(due.saturating_duration_since(Instant::now()))
                    }
                    None => thread::park(),
                }
            }
        }
        self.dropped += self.held.values().map(|held| held.messages.len() as u64).sum::<u64>();
        Ok(())
    }
}

pub(super) fn run(args: &Args) -> Result<ExitCode> {
    let mut address = address::resolve_local(&args.listen, Some(0))?;
    let common = &args.common;
    let mut config = NodeConfig::new().runtime(args.allow.restrict(RuntimeConfig::new()));
    if let Some(most) = args.max_connections {
        config = config.max_connections(most as usize);
    }

    let cards = common::cards(common.device().as_deref())?;
    if address::port_alone(&args.listen)?.is_some() {
        address.set_ip(common::only_address(&cards, address.ip())?);
    }
    let node = common::node(&cards, address, config.flow_control(args.flow_control))?;
    let socket = node.bind(address)?;
    if let Some(bytes) = args.receive_buffer {
        socket.set_receive_buffer(bytes);
    }
    let most_held = node.info()?.sockets.iter().map(|it| it.receive_buffer).max().unwrap_or(0);

    let ending = Arc::new(OnceLock::new());
    let address = socket.local_addr();
    let device = node.device().name();
    let signalled = ending.clone();
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let sleeper = waker.clone();
    let listening = node.clone();
    let serving = Serving { device: node.device(), addresses: &[address], allow: &args.allow };
    serving.announce(common, (String::new(), json!({})), move |time| {
        signalled.get_or_init(|| Instant::now() + time);
        // It fails only once the node has ended.
        let _ = listening.stop_listening();
        sleeper.wake_by_ref();
    })?;
    // Most of the budget stays with the node, which needs it to send what is held.
    let budget = Budget::process();
    let owner = budget.owner_builder("held echoes").cap(budget.limit() / 4).build()?;
    let mut echo = Echo {
        socket: &socket,
        held: HashMap::new(),
        held_bytes: 0,
        most_held,
        held_capacity: 0,
        heap: HeapAccount::new(&owner),
        charged_for_held: 0,
        charged_for_suspects: 0,
        next_purge: None,
        suspects: BTreeMap::new(),
        echoed: 0,
        dropped: 0,
    };
    echo.serve(&ending, &waker)?;
    let left =
        ending.get().map_or(DRAIN, |deadline| deadline.saturating_duration_since(Instant::now()));
    let unacknowledged = node.shutdown(left)?.messages;
    let Echo { echoed, dropped, .. } = echo;
    let fields = json!({ "device": device, "echoed": echoed, "dropped": dropped, "unacknowledged": unacknowledged });
    common.report(&format!("echoed {echoed} messages\n"), &fields);
    if dropped > 0 || unacknowledged > 0 {
        remark(
            "warning",
            format_args!("{dropped} were given up, and {unacknowledged} are unacknowledged"),
        );
    }
    Ok(ExitCode::SUCCESS)
}
