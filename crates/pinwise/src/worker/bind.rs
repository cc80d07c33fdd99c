//! Opening and shutting type-1 windows. Part of the memory core.

use pinwise_verbs::SendFlags;

use super::{
    ConnectionId, Worker,
    link::{Failure, Note},
    link_mut,
    post::{invalid, not_allowed, queue_full},
    request::{Verb, WorkId},
};
use crate::{Access, Remote, Result, Window, memory::segments::Extent};

impl Worker {
    /// Ends a window's key, and opens the window for `access` under a new one. With no rights it stays
    /// shut. That takes one slot of the send queue of a connection of the window's domain.
    ///
    /// The new key may be sent at once, on that connection. The old one fails once the request has
    /// completed: with a `tag`, a completion of [`Operation::Bind`](crate::Operation::Bind) says when.
    /// If the connection fails first, either key may work until the window is bound again or dropped.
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
        let verb = Verb::Rebind;
        let link = link_mut(&mut self.links, id)?;
        if link.verbs & verb.bit() == 0 {
            return Err(not_allowed(link, verb, &self.device));
        } else if window.domain() != link.domain {
            return Err(invalid(verb, "the window belongs to another domain than the connection"));
        } else if link.sends.outstanding() >= link.send_depth {
            link.starved = true;
            return Err(queue_full());
        }
        let note = Note { tag: tag.unwrap_or(0), len: 0, verb };
        link.sends.add(window.anchor(), Extent::InUse, note, tag.is_some());
        let signalled = link.signal(tag.is_some());
        let flags = if signalled { SendFlags::SIGNALLED } else { SendFlags::empty() };
        let work = WorkId { owner: id.index(), verb, number: link.sends.posted() }.pack();
        let bound = window.bind(access, |window, binding| {
            // SAFETY: the connection is up and has a free slot, and the window and the region are its
            // domain's. `link.sends` keeps both until the request is retired, and exposed memory is
            // never borrowed.
            unsafe { self.engine.bind(link.qp.id, work, flags, window, binding) }
        });
        bound.inspect_err(|error| link.give_up(&mut *self.engine, Failure::Post(error.clone())))
    }
}
