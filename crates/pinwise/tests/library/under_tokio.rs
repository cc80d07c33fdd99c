//! Awaiting events under tokio.

use std::{future::poll_fn, net::SocketAddr, pin::pin, thread, time::Duration};

use pinwise::{ConnectionConfig, Device, ErrorKind, Event, Request, Worker};
use tokio::{select, time::timeout};

use crate::pair::{Pair, TIMEOUT, local_ip};

#[tokio::test]
async fn an_idle_worker_sleeps_and_a_cancelled_wait_loses_nothing() {
    let mut pair = Pair::new();
    pair.receive(64);
    let mut polls = 0;
    {
        let mut waiting = pin!(pair.b.worker.wait_tokio());
        let counted = poll_fn(|cx| {
            polls += 1;
            waiting.as_mut().poll(cx)
        });
        assert!(timeout(Duration::from_millis(200), counted).await.is_err());
    }
    assert!(polls < 20, "an idle worker was polled {polls} times");

    let mut sender = pair.a.worker;
    let to_b = pair.to_b;
    let sending = thread::spawn(move || {
        thread::sleep(Duration::from_millis(20));
        sender.post(&to_b, Request::send(b"late")).unwrap();
        sender.wait_completion(&to_b, TIMEOUT).unwrap();
        (sender, to_b)
    });
    let event = timeout(TIMEOUT, pair.b.worker.wait_tokio()).await.unwrap().unwrap();
    let Event::Completed(received) = event else { panic!("{event:?}") };
    assert_eq!(&received.into_buffer().unwrap()[..], b"late");
    drop(sending.join().unwrap());
}

#[tokio::test]
async fn a_deadline_ends_the_sleep() {
    let device = Device::open(Device::SOFT).unwrap();
    let mut deaf = Worker::new(&device).unwrap();
    let mut worker = Worker::new(&device).unwrap();
    let listener = deaf.listen(SocketAddr::new(local_ip(), 0)).unwrap();
    let config = ConnectionConfig::new().connect_timeout(Duration::from_millis(100));
    let connection = worker.create(&config).unwrap();
    worker.connect(&connection, listener.local_addr(), &[]).unwrap();
    let event = timeout(TIMEOUT, worker.wait_tokio()).await.unwrap().unwrap();
    assert!(matches!(&event, Event::Closed(_, e) if e.kind() == ErrorKind::TimedOut), "{event:?}");
}

#[tokio::test]
async fn a_worker_that_always_has_events_yields() {
    const CONNECTIONS: usize = 300;
    let mut worker = Worker::new(&Device::open(Device::SOFT).unwrap()).unwrap();
    let config = ConnectionConfig::new().send_depth(1).receive_depth(0);
    let connections: Vec<_> = (0..CONNECTIONS).map(|_| worker.create(&config).unwrap()).collect();
    for connection in &connections {
        worker.disconnect(connection).unwrap();
    }
    let take_all = async {
        for _ in 0..CONNECTIONS {
            worker.wait_tokio().await.unwrap();
        }
    };
    select! {
        biased;
        () = take_all => panic!("nothing else had a turn"),
        () = async {} => {}
    }
}
