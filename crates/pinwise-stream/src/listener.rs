//! Accepting streams. The drivers fill a bounded backlog, which the listener's user empties.

use std::{net::SocketAddr, sync::Arc};

use pinwise::{Error, Result, ToSocketAddrs};
use pinwise_runtime::{Endpoint, Runtime, Workers};
use tokio::sync::{Mutex, mpsc};

use crate::{
    Stream, StreamConfig,
    config::STREAMS,
    connector::resolve,
    driver::{Command, Driver},
};

/// Accepts [`Stream`]s on one port of every card of an endpoint (`rdma_listen`).
///
/// Its streams share their receives and stay within the endpoint's budget. A newcomer that would leave
/// the others too little is refused. Dropping it closes the port, and the accepted streams go on.
#[derive(Debug)]
pub struct Listener {
    runtime: Arc<Runtime>,
    workers: Workers<Command>,
    backlog: Mutex<mpsc::Receiver<Stream>>,
}

impl Listener {
    /// Listens on each of `addresses`. Port 0 picks a free one. It fails if the budget has no room for
    /// one stream, and names one that has.
    pub async fn bind(
        endpoint: impl Into<Endpoint>,
        addresses: impl ToSocketAddrs,
        config: StreamConfig,
    ) -> Result<Self> {
        let endpoint = endpoint.into().on_tokio();
        config.check()?;
        let addresses = resolve(addresses).await?;
        config.check_budget(&endpoint.device()?)?;
        let limits = config.limits(&endpoint, STREAMS)?;
        let (sender, backlog) = mpsc::channel(config.backlog);
        let mut runtime = Runtime::new(endpoint, config.runtime.clone());
        let workers = runtime.serve(&addresses[..], move |cx| {
            Ok(Driver::new(cx, config.clone(), limits.clone(), Some(sender.clone())))
        })?;
        Ok(Self { runtime: Arc::new(runtime), workers, backlog: Mutex::new(backlog) })
    }

    /// Waits for the next stream. It fails only if the listener has ended, and loses no stream if it is
    /// dropped unfinished.
    pub async fn accept(&self) -> Result<(Stream, SocketAddr)> {
        let first = self.workers.first();
        let next = async { self.backlog.lock().await.recv().await };
        tokio::select! {
            biased;
            Some(stream) = next => {
                let peer = stream.peer_addr();
                Ok((stream.driven_by(&self.runtime), peer))
            }
            cause = first.stopped_async() => Err(Error::context(cause, "cannot accept a stream")),
        }
    }

    /// The first address that it listens on, with the port filled in.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addrs()[0]
    }

    /// All of them.
    pub fn local_addrs(&self) -> &[SocketAddr] {
        self.workers.local_addrs()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // No other command is ever queued, so this fails only if the driver has ended already.
        let _ = self.workers.first().try_send(Command::StopListening);
    }
}
