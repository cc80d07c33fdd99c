//! The settings of a server.
//!
//! It also derives the sizes of each QP, of the pool of receives and of admission, which `plan`
//! uses too.

use std::time::Duration;

use pinwise::{ByteSize, ConnectionConfig, Demand, Device, Error, ErrorKind, Inline, Pool, Result};
use pinwise_base::system::RAISE_LOCKED_MEMORY;
use pinwise_plan::{Profile, require_budget};
use pinwise_runtime::{AdmissionConfig, RuntimeConfig};

use super::{
    driver::client::RECORDS,
    rules::{LEAST, Records},
};
use crate::{
    DEFAULT_MAX_MESSAGE, Footprint, MOST_CREDITS, check_max_message,
    send::MAX_INLINE_DATA,
    wire::private_data::{Thresholds, check_inline},
};

/// In longest messages: a call and its reply, for a slow client and for another, and the rest.
const LEAST_BUDGET: usize = 6;
/// In longest messages: one call, its reply, and the rest. The locked-memory limit is often not the
/// user's to raise, so there large calls go one at a time before the server refuses to start.
const LEAST_LOCKED: usize = 3;
/// What a pool loses to the steps that it grows by, and a service keeps for itself.
const POOL_SLACK: usize = 256 << 10;
/// Small calls do not take turns, so one client's may all be in progress at once.
const LEAST_FOR_CALLS: usize = 1 << 20;
/// Receives that are posted beyond all credits.
pub(crate) const SPARE_RECEIVES: u32 = 8;
/// A device keeps one entry more than it is asked for, and rounds that up to a power of two.
const MOST_RECEIVES: u32 = 8191;

/// The settings of a [`Server`](crate::Server).
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerConfig {
    pub(crate) inline: Thresholds,
    pub(crate) credits: u32,
    pub(crate) max_message: usize,
    pub(super) stall_timeout: Duration,
    pub(super) pool: Option<Pool>,
    pub(crate) runtime: RuntimeConfig,
    /// The server's own and the service's.
    pub(crate) records: Records,
    pub(super) protocol: &'static str,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            inline: Thresholds::DEFAULT,
            credits: 64,
            max_message: DEFAULT_MAX_MESSAGE,
            stall_timeout: Duration::from_secs(30),
            pool: None,
            runtime: RuntimeConfig::new(),
            records: RECORDS,
            protocol: "rpc",
        }
    }
}

impl ServerConfig {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The longest message that it sends or receives without chunks, if the client agrees: 1 to 256
    /// KiB. By default it is 4 KiB for calls and 8 KiB for replies. Each unspent credit holds one buffer
    /// of the size for calls.
    pub fn inline_size(self, bytes: usize) -> Self {
        Self { inline: Thresholds::both(bytes), ..self }
    }

    /// The most credits that a busy client is granted: 1 to 1024, and 64 by default. A quiet one has
    /// two to four.
    pub fn credits(self, most: u32) -> Self {
        Self { credits: most, ..self }
    }

    /// The longest call that it takes, chunks included; by default [`DEFAULT_MAX_MESSAGE`]. A
    /// longer one is answered with `ERR_CHUNK`, unread. The budget must have six times this free,
    /// and room for one client beside such a call and its reply.
    /// On a device that pins, the locked-memory limit must have three times this, which is one such
    /// call at a time.
    pub fn max_message(self, bytes: usize) -> Self {
        Self { max_message: bytes, ..self }
    }

    /// How long a client may leave its chunks unserved or its replies untaken before its connection
    /// is closed; 30 s by default. While others wait for memory it is a tenth of this.
    pub fn stall_timeout(self, timeout: Duration) -> Self {
        Self { stall_timeout: timeout, ..self }
    }

    /// Takes its buffers from this pool, which is registered with the default domain of its best card,
    /// so that the service can be built with it. By default, and for any other card, it makes its own,
    /// which keeps idle memory for a minute.
    pub fn pool(self, pool: &Pool) -> Self {
        Self { pool: Some(pool.clone()), ..self }
    }

    /// Charges the budget for what the service keeps on the heap: `connection` bytes for each
    /// connection, and `call` bytes for each call that it has. A credit is granted only once its call is
    /// paid for, so the service never has to ask. Each use adds to the last.
    pub fn service_records(self, connection: usize, call: usize) -> Self {
        let records = Records {
            connection: self.records.connection.saturating_add(connection),
            credit: self.records.credit.saturating_add(call),
        };
        Self { records, ..self }
    }

    /// What its [traffic](pinwise_runtime::traffic) is listed under; "rpc" by default.
    pub fn protocol(self, name: &'static str) -> Self {
        Self { protocol: name, ..self }
    }

    /// The settings of its workers, among them [how many](RuntimeConfig::workers) there may be and
    /// [who may connect](RuntimeConfig::allow).
    pub fn runtime(self, runtime: RuntimeConfig) -> Self {
        Self { runtime, ..self }
    }

    /// Admits only this host, unless its [runtime](Self::runtime) has an [allow
    /// list](RuntimeConfig::allow). Call it after `runtime`, which replaces it.
    pub fn this_host_by_default(self) -> Self {
        Self { runtime: self.runtime.this_host_by_default(), ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if !(1..=MOST_CREDITS).contains(&self.credits) {
            let message =
                format!("{} credits are set, and from 1 to {MOST_CREDITS} can be", self.credits);
            return Err(Error::invalid_input(message));
        }
        check_inline(self.inline.call)?;
        check_max_message(self.max_message)
    }

    /// A reply takes an entry of the send queue only while it is on the wire, so a quarter of the credits
    /// need one. RDMA Reads and Writes take turns in the rest. By default that fills a queue of 32, and
    /// that queue is the largest part of an idle connection.
    pub(crate) fn demand(&self) -> Demand {
        let demand = Demand::new(self.credits.div_ceil(4)).sends("reply", 1);
        demand.extra_sends("reads and writes of chunks", 14)
    }

    pub(crate) fn connection(&self) -> ConnectionConfig {
        ConnectionConfig::new().inline(Inline::UpTo(MAX_INLINE_DATA))
    }

    /// The most receives: a quarter of what the budget and the locked-memory limit leave.
    pub(crate) fn receive_cap(&self, device: &Device) -> u32 {
        let affordable = device.domain().available() / 4 / Pool::slot_size(self.inline.call);
        let most = Self::most_receives(device);
        (affordable.min(most as usize) as u32).max(4 * SPARE_RECEIVES)
    }

    /// The depth of an SRQ on `device`, however much memory there is.
    pub(super) fn most_receives(device: &Device) -> u32 {
        match device.capabilities().max_shared_receives {
            0 => MOST_RECEIVES,
            most => most.clamp(4 * SPARE_RECEIVES, MOST_RECEIVES),
        }
    }

    /// How the budget of `device` and the locked-memory limit, as they stand, are shared between
    /// connections and calls.
    pub(crate) fn admission(&self, device: &Device) -> Result<AdmissionConfig> {
        let receives = (LEAST as usize + 1) * Pool::slot_size(self.inline.call);
        let records = self.records.of_window(LEAST + 1);
        let connection = self.connection().demand(&self.demand());
        Ok(AdmissionConfig::for_device(device, &connection, receives, records)?
            .largest(self.largest_call())
            // A call and a reply that only just miss the inline size.
            .small(3 * self.inline.call)
            .stall_timeout(self.stall_timeout))
    }

    /// What the longest call takes, with its reply.
    fn largest_call(&self) -> usize {
        2 * Pool::slot_size(self.max_message)
    }

    /// Whether the budget of `device` holds one client, with so many bytes `for_calls`.
    fn has_room(&self, device: &Device, for_calls: usize) -> Result<bool> {
        let one_client = Footprint::unchecked_server(device, self.clone())?.workload(1);
        Ok(device.domain().owner().available() >= LEAST_BUDGET * self.max_message
            && self.admission(device)?.budget_admits_one()
            && one_client.fits(device, for_calls)?)
    }

    /// Fails unless the budget of `device` and the locked-memory limit can serve a client's longest calls.
    pub(crate) fn check_room(&self, device: &Device) -> Result<()> {
        let longest = ByteSize::from(self.max_message);
        if !self.has_room(device, self.largest_call())? {
            // The budget to name is one that also serves a busy client, with the service's own copies.
            let for_calls = (2 * self.largest_call() + POOL_SLACK).max(LEAST_FOR_CALLS);
            let what = format_args!("an RPC server for calls of up to {longest}");
            let otherwise = Some("lower `--max-message`");
            require_budget(device, what, otherwise, |device| self.has_room(device, for_calls))?;
        }

        let lockable = device.domain().lockable();
        let needed = LEAST_LOCKED * self.max_message;
        if lockable >= needed {
            return Ok(());
        }
        let message = format!(
            "cannot serve RPC: calls of up to {longest} need a locked-memory limit of {}, and {} is free",
            ByteSize::from(needed),
            ByteSize::from(lockable)
        );
        let error = Error::new(ErrorKind::SystemLimit, message);
        Err(error.with_help(RAISE_LOCKED_MEMORY).with_limit("locked_memory"))
    }
}
