//! Keeping a client's paths up: dialling each by its present route, again after a pause, and asking
//! Linux's server after those that are lost.

use pinwise::{ConnectionId, Error, ErrorKind, Result};
use pinwise_runtime::Context;
use tracing::{debug, info};

use super::{Driver, MOST_PATHS, Timer};
use crate::{
    client::{PathId, job::SLOT, probe::Probe},
    wire::{ConnectResponse, Geometry, Immediate},
};

impl Driver {
    pub(super) fn dial(&mut self, cx: &mut Context<'_>, id: PathId) {
        let Some(path) = self.paths.get_mut(&id) else { return };
        self.last_label = (self.last_label + 1) % Immediate::LABELS;
        if let Err(cause) = path.dial(cx, &mut self.cards, self.uuid, self.last_label) {
            self.handle_path_closed(cx, id, cause);
        }
    }

    /// Both of a path's connections have closed. It is dialled again, unless it is being removed or
    /// has never been up.
    pub(super) fn handle_path_closed(&mut self, cx: &mut Context<'_>, id: PathId, cause: Error) {
        let Some(mut path) = self.paths.remove(&id) else { return };
        let peer = path.address.server;
        if let Some(mut meter) = path.connections.take().and_then(|connections| connections.meter) {
            path.losses += 1;
            if cause.kind() != ErrorKind::Disconnected {
                meter.error();
            }
            info!(session = self.name, %peer, device = path.last_card, error = %cause, "a path is down");
        }
        if let Some(reply) = path.removing.take() {
            reply.send(Ok(()));
        } else if let Some(reply) = path.adding.take() {
            reply.send(Err(cause.context(format_args!("cannot open a path to {}", path.address))));
        } else {
            let delay = path.backoff.next_delay();
            debug!(session = self.name, %peer, ?delay, error = %cause, "dialling a path again");
            path.last_error = Some(cause);
            cx.set_timer(cx.now() + delay, Timer::Dial(id).token());
            self.paths.insert(id, path);
        }
    }

    /// Asks after a lost path, by way of one that is up.
    pub(super) fn probe(&mut self, cx: &mut Context<'_>, lost: PathId) {
        let Some(probe) = self.probes.get_mut(&lost).filter(|probe| probe.connection.is_none())
        else {
            return;
        };
        let up = self.paths.iter().filter(|&(&id, _)| self.session.is_up(id));
        let up = up.filter_map(|(_, path)| Some((path.address, path.connections.as_ref()?)));
        let via = up.cycle().nth(probe.sent % MOST_PATHS);
        if via.is_none_or(|(address, up)| probe.send(cx, address, up).is_err()) {
            cx.set_timer_by(cx.now() + probe.backoff.next_delay(), Timer::Probe(lost).token());
        }
    }

    pub(super) fn probe_of(&mut self, connection: ConnectionId) -> Option<(PathId, &mut Probe)> {
        let mut probes = self.probes.iter_mut().map(|(&lost, probe)| (lost, probe));
        probes.find(|(_, probe)| probe.connection == Some(connection))
    }

    /// Ends the probes of the paths that no longer linger.
    pub(super) fn end_probes(&mut self, cx: &mut Context<'_>) {
        for (_, probe) in self.probes.extract_if(.., |&lost, _| !self.session.lingers(lost)) {
            probe.cancel(cx);
        }
    }

    /// The server has accepted a path's service connection with this `data`.
    pub(super) fn handle_accepted(
        &mut self,
        cx: &mut Context<'_>,
        id: PathId,
        data: &[u8],
    ) -> Result<()> {
        let response @ ConnectResponse { geometry, .. } = ConnectResponse::parse(data)?;
        match &self.geometry {
            Some(known) if *known != geometry => {
                let describe =
                    |it: &Geometry| format!("{} chunks of {} bytes", it.depth, it.chunk());
                let was = describe(known);
                let is = describe(&geometry);
                return Err(Error::protocol(format!(
                    "the server offers {is}, and the session began with {was}"
                )));
            }
            Some(_) => {}
            None => {
                self.geometry = Some(geometry);
                self.session.set_depth(geometry.depth);
                self.jobs.resize_with(geometry.depth.into(), || None);
            }
        }
        let Some(path) = self.paths.get_mut(&id) else { return Ok(()) };
        let slots = self.cards.slots(cx.device(), usize::from(geometry.depth) * SLOT)?;
        path.dial_io(cx, slots, response)
    }
}
