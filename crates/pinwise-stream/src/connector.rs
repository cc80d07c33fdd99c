//! Making streams to listeners, on a driver that they share.

use std::{net::SocketAddr, sync::Arc};

use pinwise::{Error, Result, ToSocketAddrs};
use pinwise_base::address::{Query, look_up};
use pinwise_runtime::{Endpoint, Handle, Runtime};

use crate::{
    Stream, StreamConfig,
    config::STREAMS,
    driver::{Command, Driver},
};

/// Makes [`Stream`]s that share their receives, their buffers and their driver (`rdma_connect`).
///
/// Clones share those too. Its streams outlive it.
#[derive(Clone, Debug)]
pub struct Connector {
    runtime: Arc<Runtime>,
    handle: Handle<Command>,
}

impl Connector {
    /// Starts a driver on the present tokio runtime.
    pub fn new(endpoint: impl Into<Endpoint>, config: StreamConfig) -> Result<Self> {
        Self::with_capacity(endpoint.into(), config, STREAMS)
    }

    pub(crate) fn with_capacity(
        endpoint: Endpoint,
        config: StreamConfig,
        streams: usize,
    ) -> Result<Self> {
        config.check()?;
        let limits = config.limits(&endpoint, streams)?;
        let device = endpoint.device()?;
        let mut runtime = Runtime::new(endpoint.on_tokio(), config.runtime.clone());
        let handle =
            runtime.spawn_shared(&device, move |cx| Ok(Driver::new(cx, config, limits, None)))?;
        Ok(Self { runtime: Arc::new(runtime), handle })
    }

    /// Connects to a [`Listener`](crate::Listener), through the card that the route to it uses. It tries
    /// each address of a name in turn, and fails with the last one's error.
    pub async fn connect(&self, peer: impl ToSocketAddrs) -> Result<Stream> {
        let mut addresses = resolve(peer).await?.into_iter().peekable();
        loop {
            let address = addresses.next().expect("a name that resolves has an address");
            let connected = self.handle.call_async(|reply| Command::Connect(address, reply)).await;
            if connected.is_ok() || addresses.peek().is_none() {
                return Ok(connected?.driven_by(&self.runtime));
            }
        }
    }
}

/// At least one address.
pub(crate) async fn resolve(name: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    let found = match name.to_query()? {
        Query::Name(host, port) => {
            let host = host.to_owned();
            let lookup = tokio::task::spawn_blocking(move || look_up(&host, port));
            lookup.await.map_err(|cause| Error::os("cannot resolve the address", cause))??
        }
        addresses => addresses.resolve()?.collect(),
    };
    if found.is_empty() {
        return Err(Error::invalid_input("a stream needs an address"));
    }
    Ok(found)
}
