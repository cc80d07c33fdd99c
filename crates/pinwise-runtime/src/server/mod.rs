//! One port, served by as many workers as its load needs.
//!
//! The first worker listens. For each request to connect, `placement` picks a worker, or starts one,
//! by the `load` that each publishes. That happens before the QP exists, as a QP cannot move.

mod load;
mod placement;

use std::{
    fmt,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use pinwise::{Device, Result, ToSocketAddrs};
use pinwise_base::sync::lock;

pub use self::placement::Affinity;
use self::placement::Member;
pub(crate) use self::{
    load::LoadMeter,
    placement::{Arrival, Placement, Ticket},
};
use crate::{Context, Handle, Handler, runtime::Launcher};

/// The workers of a [server](crate::Runtime::serve), and where it listens.
pub struct Workers<C> {
    addresses: Arc<[SocketAddr]>,
    first: Handle<C>,
    extra: Arc<Mutex<Vec<Handle<C>>>>,
}

impl<C> Workers<C> {
    /// The addresses that it listens on, with their ports filled in. There is at least one.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// The worker that listens, which runs as long as the server does.
    pub fn first(&self) -> &Handle<C> {
        &self.first
    }

    /// The first worker, and the others that are running now. One of those may
    /// [retire](Handler::may_retire) at any time, and calls on it then fail.
    pub fn handles(&self) -> Vec<Handle<C>> {
        let extra = lock(&self.extra);
        let running = extra.iter().filter(|handle| handle.is_running());
        [&self.first].into_iter().chain(running).cloned().collect()
    }
}

impl<C> Clone for Workers<C> {
    fn clone(&self) -> Self {
        let Self { addresses, first, extra } = self;
        Self { addresses: addresses.clone(), first: first.clone(), extra: extra.clone() }
    }
}

impl<C> fmt::Debug for Workers<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workers")
            .field("addresses", &self.addresses)
            .field("running", &self.handles().len())
            .finish()
    }
}

/// Starts a server's first worker, as the runtime's `first_index`th loop.
pub(crate) fn start<H: Handler>(
    launcher: &Launcher,
    first_index: usize,
    addresses: impl ToSocketAddrs,
    mut make: impl FnMut(&mut Context<'_>) -> Result<H> + Send + 'static,
) -> Result<Workers<H::Command>> {
    let limit = launcher.config.worker_limit(&launcher.endpoint);
    let extra = Arc::new(Mutex::new(Vec::new()));
    let mut bound = Vec::new();
    let first = launcher.spawn(first_index, &launcher.endpoint.device()?, |cx| {
        cx.state.index = 0;
        let handler = make(cx)?;
        bound = cx.listen_on_all(addresses)?;
        if limit == 1 {
            return Ok(handler);
        }
        let first = Member::enlist(cx, false);
        let start_worker = {
            let launcher = launcher.clone();
            let extra = extra.clone();
            move |index: usize, device: &Device| {
                let mut member = None;
                let handle = launcher.spawn(first_index + index, device, |cx| {
                    cx.state.index = index;
                    member = Some(Member::enlist(cx, true));
                    make(cx)
                })?;
                let mut extra = lock(&extra);
                extra.retain(Handle::is_running);
                extra.push(handle);
                Ok(member.expect("a worker that has started has been enlisted"))
            }
        };
        let placement = Placement::new(limit, first, Box::new(start_worker));
        cx.state.listeners.placement = Some(Box::new(placement));
        Ok(handler)
    })?;
    Ok(Workers { addresses: bound.into(), first, extra })
}
