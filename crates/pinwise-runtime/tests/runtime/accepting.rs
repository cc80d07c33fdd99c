//! Who is let in, and coming back after a loss.

use std::{
    net::SocketAddr,
    sync::mpsc,
    time::{Duration, Instant},
};

use pinwise::{ConnectionId, Error, ErrorKind, Result};
use pinwise_runtime::{Backoff, Context, Handler, Network, Runtime, RuntimeConfig};

use crate::{clients::Clients, server::*};

#[test]
fn the_allow_list_comes_before_the_handler() {
    let ours = Network::from(any_port().ip());
    let mut clients = Clients::new();
    let other: Network = "192.0.2.0/24".parse().unwrap();
    let open = Server::plain(RuntimeConfig::new().allow([other, ours]));
    clients.connect(open.address);
    let closed = Server::plain(RuntimeConfig::new().allow([other]));
    assert_eq!(clients.try_connect(closed.address, &[]).unwrap_err().kind(), ErrorKind::Rejected);
    assert_eq!(closed.ask(|_, cx| cx.rejections().not_allowed), 1);
}

#[test]
fn a_handler_rejects_with_data_or_by_failing() {
    let server = Server::plain(RuntimeConfig::new());
    let mut clients = Clients::new();
    let id = clients.dial(server.address, b"knock");
    clients.await_close(id);
    assert!(clients.worker.info(id).unwrap().peer_data.starts_with(b"not today"));

    assert_eq!(
        clients.try_connect(server.address, b"fail").unwrap_err().kind(),
        ErrorKind::Rejected
    );
    until("what it made is closed", || server.stats().connections == 0);
    assert_eq!(server.ask(|service, _| service.closed[0].to_string()), "asked to fail");
}

fn with_long_handshakes(config: RuntimeConfig) -> Server {
    let server = Server::plain(config);
    server.ask(|service, _| service.long_handshakes = true);
    server
}

#[test]
fn unfinished_handshakes_are_bounded_in_number() {
    let config = RuntimeConfig::new().max_handshakes(2).handshake_timeout(Duration::MAX);
    let server = with_long_handshakes(config);
    let mut clients = Clients::new();
    let first = clients.connect(server.address);
    let second = clients.connect(server.address);
    assert_eq!(clients.try_connect(server.address, &[]).unwrap_err().kind(), ErrorKind::Rejected);
    assert_eq!(server.ask(|_, cx| cx.rejections().too_many_handshakes), 1);
    clients.check(first, 1);
    clients.connect(server.address);
    clients.worker.disconnect(second).unwrap();
    clients.run(|_| server.stats().connections == 2);
    clients.connect(server.address);
}

#[test]
fn the_oldest_unfinished_handshake_makes_way() {
    let config = RuntimeConfig::new().max_handshakes(2).handshake_timeout(Duration::from_secs(15));
    let server = with_long_handshakes(config);
    let mut clients = Clients::new();
    let proven = clients.connect(server.address);
    let oldest = clients.connect(server.address);
    clients.check(proven, 1);
    let younger = clients.connect(server.address);
    std::thread::sleep(Duration::from_millis(1500));
    let newcomer = clients.connect(server.address);
    clients.await_close(oldest);
    for id in [proven, younger, newcomer] {
        clients.check(id, 1);
    }
    let causes = server.ask(|service, _| service.closed.clone());
    assert!(causes.len() == 1 && causes[0].to_string().contains("made way"), "{causes:?}");
}

#[test]
fn unfinished_handshakes_are_bounded_in_time() {
    let config = RuntimeConfig::new().handshake_timeout(Duration::from_millis(200));
    let server = with_long_handshakes(config);
    let mut clients = Clients::new();
    let id = clients.dial(server.address, &[]);
    clients.await_close(id);
    until("the server has closed it", || server.ask(|service, _| service.closed.len()) == 1);
    let cause = server.ask(|service, _| service.closed[0].clone());
    assert_eq!(cause.kind(), ErrorKind::TimedOut);
    assert!(cause.to_string().ends_with("did not finish its handshake within 200ms"), "{cause}");
}

struct Redialler {
    peer: SocketAddr,
    backoff: Backoff,
    /// Told of each attempt whether it came up, and of each loss.
    news: mpsc::Sender<bool>,
}

impl Handler for Redialler {
    type Command = ();

    fn handle_timer(&mut self, cx: &mut Context, _: u64) -> Result<()> {
        let connection = cx.create(&config(), None)?;
        cx.connect(connection, self.peer, &[]);
        Ok(())
    }

    fn handle_connected(&mut self, _: &mut Context, _: ConnectionId) -> Result<()> {
        self.backoff.reset();
        self.news.send(true).unwrap();
        Ok(())
    }

    fn handle_closed(&mut self, cx: &mut Context, _: ConnectionId, _: Error) {
        cx.set_timer(cx.now() + self.backoff.next_delay(), 0);
        self.news.send(false).unwrap();
    }
}

#[test]
fn a_client_comes_back_after_refusals_and_a_loss() {
    let server = Server::plain(RuntimeConfig::new());
    let hog = server.exhaust(1024);
    let (news, heard) = mpsc::channel();
    let backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(100)).seed(1);
    let mut runtime = Runtime::new(device(), RuntimeConfig::new());
    let start = |cx: &mut Context| {
        cx.set_timer(Instant::now(), 0);
        Ok(Redialler { peer: server.address, backoff, news })
    };
    runtime.spawn(start).unwrap();
    let next = || heard.recv_timeout(PATIENCE).unwrap();
    assert_eq!([next(), next(), next()], [false; 3]);
    drop(hog);
    while !next() {}
    until("the server has it too", || server.ask(|service, _| service.received.len()) == 1);
    server.ask(|service, cx| {
        let id = *service.received.keys().next().unwrap();
        cx.close(id, Error::new(ErrorKind::Disconnected, "a test"));
    });
    assert_eq!([next(), next()], [false, true]);
}

#[test]
fn a_short_form_of_an_address_is_not_listened_on() {
    let server = Server::plain(RuntimeConfig::new());
    let refused = server.ask(|_, cx| cx.listen_on_all("127.1:0")).unwrap_err();
    assert_eq!(refused.kind(), pinwise::ErrorKind::InvalidInput);
}
