//! One connection's messages: its receives, and the sends that wait for room.

use std::{collections::VecDeque, net::SocketAddr, sync::Arc};

use pinwise::{Buffer, Charge, ConnectionConfig, ConnectionId, Error, Request, Result, Worker};
use pinwise_runtime::{Context, traffic::Meter};

use crate::{
    cards::Card,
    config::{PATH_BYTES, RECEIVES},
};

/// The tag of the work request that ends a slice. All others have 0.
pub(super) const SLICE_TAG: u64 = 1;

pub(super) struct Link {
    pub(super) connection: ConnectionId,
    pub(super) card: Arc<Card>,
    pub(super) peer: SocketAddr,
    pub(super) meter: Meter,
    inline: usize,
    outbox: VecDeque<Buffer>,
    _charge: Charge,
}

impl Link {
    /// Makes a QP on the card that `cx` is on, with its receives posted.
    pub(super) fn create(
        cx: &mut Context<'_>,
        card: Arc<Card>,
        config: ConnectionConfig,
        receive_bytes: usize,
        peer: SocketAddr,
        meter: impl FnOnce() -> Meter,
    ) -> Result<Self> {
        let charge = card.domain.owner().charge(PATH_BYTES)?;
        let buffers = (0..RECEIVES).map(|_| card.pool.take(receive_bytes));
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        let connection = cx.create(&config.domain(&card.domain), None)?;
        let worker = cx.worker();
        let posted = buffers.into_iter().try_for_each(|it| Ok(worker.receive(connection, it, 0)?));
        let info = posted.and_then(|()| worker.info(connection));
        let info = info.inspect_err(|error| cx.close(connection, error.clone()))?;
        Ok(Self {
            connection,
            card,
            peer,
            meter: meter(),
            inline: info.inline as usize,
            outbox: VecDeque::new(),
            _charge: charge,
        })
    }

    /// Sends a message, or closes the connection if it cannot.
    pub(super) fn send(&mut self, cx: &mut Context<'_>, bytes: &[u8]) {
        let Some(mut cx) = cx.on_connection(self.connection) else { return };
        if let Err(error) = self.try_send(cx.worker(), bytes) {
            cx.close(self.connection, error);
        }
    }

    fn try_send(&mut self, worker: &mut Worker, bytes: &[u8]) -> Result<()> {
        if bytes.len() <= self.inline && self.room(worker) > 0 {
            return Ok(worker.post(self.connection, Request::send(bytes))?);
        }
        if self.outbox.len() > RECEIVES {
            return Err(Error::protocol("the peer sends more requests than it takes replies"));
        }
        let mut buffer = self.card.pool.take(bytes.len())?;
        buffer.extend_from(bytes)?;
        self.outbox.push_back(buffer);
        self.send_waiting(worker)
    }

    /// Posts what waits, as far as there is room. Call it after each completion.
    pub(super) fn send_waiting(&mut self, worker: &mut Worker) -> Result<()> {
        while !self.outbox.is_empty() && worker.send_room(self.connection) > 0 {
            let buffer = self.outbox.pop_front().expect("it is not empty");
            worker.post(self.connection, Request::send(buffer))?;
        }
        Ok(())
    }

    /// The work requests that may be posted now. None may overtake a message.
    pub(super) fn room(&self, worker: &Worker) -> usize {
        if self.outbox.is_empty() { worker.send_room(self.connection) } else { 0 }
    }
}
