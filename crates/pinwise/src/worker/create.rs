//! Creating a queue pair (QP): sizing its queues, charging for them and reserving its CQ entries.
//!
//! The estimate uses the same arithmetic, and makes nothing. The QP is destroyed in
//! [`retire`](super::retire).

use pinwise_verbs::{Endpoints, Qp, QpShape, QpSpec, QueueShape, QueueSize, SrqId};

use super::{
    Connection, ConnectionConfig, ConnectionId, Worker,
    batch::LIST_SEGMENTS,
    completion_queues::{self, CqReservation},
    config::Depth,
    connection::{Conn, ConnCold, State},
    handles::{DropGuard, Dropped, Serial},
    keepalive::Liveness,
    records,
    request::{Opcode, WrId},
    shared,
};
use crate::{
    ByteSize, Charge, Device, Domain, Error, ErrorKind, Features, Result, ServiceType,
    budget::Cost, memory::in_flight::InFlight,
};

/// The depths to ask a device for.
#[derive(Clone, Copy)]
struct Sizes {
    /// With the keepalive's slot.
    send: u32,
    least_send: u32,
    receive: u32,
    /// Whether there is such a slot.
    watched: bool,
}

impl Sizes {
    fn of(device: &Device, config: &ConnectionConfig) -> Result<Self> {
        if config.send_depth.least == 0 || config.send_segments == 0 || config.receive_segments == 0
        {
            let message = "a connection's send depth and segment counts must be at least 1";
            return Err(Error::invalid_input(message));
        }
        let capabilities = device.capabilities();
        let limit = capabilities.max_queue_depth.min(capabilities.max_completion_entries);
        let fit = |Depth { wanted, least }| {
            if least <= limit {
                return Ok(wanted.min(limit));
            }
            let message = format!(
                "cannot make a queue of {least} requests: {} allows {limit}",
                device.name()
            );
            Err(Error::new(ErrorKind::DeviceLimit, message).with_help("lower the depth"))
        };
        let watched = config.keepalive
            && config.service == ServiceType::Reliable
            && !device.supports(Features::KEEPALIVE);
        // At the device's limit, the keepalive's slot comes out of the user's.
        let with_keepalive = |depth: u32| depth.saturating_add(watched.into()).min(limit);
        Ok(Self {
            send: with_keepalive(fit(config.send_depth)?),
            least_send: with_keepalive(config.send_depth.least),
            receive: if config.shared.is_some() { 0 } else { fit(config.receive_depth)? },
            watched,
        })
    }

    /// The bytes of a full queue pair: the device's, and the worker's own records.
    fn bytes(self, device: &Device, config: &ConnectionConfig) -> usize {
        let most_segments = device.capabilities().max_segments;
        let send = QueueSize { depth: self.send, segments: config.send_segments };
        let segments = config.receive_segments.min(most_segments);
        let receive =
            config.shared.is_none().then_some(QueueSize { depth: self.receive, segments });
        let qp = QpShape { kind: config.service, send, receive, inline: config.inline.bytes() };
        let responses = QueueShape::Responses { depth: config.route.options.responder_depth };
        device.raw().queue_bytes(QueueShape::QueuePair(qp))
            + device.raw().queue_bytes(responses)
            + records::send_bytes(send.depth, send.segments.min(most_segments))
            + receive.map_or(0, |it| records::receive_bytes(it.depth, it.segments))
            + records::CONNECTION_BYTES
    }
}

impl ConnectionConfig {
    /// What `connections` of these on one worker of `device` are charged, with their completion
    /// queues and [the worker itself](Worker::estimate), by the arithmetic that [`Worker::create`]
    /// uses. It makes nothing.
    ///
    /// With `shared_receives`, they draw on one shared queue of that depth, which is included.
    pub fn estimate(
        &self,
        device: &Device,
        connections: usize,
        shared_receives: Option<u32>,
    ) -> Result<usize> {
        let shared = shared_receives.map(|_| Serial::new(0));
        let config = Self { shared, ..self.clone() };
        let sizes = Sizes::of(device, &config)?;
        let each = sizes.bytes(device, &config);
        let srq_bytes = shared_receives
            .map_or(0, |depth| shared::bytes(device, depth, self.receive_segments).total());
        let receive = shared_receives.unwrap_or(sizes.receive);
        let completions =
            completion_queues::estimate(device, connections, sizes.send, receive, config.shared)?;
        let common = Worker::estimate(device) + srq_bytes + completions;
        Ok(each.saturating_mul(connections).saturating_add(common))
    }
}

impl Worker {
    /// Creates a QP (`ibv_create_qp`): a connection that is not connected yet.
    ///
    /// Its queues are charged to its domain's owner. Post its first receives before connecting it:
    /// on iWARP cards, a send that finds none ends the connection.
    ///
    /// A send depth that is the default or comes from a [`Demand`](crate::Demand) steps down if the
    /// device refuses it; [`info`](Self::info) gives the result.
    #[doc(alias("ibv_create_qp", "rdma_create_qp", "rdma_create_id"))]
    pub fn create(&mut self, config: &ConnectionConfig) -> Result<Connection> {
        self.handle_drops();
        // CQs may come and go.
        self.polled.end_quick_polls();
        let domain = config.domain.as_ref().unwrap_or(self.device.domain()).clone();
        self.device.check_owns(&domain)?;
        let srq = match config.shared.map(|id| shared::find(&mut self.shared, id)).transpose()? {
            Some(queue) if queue.domain.id() != domain.id() => {
                let message = "the shared receive queue belongs to another domain";
                return Err(Error::invalid_input(message));
            }
            queue => queue.map(|queue| (queue.srq.id, queue.depth)),
        };
        let mut sizes = Sizes::of(&self.device, config)?;
        let mut has_tidied = false;
        let (qp, reservations, charge) = loop {
            match self.create_queues(config, &domain, sizes, srq) {
                // Devices refuse sizes below the limit that they state: mlx5 grants about a third.
                Err(error)
                    if error.kind() == ErrorKind::DeviceLimit && sizes.send > sizes.least_send =>
                {
                    sizes.send = (sizes.send / 2).max(sizes.least_send);
                }
                // An unused CQ that was kept for the next connection may be what is in the way.
                Err(error)
                    if error.kind() == ErrorKind::OverBudget
                        && self.queues.destroy_unused(&mut *self.engine)
                        && !has_tidied =>
                {
                    has_tidied = true
                }
                Err(error) => return Err(self.escalate(error, config, &domain, sizes)),
                Ok(made) => break made,
            }
        };

        let id = ConnectionId(Serial::new(self.conns.vacant_key()));
        self.by_qp.insert(qp.id, id.index());
        if let Some(shared) = config.shared {
            self.shared[shared.index()].users += 1;
            // An SRQ's work requests name no connection, so their completions are matched by QP
            // number.
            self.by_number.insert(qp.number, id);
        }
        let capabilities = self.device.capabilities();
        let send_depth = sizes.send - u32::from(sizes.watched);
        let send_segments = qp.sizes.send_segments.min(LIST_SEGMENTS as u32);
        self.conns.insert(Conn {
            id,
            owner_bits: WrId { owner: id.index(), opcode: Opcode::Send, number: 0 }.pack(),
            qp,
            domain: domain.id(),
            allowed: 0,
            usual_depths: [0; _],
            unpaged: Opcode::unpaged(capabilities.paging_gaps, config.service),
            opens_targets: capabilities.features.contains(Features::READS_NEED_REMOTE_WRITE),
            datagrams: config.service == ServiceType::Datagram,
            owes_writable: false,
            orphaned: false,
            leaked: false,
            send_failed: false,
            send_depth,
            longest_run: send_depth,
            receive_depth: sizes.receive,
            receive_limit: sizes.receive,
            send_segments,
            read_segments: send_segments.min(capabilities.max_read_segments),
            inline: config.inline.bytes().min(qp.sizes.inline).min(capabilities.max_message_bytes)
                as usize,
            max_message: capabilities.max_message_bytes as usize,
            last_signalled: 0,
            sends: InFlight::default(),
            receives: InFlight::default(),
            state: State::New,
            loans: None,
            cold: Box::new(ConnCold {
                domain,
                service: config.service,
                route: config.route.clone(),
                reservations,
                charge,
                shared: config.shared,
                watch: sizes.watched.then(Liveness::default),
                failure: None,
                early: Vec::new(),
                peer_data: Vec::new(),
                endpoints: Endpoints::default(),
                local_address: None,
                peer_address: None,
            }),
        });
        self.most_conns = self.most_conns.max(self.conns.len());
        Ok(Connection { id, _guard: DropGuard::new(&self.drop_queue, Dropped::Connection(id)) })
    }

    /// Makes a refusal final if the connection can never fit beside what it depends on.
    fn escalate(
        &self,
        error: Error,
        config: &ConnectionConfig,
        domain: &Domain,
        sizes: Sizes,
    ) -> Error {
        let worker = self.charge.owner();
        let mut least = Cost { queues: sizes.bytes(&self.device, config), ..Cost::default() };
        let mut beside = vec![self.charge.held()];
        let mut receive = sizes.receive;
        if let Some(id) = config.shared {
            let queue = &self.shared[id.index()];
            let queues = queue.charge.bytes() + queue.unpaid;
            beside.push((queue.charge.owner(), Cost { queues, ..Cost::default() }));
            receive = queue.depth;
        }
        // The CQs may be charged to either owner, so they count only against what both share.
        let completions = completion_queues::least_bytes(&self.device, sizes.send, receive);
        if worker.is(domain.owner()) {
            least.queues += completions;
        } else {
            beside.push((worker, Cost { queues: completions, ..Cost::default() }));
        }
        domain.owner().escalate(error, least, &beside)
    }

    fn create_queues(
        &mut self,
        config: &ConnectionConfig,
        domain: &Domain,
        sizes: Sizes,
        srq: Option<(SrqId, u32)>,
    ) -> Result<(Qp, [CqReservation; 2], Charge)> {
        let queues = sizes.bytes(&self.device, config);
        let charge = domain.owner().pay(Cost { queues, ..Cost::default() }, &|| {
            let send = sizes.send;
            let receive = sizes.receive;
            let size = ByteSize::from(queues);
            format!("take {size} for a queue pair of {send} sends and {receive} receives")
        })?;
        if let Some(id) = config.shared {
            let queue = &mut self.shared[id.index()];
            queue.charge.grow(queue.unpaid)?;
            queue.unpaid = 0;
        }
        let engine = &mut *self.engine;
        let queues = &mut self.queues;
        let receive_entries = srq.map_or(sizes.receive, |(_, depth)| depth);
        let send_entries =
            queues.reserve(engine, domain.owner(), sizes.send, receive_entries, None)?;
        let recv_entries = queues
            .reserve(engine, domain.owner(), receive_entries, 0, config.shared)
            .inspect_err(|_| queues.release(engine, send_entries))?;
        let reservations = [send_entries, recv_entries];
        let spec = QpSpec {
            domain: domain.raw().clone(),
            kind: config.service,
            port: config.port,
            send_cq: send_entries.cq,
            recv_cq: recv_entries.cq,
            srq: srq.map(|(id, _)| id),
            send_depth: sizes.send,
            recv_depth: sizes.receive,
            send_segments: config.send_segments,
            recv_segments: config.receive_segments,
            inline: config.inline,
            old_post_send: config.old_post_send,
        };
        let qp = (domain.owner().budget())
            .retry_after_releasing(|| engine.create_qp(&spec))
            .inspect_err(|_| {
                for reservation in reservations {
                    queues.release(engine, reservation);
                }
            })?;
        Ok((qp, reservations, charge))
    }
}
