//! A host's part in a test: it carries out the leader's orders, on one thread.
//!
//! The agent judges nothing and knows no schedule. It holds the links of one pair.

mod cards;
mod control;
mod link;
mod measure;

use std::{
    net::{IpAddr, TcpStream},
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use pinwise::{Address, Cards, Error, ErrorKind, Result};
use pinwise_bench::{Guest, Pattern, address_to_admit};

pub(crate) use self::measure::longest;
use self::{
    cards::Port,
    control::Control,
    link::{Link, Purpose},
    measure::AREA_BYTES,
};
use crate::wire::{self, End, MAX_LINKS, Order, Pace, Plan, Reply, Rise, Route, Trouble, explain};

/// What an agent may do for its leader.
#[derive(Clone, Copy)]
pub(crate) struct Bounds<'a> {
    /// The cards that it may use, or none for all of the machine's.
    pub cards: Option<&'a Cards>,
    /// Whether it may use a GPU.
    pub gpus: bool,
    /// Whether it may exchange traffic with an address.
    pub admits: &'a dyn Fn(IpAddr) -> bool,
    /// Whether it is to end.
    pub is_stopped: &'a dyn Fn() -> bool,
}

/// How a host's part has ended, while the leader lived.
#[derive(Debug)]
pub enum Part {
    /// It stayed to the end.
    Done,
    /// It could not take part, which the leader knows and reports.
    Excused(Error),
}

/// Works for a leader that is a client of `pinwise bench serve`, within that server's bounds.
pub fn serve_guest(stream: TcpStream, greeting: [u8; 16], guest: &Guest, gpus: bool) -> Result<()> {
    let admits = |ip| guest.admits(ip);
    let is_stopped = || guest.is_stopped();
    let bounds =
        Bounds { cards: Some(guest.cards()), gpus, admits: &admits, is_stopped: &is_stopped };
    match serve_leader(stream, greeting, bounds)? {
        Part::Done => Ok(()),
        Part::Excused(error) => Err(error),
    }
}

/// Works for the leader that has sent `greeting` on `stream`, until the test is over.
pub(crate) fn serve_leader(
    stream: TcpStream,
    greeting: [u8; 16],
    bounds: Bounds<'_>,
) -> Result<Part> {
    let mut control = Control::new(stream, bounds.is_stopped)?;
    let Err(error) = wire::check_version(greeting)
        .and_then(|()| Agent::begin(&mut control, bounds))
        .and_then(Agent::run);
    if control.end().is_none() && control.send(&Reply::Failed(explain(&error))).is_ok() {
        return Ok(Part::Excused(error));
    }
    match control.end() {
        Some(end) if end.kind() != ErrorKind::Cancelled => Err(end.clone()),
        _ => Ok(Part::Done),
    }
}

struct Agent<'a, 'c> {
    control: &'a mut Control<'c>,
    bounds: Bounds<'a>,
    plan: Plan,
    ports: Vec<Option<Port>>,
    /// Each with the index of its card.
    links: Vec<(u16, Result<Link>)>,
    pace: Pace,
}

impl<'a, 'c> Agent<'a, 'c> {
    fn begin(control: &'a mut Control<'c>, bounds: Bounds<'a>) -> Result<Self> {
        let plan = loop {
            match control.take_order() {
                Some(Order::Begin(plan)) => break plan,
                Some(_) => return Err(Error::protocol("the leader did not begin with its plan")),
                None => control.sleep([], None)?,
            }
        };
        plan.check()?;
        if plan.gpus.is_some() && !bounds.gpus {
            let error = Error::new(ErrorKind::Rejected, "the server uses no GPU for its clients");
            return Err(error.with_help("start it with --allow-gpus"));
        }
        control.set_beat(plan.beat())?;

        // A GPU's driver can take many seconds to load, and the beats must go on meanwhile.
        let (sender, opened) = mpsc::channel();
        let offered = bounds.cards.cloned();
        let asked = plan.clone();
        let open = move || _ = sender.send(cards::open(&asked, offered.as_ref()));
        let spawned = thread::Builder::new().name("fabric-cards".into()).spawn(open);
        spawned.map_err(|cause| Error::os("cannot start a thread", cause))?;
        let (description, ports) = loop {
            control.attend(Instant::now())?;
            match opened.recv_timeout(Duration::from_millis(20)) {
                Err(RecvTimeoutError::Timeout) => {}
                Err(_) => return Err(Error::new(ErrorKind::System, "cannot open the cards")),
                Ok(result) => break result?,
            }
        };
        control.send(&Reply::Begun(description))?;
        let pace = plan.pace(false);
        Ok(Self { control, bounds, plan, ports, links: Vec::new(), pace })
    }

    /// It ends only with its control connection, or with a failure of this host.
    fn run(mut self) -> Result<std::convert::Infallible> {
        loop {
            let Some(order) = self.control.take_order() else {
                self.serve_links();
                self.sleep(None)?;
                continue;
            };
            let reply = match order {
                Order::Open { cards, peer, sends, retest } => {
                    self.pace = self.plan.pace(retest);
                    self.open(&cards, Purpose { peer, sends, pace: self.pace })?
                }
                Order::Connect(ends) => self.connect(&ends)?,
                Order::Send { links, spins } => self.send(&links, spins)?,
                Order::Check(lengths) => self.check(&lengths)?,
                Order::Begin(_) | Order::Beat | Order::Done => {
                    return Err(Error::protocol("the leader began twice"));
                }
            };
            self.control.send(&reply)?;
        }
    }

    fn serve_links(&mut self) {
        for (_, slot) in &mut self.links {
            if let Ok(link) = slot
                && let Err(error) = link.serve()
            {
                *slot = Err(error);
            }
        }
    }

    fn sleep(&mut self, until: Option<Instant>) -> Result<()> {
        let links = self.links.iter_mut().filter_map(|(_, link)| link.as_mut().ok());
        self.control.sleep(links.map(|link| &mut link.worker), until)
    }

    fn expect_links(&self, count: usize) -> Result<()> {
        if count != self.links.len() {
            return Err(Error::protocol("the leader's order is for other links than are open"));
        }
        Ok(())
    }

    fn port(&self, card: u16) -> Result<&Port> {
        let port = self.ports.get(usize::from(card)).and_then(Option::as_ref);
        port.ok_or_else(|| Error::protocol("the leader named a card that cannot be used"))
    }

    fn admit(&self, ip: IpAddr) -> Result<()> {
        if (self.bounds.admits)(ip) {
            return Ok(());
        }
        let error = Error::new(ErrorKind::Rejected, format!("--allow does not admit {ip}"));
        Err(error.with_help("it must hold the network of every rail"))
    }

    fn open(&mut self, cards: &[u16], purpose: Purpose) -> Result<Reply> {
        self.links.clear();
        if cards.len() > MAX_LINKS {
            return Err(Error::protocol(format!("the leader opened more than {MAX_LINKS} links")));
        }
        for (index, &card) in cards.iter().enumerate() {
            let port = self.port(card)?;
            let link =
                self.admit(purpose.peer).and_then(|()| Link::open(port, &self.plan, purpose));
            match &link {
                Err(error) if cards::is_shortage(error) => return Err(error.clone()),
                Ok(link) if purpose.sends => {
                    Pattern::initial(index).fill(&link.buffer, 0, AREA_BYTES)?
                }
                _ => {}
            }
            self.links.push((card, link));
            self.control.attend(Instant::now())?;
        }
        let ends = self.links.iter().map(|(_, link)| link.as_ref().map(Link::end).map_err(explain));
        Ok(Reply::Opened(ends.collect()))
    }

    /// Fails unless traffic may go from `card` to `end`.
    fn admit_end(&self, card: u16, end: Option<End>) -> Result<End> {
        let end = end.ok_or_else(|| Error::new(ErrorKind::Unreachable, "the peer has no end"))?;
        let port = self.port(card)?;
        let ip = match end.route {
            Route::Direct(bytes) => {
                let address = Address::from_bytes(&bytes)?;
                address_to_admit(&port.device, port.link, address.lid, address.gid)?
            }
            Route::Managed { .. } => end.route.ip(),
        };
        if let Some(ip) = ip {
            self.admit(ip)?;
        }
        Ok(end)
    }

    fn connect(&mut self, ends: &[Option<End>]) -> Result<Reply> {
        self.expect_links(ends.len())?;
        for (index, &end) in ends.iter().enumerate() {
            let end = self.admit_end(self.links[index].0, end);
            let slot = &mut self.links[index].1;
            if let Ok(link) = slot
                && let Err(error) = end.and_then(|end| link.connect(&end))
            {
                *slot = Err(error);
            }
        }
        // A listener has no timeout of its own.
        let deadline = Instant::now() + self.pace.patience * 5 / 4;
        loop {
            let is_late = Instant::now() >= deadline;
            self.serve_links();
            let mut links = self.links.iter().filter_map(|(_, link)| link.as_ref().ok());
            if is_late || links.all(|link| link.outcome.is_some()) {
                break;
            }
            self.sleep(Some(deadline))?;
        }
        let outcomes =
            self.links.iter().map(|(_, link)| match &link.as_ref().map_err(explain)?.outcome {
                Some(outcome) => outcome.as_ref().copied().map_err(explain),
                None => Err("the peer did not connect in time".to_owned()),
            });
        Ok(Reply::Connected(outcomes.collect()))
    }

    fn send(&mut self, wanted: &[bool], spins: bool) -> Result<Reply> {
        self.expect_links(wanted.len())?;
        let links = self.links.iter_mut().zip(wanted).map(|((_, link), is_wanted)| match link {
            Ok(link) if *is_wanted => Ok(link),
            Ok(_) => Err(Trouble::Unreachable("it is not connected".to_owned())),
            Err(error) => Err(Trouble::Unreachable(explain(error))),
        });
        let results = measure::run(links, self.control, self.pace, spins);
        // The end of the control connection has failed the links too, and is what counts.
        self.control.attend(Instant::now())?;
        Ok(Reply::Sent(results, self.close()))
    }

    fn check(&mut self, lengths: &[u32]) -> Result<Reply> {
        self.expect_links(lengths.len())?;
        let mut are_right = Vec::new();
        for (index, ((_, link), &len)) in self.links.iter().zip(lengths).enumerate() {
            let len = AREA_BYTES.min(len as usize);
            let checked = match link {
                _ if len == 0 => Ok(()),
                Ok(link) => Pattern::initial(index).check(&link.buffer, 0, len, false),
                Err(error) => return Err(error.clone()),
            };
            are_right.push(match checked {
                Ok(()) => true,
                Err(error) if error.kind() == ErrorKind::Protocol => false,
                Err(error) => return Err(error),
            });
        }
        Ok(Reply::Checked(are_right, self.close()))
    }

    /// Ends the links, and reads their ports' error counters.
    fn close(&mut self) -> Vec<Rise> {
        let mut rises = Vec::new();
        for (card, _) in self.links.drain(..) {
            let Some(port) = &mut self.ports[usize::from(card)] else { continue };
            let risen = port.counters.take_rises().into_iter();
            rises.extend(risen.map(|(counter, by)| Rise { card, counter, by }));
        }
        rises
    }
}
