//! A listener and its streams, with a budget for each end.

use std::{future::poll_fn, pin::Pin, task::Poll, time::Duration};

use pinwise::{Budget, Device};
use pinwise_stream::{Connector, Listener, Stream, StreamConfig};
use pinwise_testing::{PATIENCE, any_port};
use tokio::{
    io::{AsyncReadExt, AsyncWrite, AsyncWriteExt},
    time::{sleep, timeout},
};

pub(crate) fn device(limit: usize) -> (Device, Budget) {
    let budget = Budget::new(limit);
    (pinwise_testing::device().charged_to(&budget.owner("test")), budget)
}

/// A timeout that no loaded machine reaches.
pub(crate) fn config() -> StreamConfig {
    StreamConfig::new().timeout(PATIENCE)
}

pub(crate) struct Rig {
    pub(crate) listener: Listener,
    pub(crate) connector: Connector,
    pub(crate) server_budget: Budget,
    pub(crate) client_budget: Budget,
}

impl Rig {
    pub(crate) async fn new() -> Self {
        Self::with(64 << 20, config()).await
    }

    pub(crate) async fn with(server_limit: usize, config: StreamConfig) -> Self {
        let (server, server_budget) = device(server_limit);
        let (client, client_budget) = device(256 << 20);
        let listener = Listener::bind(&server, any_port(), config.clone()).await.unwrap();
        let connector = Connector::new(&client, config).unwrap();
        Self { listener, connector, server_budget, client_budget }
    }

    /// The client's end and the server's.
    pub(crate) async fn pair(&self) -> (Stream, Stream) {
        let client = self.connector.connect(self.listener.local_addr()).await.unwrap();
        (client, self.listener.accept().await.unwrap().0)
    }
}

pub(crate) async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let wait = async {
        while !holds() {
            sleep(Duration::from_millis(2)).await;
        }
    };
    timeout(PATIENCE, wait).await.unwrap_or_else(|_| panic!("waited in vain until {what}"));
}

/// Sends `bytes` from one end, and checks them at the other.
pub(crate) async fn pass(from: &mut Stream, to: &mut Stream, bytes: &[u8]) {
    let mut arrived = vec![0; bytes.len()];
    let both = async { tokio::try_join!(from.write_all(bytes), to.read_exact(&mut arrived)) };
    timeout(PATIENCE, both).await.expect("it is stuck").unwrap();
    assert!(arrived == bytes);
}

/// Writes the start of `bytes` until the stream has taken nothing for a while, and returns how much.
pub(crate) async fn fill(stream: &mut Stream, bytes: &[u8], piece: usize) -> usize {
    let mut written = 0;
    let mut refusals = 0;
    while refusals < 3 {
        assert!(written < bytes.len(), "the stream takes bytes without limit");
        let next = &bytes[written..bytes.len().min(written + piece)];
        match poll_fn(|cx| Poll::Ready(Pin::new(&mut *stream).poll_write(cx, next))).await {
            Poll::Ready(taken) => {
                written += taken.unwrap();
                refusals = 0;
            }
            Poll::Pending => {
                refusals += 1;
                sleep(Duration::from_millis(5)).await;
            }
        }
    }
    written
}
