//! Rank 0's listener, which lets in each rank of its job once, and nobody else.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    rc::Rc,
};

use if_addrs::IfAddr;
use pinwise::{Error, ErrorKind, Result};
use pinwise_runtime::Network;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::{AbortHandle, spawn_local},
    time::sleep,
};

use super::{
    Job, Place, TOKEN_VARIABLE,
    handshake::{self, Answer, Claim, Prover, STEP_TIME},
};
use crate::{
    Config,
    net::{self, RETRY_PAUSE, within},
};

/// Handshakes that may be under way beyond one for each rank. The oldest gives way to a newer one.
const SPARE_HANDSHAKES: usize = 256;

/// Networks that the Internet does not route.
const PRIVATE: [&str; 8] = [
    "10.0.0.0/8",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "100.64.0.0/10",
    "198.18.0.0/15",
    "169.254.0.0/16",
    "fc00::/7",
    "fe80::/10",
];

/// A rank that has been let in.
pub(crate) struct Arrival {
    pub rank: usize,
    pub name: Option<String>,
    pub stream: TcpStream,
}

pub(crate) struct Door {
    job: Job,
    config: Config,
    /// Where rank 0's own agent finds it.
    address: SocketAddr,
    /// The private networks and this host's own.
    nearby: Vec<Network>,
    is_taken: RefCell<Vec<bool>>,
    /// For each rank, why the last claim to be it was refused.
    refusals: RefCell<Vec<Option<String>>>,
    is_shut: Cell<bool>,
    arrivals: mpsc::UnboundedSender<Arrival>,
}

impl Door {
    /// Starts to listen. Each rank comes out of the receiver at most once.
    pub(crate) async fn open(
        job: &Job,
        config: &Config,
    ) -> Result<(Rc<Self>, mpsc::UnboundedReceiver<Arrival>)> {
        job.check_findable()?;
        let loopback = match &job.leaders[..] {
            [only] => only.as_loopback(),
            _ => None,
        };
        let (listener, address) = listen(job, loopback).await?;
        let (arrivals, receiver) = mpsc::unbounded_channel();
        let size = job.size as usize;
        let door = Rc::new(Self {
            job: job.clone(),
            config: config.clone(),
            address,
            nearby: nearby_networks()?,
            is_taken: RefCell::new(vec![false; size]),
            refusals: RefCell::new(vec![None; size]),
            is_shut: Cell::new(false),
            arrivals,
        });
        spawn_local(door.clone().accept(listener));
        Ok((door, receiver))
    }

    /// The job as rank 0's own agent must see it, to come straight here.
    pub(crate) fn own_job(&self) -> Job {
        let mut job = self.job.clone();
        job.set_leader(&self.address.ip().to_string());
        job.set_port(self.address.port());
        job
    }

    /// From now on a rank is told that it is late.
    pub(crate) fn shut(&self) {
        self.is_shut.set(true);
    }

    pub(crate) fn refusal(&self, rank: usize) -> Option<String> {
        self.refusals.borrow()[rank].clone()
    }

    async fn accept(self: Rc<Self>, listener: TcpListener) {
        let mut handshakes: VecDeque<AbortHandle> = VecDeque::new();
        loop {
            let accepted = listener.accept().await;
            // The error that lasts is a want of descriptors, which the oldest handshake can mend.
            let is_full = handshakes.len() >= self.job.size as usize + SPARE_HANDSHAKES;
            if is_full || accepted.is_err() {
                handshakes.retain(|handshake| !handshake.is_finished());
                if handshakes.len() >= SPARE_HANDSHAKES || accepted.is_err() {
                    handshakes.pop_front().inspect(AbortHandle::abort);
                }
            }
            let Ok((stream, peer)) = accepted else {
                sleep(RETRY_PAUSE / 10).await;
                continue;
            };
            let door = self.clone();
            let handshake = spawn_local(async move {
                if let Err(error) = within(STEP_TIME, door.admit(stream, peer)).await {
                    tracing::debug!(%peer, %error, "a connection did not join");
                }
            });
            handshakes.push_back(handshake.abort_handle());
        }
    }

    async fn admit(&self, mut stream: TcpStream, peer: SocketAddr) -> Result<()> {
        let challenge = self.job.challenge(&mut stream).await?;
        let claim: Claim = handshake::receive(&mut stream).await?;
        let rank = claim.rank as usize;
        let ip = peer.ip().to_canonical();
        let is_local = ip.is_loopback() || stream.local_addr().is_ok_and(|it| it.ip() == peer.ip());

        let mut verdict = Ok(());
        if !self.job.believes(Prover::Rank, &challenge, &claim, &claim.proof) {
            verdict = Err(format!("its {TOKEN_VARIABLE} is not that of rank 0"));
        } else if claim.rank >= self.job.size || rank == 0 && !is_local {
            verdict = Err("the job has no place for that rank".to_owned());
        } else if !is_local {
            verdict = self.check_address(ip, &claim).await;
        }
        if verdict.is_ok() && self.is_taken.borrow()[rank] {
            verdict = Err("another process has joined as that rank".to_owned());
        }
        if let Err(why) = verdict {
            tracing::warn!(%peer, rank, reason = why, "refused a rank");
            if let Some(refusal) = self.refusals.borrow_mut().get_mut(rank) {
                *refusal = Some(format!("a claim from {ip} was refused: {why}"));
            }
            return handshake::send(&mut stream, &Answer::Refused(why)).await;
        }
        if self.is_shut.get() {
            return handshake::send(&mut stream, &Answer::Late).await;
        }
        // Nothing waits from the check to the hand-over, so a rank is not let in twice or too late.
        // So few bytes always fit a new connection.
        let welcome = Answer::Welcome(self.job.prove(Prover::Leader, &challenge, &claim));
        let written = stream.try_write(&crate::wire::encode(&welcome));
        written.map_err(|cause| Error::os("cannot welcome a rank", cause))?;
        self.is_taken.borrow_mut()[rank] = true;
        let _ = self.arrivals.send(Arrival { rank, name: claim.name, stream });
        Ok(())
    }

    /// Without a secret anyone can make a good claim, so it counts where the claim comes from.
    async fn check_address(&self, ip: IpAddr, claim: &Claim) -> Result<(), String> {
        match self.config.allows(ip) {
            Some(true) => return Ok(()),
            Some(false) => return Err(format!("--allow does not admit {ip}")),
            None if self.job.secret.is_some() => return Ok(()),
            None => {}
        }
        let refuse =
            |why| Err(format!("{ip} {why}; set {TOKEN_VARIABLE} for all ranks, or give --allow"));
        if !self.job.nodes.is_empty() {
            let Some(node) = claim.node.as_ref().filter(|node| self.job.nodes.contains(node))
            else {
                return refuse("is no node of the step");
            };
            if let Ok(found) = Place::SlurmNode(node.to_owned()).addresses().await {
                let is_node = found.iter().any(|address| address.ip() == ip);
                return if is_node { Ok(()) } else { refuse("is not the address of its node") };
            }
        }
        if self.nearby.iter().any(|network| network.contains(ip)) {
            return Ok(());
        }
        refuse("is in no private network, and in none of rank 0's")
    }
}

/// The first of the job's ports that is free, and the address by which this host reaches it.
async fn listen(job: &Job, ip: Option<IpAddr>) -> Result<(TcpListener, SocketAddr)> {
    let mut failure = Error::invalid_input("the job has no port");
    for &port in &job.ports {
        let address = SocketAddr::new(ip.unwrap_or(Ipv4Addr::LOCALHOST.into()), port);
        match net::listen(ip, port) {
            Ok(listener) => return Ok((listener, address)),
            Err(error) if error.kind() == ErrorKind::AddressInUse => failure = error,
            Err(error) => return Err(error),
        }
        // On the next port, the ranks of the two could not tell which leader is theirs.
        if within(RETRY_PAUSE * 5, job.greeted_at(address)).await.is_ok() {
            let message = format!("another test with the same settings is running on port {port}");
            let help = "give each job its own MASTER_PORT";
            return Err(Error::new(ErrorKind::AddressInUse, message).with_help(help));
        }
    }
    Err(failure.with_help("give every rank another with --port"))
}

fn nearby_networks() -> Result<Vec<Network>> {
    let interfaces = if_addrs::get_if_addrs()
        .map_err(|cause| Error::os("cannot list the network interfaces", cause))?;
    let own = interfaces.iter().map(|interface| match &interface.addr {
        IfAddr::V4(v4) => Network::new(v4.ip.into(), v4.prefixlen),
        IfAddr::V6(v6) => Network::new(v6.ip.into(), v6.prefixlen),
    });
    PRIVATE.iter().map(|network| network.parse()).chain(own).collect()
}
