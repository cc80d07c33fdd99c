//! How a rank and rank 0 prove to each other that they belong to one job.
//!
//! Rank 0 speaks first, so a rank sends nothing to another program that holds one of the ports. The
//! job's secret never travels: each end answers the other's nonce with an HMAC.

use std::time::Duration;

use hmac_sha256::{HMAC, Hash};
use pinwise::{Error, ErrorKind, Result};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::Job;
use crate::wire::{self, GREETING, GREETING_PREFIX};

/// How long either end waits for the other's next step. A lookup of a node may be part of one.
pub(super) const STEP_TIME: Duration = Duration::from_secs(20);
/// Bounds what a stranger's connection can make rank 0 hold.
const MAX_MESSAGE_BYTES: usize = 4096;

pub(super) type Nonce = [u8; 16];

/// What rank 0 sends to every connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Challenge {
    pub greeting: [u8; 16],
    pub nonce: Nonce,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub rank: u32,
    pub name: Option<String>,
    /// Its node in a Slurm step.
    pub node: Option<String>,
    pub nonce: Nonce,
    pub proof: [u8; 32],
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    Welcome([u8; 32]),
    /// The rank belongs to the job, and the test has begun without it.
    Late,
    Refused(String),
}

/// Whose proof it is, so that neither can be sent back as the other.
#[derive(Clone, Copy)]
pub(super) enum Prover {
    Rank,
    Leader,
}

pub(crate) fn nonce() -> Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom(&mut nonce, GetRandomFlags::empty())
        .map_err(|errno| Error::os("cannot draw a random number", errno))?;
    Ok(nonce)
}

impl Job {
    fn tag(&self) -> [u8; 32] {
        Hash::hash(self.identity.as_bytes())
    }

    fn mac(&self, prover: Prover, challenge: &Nonce, claim: &Claim) -> HMAC {
        let mut mac = HMAC::new(self.secret.as_deref().unwrap_or_default());
        mac.update(self.tag());
        mac.update([prover as u8]);
        mac.update(challenge);
        mac.update(claim.nonce);
        mac.update(claim.rank.to_be_bytes());
        mac
    }

    pub(super) fn prove(&self, prover: Prover, challenge: &Nonce, claim: &Claim) -> [u8; 32] {
        self.mac(prover, challenge, claim).finalize()
    }

    pub(super) fn believes(
        &self,
        prover: Prover,
        challenge: &Nonce,
        claim: &Claim,
        proof: &[u8; 32],
    ) -> bool {
        self.mac(prover, challenge, claim).finalize_verify(proof)
    }

    pub(super) async fn challenge(&self, stream: &mut TcpStream) -> Result<Nonce> {
        let nonce = nonce()?;
        let bytes = [&GREETING[..], &self.tag(), &nonce].concat();
        stream.write_all(&bytes).await.map_err(broken)?;
        Ok(nonce)
    }

    /// Fails unless the other end is this job's rank 0, by its own word.
    pub(super) async fn hear_challenge(&self, stream: &mut TcpStream) -> Result<Challenge> {
        let mut greeting = [0; 16];
        let mut tag = [0; 32];
        let mut nonce = Nonce::default();
        stream.read_exact(&mut greeting).await.map_err(broken)?;
        if !greeting.starts_with(GREETING_PREFIX) {
            return Err(Error::protocol("another program has the port"));
        }
        stream.read_exact(&mut tag).await.map_err(broken)?;
        stream.read_exact(&mut nonce).await.map_err(broken)?;
        if tag != self.tag() {
            return Err(Error::new(ErrorKind::Rejected, "another job has the port"));
        }
        Ok(Challenge { greeting, nonce })
    }
}

fn broken(cause: std::io::Error) -> Error {
    Error::os("the handshake broke off", cause)
}

pub(super) async fn send(stream: &mut TcpStream, message: &impl Serialize) -> Result<()> {
    stream.write_all(&wire::encode(message)).await.map_err(broken)
}

/// Reads one message and no more, as what follows is another reader's.
pub(super) async fn receive<T: DeserializeOwned>(stream: &mut TcpStream) -> Result<T> {
    let mut header = [0; 4];
    stream.read_exact(&mut header).await.map_err(broken)?;
    let mut body = vec![0; wire::body_len(header, MAX_MESSAGE_BYTES)?];
    stream.read_exact(&mut body).await.map_err(broken)?;
    wire::decode(&body)
}
