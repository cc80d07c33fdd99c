//! The rows with many connections on `soft`, whose two ends are two other processes.

use std::{net::SocketAddr, time::Duration};

use pinwise::{ByteSize, Device, Error, ErrorKind, Result};
use pinwise_base::system::ProcessStatus;
use rustix::{
    process::{Pid, Resource, Rlimit, getrlimit, setrlimit},
    thread::{CpuSet, sched_getaffinity},
};

use super::{
    child::{Child, Role},
    echo::Order,
    figure::{Figure, Unit, median},
};
use crate::process::try_pin;

/// Raises the limit that the children inherit, as far as it goes.
fn allow_descriptors(connections: usize) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let needed = connections as u64 + 32;
    if let Some(most) = maximum.filter(|&most| most < needed) {
        let message = format!(
            "{connections} connections need {needed} descriptors, and a process may have {most}"
        );
        return Err(Error::new(ErrorKind::SystemLimit, message)
            .with_help("raise the limit with `ulimit -Hn`"));
    }
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .map_err(|cause| Error::os("cannot raise the limit on descriptors", cause))
}

/// The resident bytes of the two processes.
struct Resident {
    server: f64,
    client: f64,
}

/// An echo server and its client.
struct Pair {
    server: Child,
    client: Child,
    address: SocketAddr,
}

impl Pair {
    /// With one connection, which has been used.
    fn new(size: usize) -> Result<Self> {
        let mut server = Child::start(Role::Server, Device::SOFT, size)?;
        let address = server.receive()?;
        let client = Child::start(Role::Client, Device::SOFT, size)?;
        let mut pair = Self { server, client, address };
        pair.connect(1)?;
        pair.order(Order::Echo(100))?;
        Ok(pair)
    }

    fn order(&mut self, order: Order) -> Result<f64> {
        // The server's failure is the cause of the client's.
        self.client.ask(order).map_err(|error| self.server.failure().unwrap_or(error))
    }

    fn connect(&mut self, count: usize) -> Result<()> {
        self.order(Order::Connect(self.address, count)).map(drop)
    }

    fn resident(&self) -> Result<Resident> {
        let of = |end: &Child| ProcessStatus::of(end.pid()).map(|status| status.resident() as f64);
        Ok(Resident { server: of(&self.server)?, client: of(&self.client)? })
    }

    /// Gives each end a core, the same for every pair. Where that is forbidden, rates are only noisier.
    fn pin(&self) {
        let Ok(allowed) = sched_getaffinity(None) else { return };
        let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        for (end, core) in [&self.server, &self.client].into_iter().zip(cores) {
            try_pin(Pid::from_raw(end.pid() as i32), core);
        }
    }
}

pub(super) fn idle(count: usize, size: usize) -> Result<Vec<Figure>> {
    allow_descriptors(count)?;
    let mut pair = Pair::new(size)?;
    let before = pair.resident()?;
    let measure = |pair: &Pair, when: &str| -> Result<Figure> {
        let now = pair.resident()?;
        let server = (now.server - before.server) / count as f64;
        let client = (now.client - before.client) / count as f64;
        let name = format!("resident, each of {count}, {when}");
        let detail =
            format!("the rise in VmRSS: {server:.0} B at the server, {client:.0} B at the client");
        Ok(Figure::new(&name, server.max(client), Unit::Bytes, detail))
    };
    pair.connect(count)?;
    let new = measure(&pair, "when new")?;
    pair.order(Order::Echo(1))?;
    Ok(vec![new, measure(&pair, &format!("after {} each way", ByteSize::from(size)))?])
}

/// Two pairs take turns, so that both meet the same noise.
pub(super) fn crowd(idle: usize) -> Result<Vec<Figure>> {
    const SIZE: usize = 64;
    const ROUND: Duration = Duration::from_millis(40);
    allow_descriptors(idle)?;
    let mut alone = Pair::new(SIZE)?;
    let mut crowded = Pair::new(SIZE)?;
    crowded.connect(idle)?;
    crowded.order(Order::Echo(1))?;
    alone.pin();
    crowded.pin();
    let mut alone_rates = Vec::new();
    let mut crowded_rates = Vec::new();
    for _ in 0..31 {
        alone_rates.push(alone.order(Order::Saturate(ROUND))?);
        crowded_rates.push(crowded.order(Order::Saturate(ROUND))?);
    }
    let alone = median(alone_rates);
    let crowded = median(crowded_rates);
    let name = format!("rate beside {idle} idle, over rate alone");
    let detail = format!("{crowded:.0} echoes of {SIZE} B a second, against {alone:.0}");
    Ok(vec![Figure::new(&name, crowded / alone, Unit::Ratio, detail)])
}
