//! What joins a machine's cards: which of them an address leads to, and whether their links are up.

use std::net::IpAddr;

use super::{Kernel, abi::verbs::async_event, verbs::Qp};
use crate::{Incident, card::Link, state::Route};

/// What a test has done to a card.
#[derive(Clone, Copy, Default)]
pub(super) struct Condition {
    pub(super) is_down: bool,
    pub(super) is_stalled: bool,
    pub(super) refuses_qp: bool,
}

impl Kernel {
    pub(super) fn card_with(&self, address: IpAddr) -> Option<usize> {
        let address = address.to_canonical();
        self.setup.adapters.iter().position(|adapter| adapter.addresses.contains(&address))
    }

    /// Whether packets pass between two cards, which may be the same one.
    pub(super) fn are_linked(&self, a: usize, b: usize) -> bool {
        let adapters = &self.setup.adapters;
        let are_up = !self.conditions[a].is_down && !self.conditions[b].is_down;
        are_up && adapters[a].card.link() == adapters[b].card.link()
    }

    /// Whether two QPs are in one partition.
    pub(super) fn share_partition(a: &Qp, b: &Qp) -> bool {
        a.attributes.pkey_index == b.attributes.pkey_index
    }

    /// Whether packets that QP `from` sends along `route` arrive at the port of QP `to`.
    pub(super) fn leads(&self, from: &Qp, route: &Route, to: &Qp) -> bool {
        let target = &self.setup.adapters[to.card];
        let port = to.attributes.port_num;
        let is_infiniband = target.card.link() == Link::InfiniBand;
        let has_gid = || target.gids(port).iter().any(|entry| entry.gid == route.dgid);
        self.are_linked(from.card, to.card)
            && from.attributes.port_num == port
            && (!is_infiniband || route.dlid == target.lid(port))
            && (is_infiniband && !route.is_global || has_gid())
    }

    pub(super) fn inject(&mut self, incident: Incident) -> Option<()> {
        let (Incident::LinkDown(card)
        | Incident::LinkUp(card)
        | Incident::Failover(card)
        | Incident::Stall(card)
        | Incident::Resume(card)
        | Incident::RefuseQp(card)) = incident;
        let condition = self.conditions.get_mut(card)?;
        match incident {
            Incident::LinkDown(_) => {
                condition.is_down = true;
                self.raise_on_port(card, async_event::PORT_ERR);
            }
            Incident::LinkUp(_) => {
                condition.is_down = false;
                self.raise_on_port(card, async_event::PORT_ACTIVE);
            }
            Incident::Failover(_) => self.announce_address_change(card),
            Incident::Stall(_) => condition.is_stalled = true,
            Incident::RefuseQp(_) => condition.refuses_qp = true,
            Incident::Resume(_) => {
                condition.is_stalled = false;
                for number in self.qps_where(|qp| qp.card == card) {
                    self.run_sends(number);
                }
            }
        }
        Some(())
    }
}
