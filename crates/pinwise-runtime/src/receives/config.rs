//! The settings of a pool of receives.
//!
//! They are checked against the device when the pool is made.

use pinwise::{Device, Domain, Error, ErrorKind, Features, Pool, Result};

use super::{JointCap, depths::Depths};

/// The settings of a pool of [`Receives`](crate::Receives).
///
/// By default the pool is *oversubscribed*: it posts what recent bursts have needed, and a peer that
/// finds no receive waits and tries again. With [`credits`](Self::credits), no peer ever has to.
#[derive(Clone, Debug)]
#[must_use]
pub struct ReceiveConfig {
    pub(super) domain: Domain,
    pub(super) pool: Pool,
    pub(super) size: usize,
    pub(super) cap: u32,
    pub(super) joint_cap: Option<JointCap>,
    pub(super) reserve: u32,
    pub(super) share: u32,
    pub(super) credits: Option<u32>,
    pub(super) lends: bool,
    /// None leaves the choice to the device.
    shared_queue: Option<bool>,
}

impl ReceiveConfig {
    /// Receives of `size` bytes or more, for connections of `domain`, from a `pool` that is registered
    /// there.
    pub fn new(domain: &Domain, pool: &Pool, size: usize) -> Self {
        Self {
            domain: domain.clone(),
            pool: pool.clone(),
            size,
            cap: 1024,
            joint_cap: None,
            reserve: 8,
            share: 64,
            credits: None,
            lends: false,
            shared_queue: None,
        }
    }

    /// The most buffers that it holds, posted or [kept](crate::Context::keep); 1024 by default. At
    /// worst it takes that many of the receives' size. An SRQ takes up to 200 bytes an entry. It is
    /// this deep from the start, unless the pool has [credits](Self::credits): then it has about 1024
    /// entries, and deeper ones are added as connections come.
    pub fn cap(self, cap: u32) -> Self {
        Self { cap, ..self }
    }

    /// Also keeps it under a cap that it has in common with other pools, such as those of a server's
    /// other workers.
    pub fn joint_cap(self, cap: &JointCap) -> Self {
        Self { joint_cap: Some(cap.clone()), ..self }
    }

    /// Receives that stay posted on a shared queue, beyond any credits, however short memory is; 8 by
    /// default. From 1 to a quarter of the cap.
    pub fn reserve(self, reserve: u32) -> Self {
        Self { reserve, ..self }
    }

    /// The most buffers that one connection has, as credits or kept messages; 64 by default. It gets
    /// fewer as the pool fills. A connection's own queue is this deep.
    pub fn share(self, share: u32) -> Self {
        Self { share, ..self }
    }

    /// Lets a peer send only as many messages as it was [granted](crate::Context::grant), each with a
    /// receive posted for it. A device without [`Features::RNR_RETRY`] needs this, and so does a peer
    /// that never retries. A peer that sends more loses its connection.
    ///
    /// Each connection holds `guaranteed` buffers, at least 1, for its whole life: that many credits,
    /// less the messages that it has kept, can be granted however short memory is.
    pub fn credits(self, guaranteed: u32) -> Self {
        Self { credits: Some(guaranteed), ..self }
    }

    /// Lets busy connections have the receives behind the [credits](Self::credits) of quiet ones, when
    /// the pool is short. Off by default, as it needs peers that retry. It has no effect without an SRQ
    /// and [`Features::RNR_RETRY`].
    ///
    /// A connection is quiet once it has not asked for a grant for 100 ms. Its credits stand, and its
    /// guaranteed ones keep their receives. If many such peers wake together, some Sends have to retry.
    pub fn lend_quiet(self, lends: bool) -> Self {
        Self { lends, ..self }
    }

    /// Whether to use a shared receive queue (SRQ) where the device has them. Without one, each
    /// connection has a queue of its own under the same cap. That costs a buffer more for each, and
    /// puts its receives out of other peers' reach. The [default](Self::shares_queue_by_default)
    /// depends on the device.
    #[doc(alias("SRQ", "ibv_create_srq"))]
    pub fn shared_queue(self, shared_queue: bool) -> Self {
        Self { shared_queue: Some(shared_queue), ..self }
    }

    /// Whether a pool on `device` uses an SRQ unless it is told otherwise. It does if the device has
    /// them, and has [`Features::RNR_RETRY`].
    ///
    /// A peer that ignores its credits takes others' receives from an SRQ. With RNR retries that
    /// delays the others for a moment. Without them, it would end their connections.
    pub fn shares_queue_by_default(device: &Device) -> bool {
        device.supports(Features::SHARED_RECEIVES) && device.supports(Features::RNR_RETRY)
    }

    /// The entries of all SRQs that a pool with this [`cap`](Self::cap), [`share`](Self::share) and
    /// `guaranteed` [credits](Self::credits) has for so many connections. It makes nothing.
    pub fn estimate_shared_depth(cap: u32, share: u32, guaranteed: u32, connections: usize) -> u32 {
        Depths::growing(cap, guaranteed, share).total(connections)
    }

    pub(super) fn shares_queue(&self, device: &Device) -> bool {
        match self.shared_queue {
            Some(wanted) => wanted && device.supports(Features::SHARED_RECEIVES),
            None => Self::shares_queue_by_default(device),
        }
    }

    pub(super) fn check(&self, device: &Device) -> Result<()> {
        let Self { cap, reserve, share, credits, .. } = *self;
        let why = if reserve == 0 || reserve > cap / 4 {
            format!("the reserve is {reserve}, and must be from 1 to a quarter of the cap of {cap}")
        } else if share == 0 {
            "a connection's share must be at least 1".into()
        } else if let Some(credits) = credits
            && !(1..=share.min(cap - reserve)).contains(&credits)
        {
            format!(
                "{credits} credits are guaranteed, and a share of {share} and a cap of {cap} allow from 1 to {}",
                share.min(cap - reserve)
            )
        } else if credits.is_none() && !device.supports(Features::RNR_RETRY) {
            let name = device.name();
            let message = format!(
                "cannot oversubscribe receives: on {name}, a send that finds none ends its connection"
            );
            return Err(Error::new(ErrorKind::Unsupported, message)
                .with_help("use `ReceiveConfig::credits`"));
        } else {
            return Ok(());
        };
        Err(Error::invalid_input(format!("cannot make a pool of receives: {why}")))
    }
}
