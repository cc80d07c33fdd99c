//! Datagrams through the connection manager. It makes no connection for them: one end asks which
//! queue pair serves a port, and the other answers without learning the asker's.

use pinwise_verbs::{Error, QpId, QpKind, Request, Result};

use super::CardEngine;
use crate::{
    cm::{self, ConnParams, UdAnswer},
    device::describe_port,
    options::Settings,
    sys::{cm::RDMA_UDP_QKEY, verbs::*},
};

impl CardEngine {
    /// Gives a queue pair that has not started the Q_Key that it takes and sends datagrams with,
    /// and notes the partition of `route`, which by default is the queue pair's own id.
    fn set_keys(&mut self, id: QpId, qkey: u32, route: Option<&cm::Id>) -> Result<()> {
        let failed = |cause| Error::os("cannot set the Q_Key and the P_Key", cause);
        let route = route.or(self.qp(id).control.id.as_ref());
        let found = route.map(|cm| cm.qp_attr(IBV_QPS_INIT)).transpose().map_err(failed)?;
        let attr = QpAttr { qp_state: IBV_QPS_INIT, qkey, ..QpAttr::default() };
        self.context.modify(self.qp(id), attr, IBV_QP_STATE | IBV_QP_QKEY).map_err(failed)?;
        let control = &mut self.qp_mut(id).control;
        control.qkey = qkey;
        control.pkey_index = found.map_or(0, |(attr, _)| attr.pkey_index);
        Ok(())
    }

    /// Starts a queue pair, with the one that answered as its destination.
    pub(super) fn set_destination(
        &mut self,
        id: QpId,
        settings: &Settings,
        answer: UdAnswer,
    ) -> Result<()> {
        let UdAnswer { ah_attr, qp_number: dest_qp_num, qkey } = answer;
        let port = self.qp(id).control.port;
        // The QP was given its port when it was made, before the CM chose the route.
        if ah_attr.port_num != port {
            let other = ah_attr.port_num;
            return Err(Error::invalid_input(format!(
                "the route to the peer goes through port {other}, not {port}"
            )));
        }
        let mtu =
            describe_port(port, &self.context.port_attr(port)?, self.context.info.transport).mtu;
        self.set_keys(id, qkey, None)?;
        let pkey_index = self.qp(id).control.pkey_index;
        let mut attr = QpAttr { ah_attr, dest_qp_num, pkey_index, ..QpAttr::default() };
        settings.apply(&mut attr);
        self.start(id, attr, mtu).map_err(|cause| Error::os("cannot address the peer", cause))?;
        self.note_path(id, &ah_attr, Some(mtu));
        Ok(())
    }

    pub(super) fn answer_request(&mut self, request: Box<dyn Request>, id: QpId) -> Result<()> {
        let request = self.adopt(request)?;
        self.require_new(id)?;
        if request.kind != QpKind::Datagram || self.qp(id).control.kind != QpKind::Datagram {
            return Err(Error::invalid_input(
                "only a request for datagrams is answered, and with a UD queue pair",
            ));
        }
        // The kernel's answer tells the peer to send with this Q_Key, and a UD QP drops datagrams
        // that have any other than its own.
        self.set_keys(id, RDMA_UDP_QKEY, Some(&request.id))?;
        let offer = ConnParams { qp_number: self.qp(id).control.number, ..ConnParams::default() };
        request.id.accept(&offer).map_err(|cause| Error::os("cannot answer the request", cause))
    }
}
