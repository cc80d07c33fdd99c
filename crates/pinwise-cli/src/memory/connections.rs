//! The rows with many connections on `soft`, whose two ends are two other processes.

use std::{net::SocketAddr, time::Duration};

use pinwise::{ByteSize, Device, Error, ErrorKind, Result};
use pinwise_base::system::ProcessStatus;
use rustix::{
    process::{Pid, Resource, Rlimit, getrlimit, setrlimit},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

use super::{
    child::{Child, Role},
    echo::Order,
    figure::{Figure, Unit, median},
};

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

struct Pair {
    server: Child,
    client: Child,
    address: SocketAddr,
}

impl Pair {
    /// With one connection, which has been used.
    fn new(size: usize) -> Result<Self> {
        let mut server = Child::start(Role::Server, Device::SOFT, size)?;
        let address = server.hear()?;
        let client = Child::start(Role::Client, Device::SOFT, size)?;
        let mut pair = Self { server, client, address };
        pair.connect(1)?;
        pair.order(Order::Carry(100))?;
        Ok(pair)
    }

    fn order(&mut self, order: Order) -> Result<f64> {
        // The server's failure is the cause of the client's.
        self.client.ask(order).map_err(|error| self.server.failure().unwrap_or(error))
    }

    fn connect(&mut self, count: usize) -> Result<()> {
        self.order(Order::Connect(self.address, count)).map(drop)
    }

    fn resident(&self) -> Result<[f64; 2]> {
        let of = |end: &Child| ProcessStatus::of(end.pid()).map(|status| status.resident() as f64);
        Ok([of(&self.server)?, of(&self.client)?])
    }

    /// Gives each end a core, the same for every pair. Where that is forbidden, rates are only noisier.
    fn pin(&self) {
        let Ok(allowed) = sched_getaffinity(None) else { return };
        let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        for (end, core) in [&self.server, &self.client].into_iter().zip(cores) {
            let mut only = CpuSet::new();
            only.set(core);
            let _ = sched_setaffinity(Pid::from_raw(end.pid() as i32), &only);
        }
    }
}

pub(super) fn idle(count: usize, size: usize) -> Result<Vec<Figure>> {
    allow_descriptors(count)?;
    let mut pair = Pair::new(size)?;
    let before = pair.resident()?;
    let weigh = |pair: &Pair, when: &str| -> Result<Figure> {
        let now = pair.resident()?;
        let [server, client] = [0, 1].map(|end| (now[end] - before[end]) / count as f64);
        let name = format!("resident, each of {count}, {when}");
        let detail =
            format!("the rise in VmRSS: {server:.0} B at the server, {client:.0} B at the client");
        Ok(Figure::new(&name, server.max(client), Unit::Bytes, detail))
    };
    pair.connect(count)?;
    let new = weigh(&pair, "when new")?;
    pair.order(Order::Carry(1))?;
    Ok(vec![new, weigh(&pair, &format!("after {} each way", ByteSize::from(size)))?])
}

/// Two pairs take turns, so that both meet the same noise.
pub(super) fn crowd(idle: usize) -> Result<Vec<Figure>> {
    const SIZE: usize = 64;
    allow_descriptors(idle)?;
    let mut pairs = [Pair::new(SIZE)?, Pair::new(SIZE)?];
    pairs[1].connect(idle)?;
    pairs[1].order(Order::Carry(1))?;
    pairs.iter().for_each(Pair::pin);
    let mut rates = [const { Vec::new() }; 2];
    for _ in 0..31 {
        for (pair, rates) in pairs.iter_mut().zip(&mut rates) {
            rates.push(pair.order(Order::Race(Duration::from_millis(40)))?);
        }
    }
    let [alone, crowded] = rates.map(median);
    let name = format!("rate beside {idle} idle, over rate alone");
    let detail = format!("{crowded:.0} echoes of {SIZE} B a second, against {alone:.0}");
    Ok(vec![Figure::new(&name, crowded / alone, Unit::Ratio, detail)])
}
