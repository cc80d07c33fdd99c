//! A rank finds rank 0, joins, and then works as its agent.
//!
//! Ranks start in any order, and a pod's name resolves only once the pod runs. So every place and
//! port where rank 0 may be is tried again and again, and each name is looked up afresh.

use std::{
    cell::RefCell,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use futures_util::future::select_all;
use pinwise::{Error, ErrorKind, Result};
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};

use super::{
    Job, Place, TOKEN_VARIABLE,
    handshake::{self, Answer, Challenge, Claim, Prover, STEP_TIME, nonce},
};
use crate::{
    Config, Part,
    agent::{Bounds, serve_leader},
    net::{self, RETRY_PAUSE, within},
    wire,
};

/// A rank waits for rank 0 this many times as long as rank 0 waits for a rank.
const WAITS_FOR_LEADER: u32 = 4;
/// Each less likely place or port is first tried this much later, so most are never touched.
const STAGGER: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long one address may take to connect and greet, before the next of its name is tried.
const KNOCK_TIME: Duration = Duration::from_secs(3);

/// Joins the test that rank 0 of `job` leads, and works for it until the test is over.
pub fn take_part(job: &Job, config: &Config) -> Result<Part> {
    job.check_findable()?;
    let Some((stream, greeting)) = net::block_on(join(job, config))? else {
        let message = format!("the test has begun without rank {}", job.rank);
        let error = Error::new(ErrorKind::TimedOut, message).with_help("raise --wait");
        return Ok(Part::Excused(error));
    };
    let admits = |ip: IpAddr| ip.is_loopback() || config.allows(ip).unwrap_or(true);
    serve_leader(
        stream,
        greeting,
        Bounds { cards: None, gpus: true, admits: &admits, is_stopped: &|| false },
    )
}

impl Job {
    pub(crate) fn check_findable(&self) -> Result<()> {
        if !self.leaders.is_empty() {
            return Ok(());
        }
        let error = Error::invalid_input("the launcher does not tell the ranks where rank 0 is");
        Err(error.with_help("name rank 0's host with --leader, or beside RANK in MASTER_ADDR"))
    }
}

/// The connection and the leader's greeting, or none if this rank is too late.
async fn join(job: &Job, config: &Config) -> Result<Option<(std::net::TcpStream, [u8; 16])>> {
    let failure = RefCell::new(None);
    let attempts = async {
        loop {
            let (mut stream, challenge) = find(job, &failure).await;
            match within(2 * STEP_TIME, claim(job, &mut stream, challenge)).await {
                Ok(false) => return Ok(None),
                Ok(true) => {
                    let stream =
                        stream.into_std().map_err(|cause| Error::os("cannot join", cause))?;
                    return Ok(Some((stream, challenge.greeting)));
                }
                Err(error)
                    if matches!(error.kind(), ErrorKind::Rejected | ErrorKind::Unsupported) =>
                {
                    return Err(error);
                }
                Err(error) => *failure.borrow_mut() = Some(error),
            }
            sleep(RETRY_PAUSE).await;
        }
    };
    let patience = config.wait.saturating_mul(WAITS_FOR_LEADER);
    timeout(patience, attempts).await.unwrap_or_else(|_| {
        let places: Vec<_> = job.leaders.iter().map(Place::name).collect();
        let mut message = format!("rank 0 was not found at {places:?} within {patience:?}");
        if let Some(cause) = failure.take() {
            message += &format!(": {cause}");
        }
        let help = "see that it runs and that a firewall lets its port through; --leader and \
                    --port say where it is, and --wait gives it longer";
        Err(Error::new(ErrorKind::Unreachable, message).with_help(help))
    })
}

/// Waits until this job's rank 0 greets. `failure` keeps what went wrong at the likeliest place.
async fn find(job: &Job, failure: &RefCell<Option<Error>>) -> (TcpStream, Challenge) {
    let mut searches = Vec::new();
    for (place, places_before) in job.leaders.iter().zip(0..) {
        for (&port, ports_before) in job.ports.iter().zip(0..) {
            let unlikeliness: u32 = places_before + ports_before;
            searches.push(Box::pin(async move {
                sleep(STAGGER * unlikeliness).await;
                let mut pause = RETRY_PAUSE / 4;
                loop {
                    match knock(job, place, port).await {
                        Ok(found) => return found,
                        Err(error) if unlikeliness == 0 => *failure.borrow_mut() = Some(error),
                        Err(_) => {}
                    }
                    sleep(pause * (1 + unlikeliness).min(3)).await;
                    pause = LONGEST_PAUSE.min(pause * 2);
                }
            }));
        }
    }
    select_all(searches).await.0
}

async fn knock(job: &Job, place: &Place, port: u16) -> Result<(TcpStream, Challenge)> {
    let mut failure = Error::new(ErrorKind::NotFound, "the name has no address");
    for mut address in place.addresses().await? {
        address.set_port(port);
        match job.greeted_at(address).await {
            Ok(found) => return Ok(found),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

impl Job {
    pub(super) async fn greeted_at(&self, address: SocketAddr) -> Result<(TcpStream, Challenge)> {
        let greeted = async {
            let mut stream = net::dial(address).await?;
            let challenge = self.hear_challenge(&mut stream).await?;
            Ok((stream, challenge))
        };
        within(KNOCK_TIME, greeted).await.map_err(|error| match error.kind() {
            ErrorKind::Unreachable => error,
            _ => error.context(address),
        })
    }
}

/// Whether this rank is in time.
async fn claim(job: &Job, stream: &mut TcpStream, challenge: Challenge) -> Result<bool> {
    wire::check_version(challenge.greeting)?;
    let name = job.name.as_deref().map(wire::clip);
    let node = job.node.clone();
    let mut claim = Claim { rank: job.rank, name, node, nonce: nonce()?, proof: [0; 32] };
    claim.proof = job.prove(Prover::Rank, &challenge.nonce, &claim);
    handshake::send(stream, &claim).await?;
    match handshake::receive(stream).await? {
        Answer::Welcome(proof)
            if job.believes(Prover::Leader, &challenge.nonce, &claim, &proof) =>
        {
            Ok(true)
        }
        Answer::Welcome(_) => {
            Err(Error::protocol(format!("what answers as rank 0 has another {TOKEN_VARIABLE}")))
        }
        Answer::Late => Ok(false),
        Answer::Refused(why) => {
            let why = pinwise_base::text::printable(&wire::clip(&why));
            Err(Error::new(ErrorKind::Rejected, format!("rank 0 refused rank {}: {why}", job.rank)))
        }
    }
}
