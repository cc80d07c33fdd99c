//! Binding type-1 memory windows (MWs).
//!
//! This is part of the memory core: it posts to the device, and is `unsafe` where it does.

use pinwise_verbs::SendFlags;

use super::{
    ConnectionId, Worker, conn_mut,
    connection::{Failure, RequestInfo},
    refusals::{cannot_post, not_allowed},
    request::Opcode,
};
use crate::{Access, Remote, Result, Window, memory::segments::Extent};

impl Worker {
    /// Binds a type-1 MW (`ibv_bind_mw`): ends its rkey, and opens it for `access` under a new one.
    ///
    /// With no rights it stays shut. That takes one slot of the send queue of a connection of the
    /// window's domain.
    ///
    /// The new key may be sent at once, on that connection. The old one fails once the request has
    /// completed: with a `tag`, a completion of [`Operation::Bind`](crate::Operation::Bind) says
    /// when. If the connection fails first, either key may work until the window is bound again or
    /// dropped.
    #[doc(alias = "ibv_bind_mw")]
    pub fn bind_window(
        &mut self,
        connection: impl Into<ConnectionId>,
        window: &Window,
        access: Access,
        tag: Option<u64>,
    ) -> Result<Remote> {
        // A binding goes straight to the device, so it must not overtake what is staged.
        self.submit();
        let id = connection.into();
        let opcode = Opcode::BindType1;
        let conn = conn_mut(&mut self.conns, id)?;
        if conn.allowed & opcode.bit() == 0 {
            return Err(not_allowed(conn, opcode, &self.device));
        } else if window.domain() != conn.domain {
            return Err(cannot_post(
                opcode,
                "the window belongs to another domain than the connection",
            ));
        } else if conn.sends.outstanding() >= conn.send_depth {
            return Err(conn.refuse_for_room());
        }
        let info = RequestInfo { tag: tag.unwrap_or(0), len: 0 };
        let number = conn.sends.posted().wrapping_add(1);
        let wr_id = conn.wr_id(opcode, number);
        conn.sends.add(wr_id, window.anchor(), Extent::InUse, info, tag.is_some());
        let asked = if tag.is_some() { SendFlags::SIGNALLED } else { SendFlags::empty() };
        let flags = conn.signal(number, asked);
        let bound = window.bind(access, |window, binding| {
            // SAFETY: the connection is up and has a free slot, and the window and the region are
            // its domain's. `conn.sends` keeps both until the request is retired, and exposed
            // memory is never borrowed.
            unsafe { self.engine.bind(conn.qp.id, wr_id, flags, window, binding) }
        });
        bound.inspect_err(|error| conn.fail(&mut *self.engine, Failure::Post(error.clone())))
    }
}
