//! Half-closing, dropping and losing a stream, and what each leaves in the budget.

use std::{io, sync::mpsc, thread, time::Duration};

use pinwise::ErrorKind;
use pinwise_runtime::traffic::report;
use pinwise_stream::{Listener, Stream};
use pinwise_testing::{any_port, pattern};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{Rig, config, device, fill, pass, until};

#[tokio::test]
async fn one_half_ends_and_the_other_goes_on() {
    let rig = Rig::new().await;
    let (mut client, mut server) = rig.pair().await;
    client.write_all(b"question").await.unwrap();
    client.shutdown().await.unwrap();
    client.shutdown().await.unwrap();
    assert_eq!(client.write(b"more").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    let mut question = Vec::new();
    server.read_to_end(&mut question).await.unwrap();
    assert_eq!(question, b"question");
    pass(&mut server, &mut client, &pattern(1, 5 << 20)).await;
    server.shutdown().await.unwrap();
    assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn a_dropped_stream_delivers_its_bytes_and_then_gives_all_memory_back() {
    let rig = Rig::new().await;
    let (mut client, mut server) = rig.pair().await;
    let Rig { listener, connector, server_budget, client_budget } = rig;
    drop((listener, connector));
    let bytes = pattern(2, 5 << 20);
    let written = fill(&mut client, &bytes, 70_000).await;
    drop(client);
    let mut arrived = Vec::new();
    server.read_to_end(&mut arrived).await.unwrap();
    assert!(arrived == bytes[..written]);
    assert_eq!(server.write(b"late").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    server.shutdown().await.unwrap();
    drop(server);
    for budget in [server_budget, client_budget] {
        until("nothing is charged", || budget.ledger().total.charged == 0).await;
    }
}

#[tokio::test]
async fn a_flush_fails_if_the_peer_drops_the_stream_without_its_bytes() {
    let rig = Rig::new().await;
    let (mut client, server) = rig.pair().await;
    let bytes = pattern(3, 5 << 20);
    let writing = async {
        client.write_all(&bytes).await?;
        client.flush().await
    };
    let (written, ()) = tokio::join!(writing, async { drop(server) });
    assert_eq!(written.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
}

#[tokio::test]
async fn a_dropped_stream_gives_up_on_a_peer_that_never_reads() {
    let (server, _) = device(64 << 20);
    let (client, budget) = device(64 << 20);
    let listener = Listener::bind(&server, any_port(), config().buffer(64 << 10)).await.unwrap();
    let impatient = config().timeout(Duration::from_secs(3));
    let mut client = Stream::connect(&client, listener.local_addr(), impatient).await.unwrap();
    let mut server = listener.accept().await.unwrap().0;
    let bytes = pattern(4, 5 << 20);
    fill(&mut client, &bytes, 1 << 20).await;
    drop(client);
    until("nothing is charged", || budget.ledger().total.charged == 0).await;
    let mut arrived = Vec::new();
    let error = server.read_to_end(&mut arrived).await.unwrap_err();
    assert!(error.to_string().starts_with("the stream was cut off before its end"), "{error}");
    assert!(bytes.starts_with(&arrived));
}

#[tokio::test]
async fn a_stream_that_was_cut_off_keeps_only_its_unread_bytes() {
    let rig = Rig::with(64 << 20, config().timeout(Duration::from_secs(3))).await;
    let (mut client, mut server) = rig.pair().await;
    let budget = &rig.server_budget;
    let in_use = || budget.ledger().total.in_use;
    pass(&mut client, &mut server, b"small").await;
    let idle = in_use();
    fill(&mut client, &pattern(6, 5 << 20), 1 << 20).await;
    drop(client);
    until("the writer gives up", || report(budget).iter().all(|it| it.connections == 0)).await;
    let mut arrived = Vec::new();
    server.read_to_end(&mut arrived).await.unwrap_err();
    assert!(arrived.len() > 1 << 20);
    assert!(in_use() < idle + (256 << 10), "{} bytes, from {idle}", in_use());
}

#[tokio::test]
async fn flushed_bytes_outlive_their_runtime_and_its_loss_is_no_clean_end() {
    let rig = Rig::new().await;
    let address = rig.listener.local_addr();
    let bytes = pattern(5, 600_000);
    let sent = bytes.clone();
    let (ended, has_ended) = mpsc::channel();
    thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let mut stream = runtime.block_on(async {
            let mut stream = Stream::connect(&device(64 << 20).0, address, config()).await.unwrap();
            stream.write_all(&sent).await.unwrap();
            stream.write_all(b"!").await.unwrap();
            stream.flush().await.unwrap();
            stream
        });
        drop(runtime);
        let other = tokio::runtime::Builder::new_current_thread().build().unwrap();
        ended.send(other.block_on(stream.read_u8()).is_err()).unwrap();
    });
    let mut server = rig.listener.accept().await.unwrap().0;
    until("its runtime has ended", || has_ended.try_recv() == Ok(true)).await;
    let mut arrived = Vec::new();
    server.read_to_end(&mut arrived).await.unwrap_err();
    assert!(arrived == [&bytes[..], b"!"].concat());
}

#[tokio::test]
async fn a_dropped_listener_closes_its_port_and_its_backlog_but_not_its_streams() {
    let rig = Rig::new().await;
    let (mut client, mut server) = rig.pair().await;
    let address = rig.listener.local_addr();
    let mut waiting = rig.connector.connect(address).await.unwrap();
    drop(rig.listener);
    waiting.read(&mut [0]).await.unwrap_err();
    pass(&mut client, &mut server, b"still here").await;
    let refused = rig.connector.connect(address).await.unwrap_err();
    assert!(matches!(refused.kind(), ErrorKind::Unreachable | ErrorKind::Rejected), "{refused}");
}

#[tokio::test]
async fn senseless_settings_are_refused() {
    let (device, _) = device(64 << 20);
    for bad in [config().buffer(1), config().backlog(0), config().timeout(Duration::ZERO)] {
        let error = Listener::bind(&device, any_port(), bad).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
}
