//! Peers that stop in the middle of a message, on a shared receive queue.

use std::time::Duration;

use pinwise::{Event, Pool, Request, Worker};

use crate::{clients::Clients, server::*};

/// A `soft` worker sends only while it is polled. So once its sockets are full, it has stopped.
#[test]
fn more_stopped_senders_than_receives_hold_up_nobody() {
    const SIZE: usize = 2 << 20;
    const STOPPED: usize = 40;
    if cannot_oversubscribe() {
        return;
    }
    let server = Server::with(Mode { credits: false, shared: true }, SIZE, |it| it.reserve(2));
    let mut stopped = Clients::new();
    let ids: Vec<_> = (0..STOPPED).map(|_| stopped.connect(server.address)).collect();
    for &id in &ids {
        stopped.queue(id, CHECK, [SIZE]);
    }
    stopped.worker.flush();

    let mut clients = Clients::new();
    let healthy = clients.connect(server.address);
    clients.check(healthy, 50);
    assert_eq!(server.ask(|service, _| service.closed.len()), 0);

    stopped.finish(&ids);
    assert!(ids.iter().all(|id| stopped.all[id].good == 1));
}

/// Refilling a dry queue rests on this, which a card tells by an event.
#[test]
fn the_device_tells_each_time_that_a_shared_queue_runs_dry() {
    if cannot_oversubscribe() {
        return;
    }
    let device = device();
    let pool = Pool::new(device.domain()).unwrap();
    let mut worker = Worker::new(&device).unwrap();
    let queue = worker.create_shared_receives(device.domain(), 8, 1).unwrap();
    let config = config().rnr_retries(7).rnr_timer(20);
    let receiver = worker.create(&config.clone().shared_receives(&queue)).unwrap();
    let sender = worker.create(&config).unwrap();
    let listener = worker.listen(any_port()).unwrap();
    worker.connect(&sender, listener.local_addr(), &[]).unwrap();
    let incoming = worker.wait_incoming(&listener, PATIENCE).unwrap();
    worker.accept(incoming, &receiver, &[]).unwrap();
    worker.wait_connected(&sender).unwrap();

    // Posts receives and messages, and waits for some of those to arrive.
    let exchange = |worker: &mut Worker, receives, sends, mut arrivals| {
        for _ in 0..receives {
            worker.receive_shared(&queue, pool.take(8).unwrap(), 0).unwrap();
        }
        for _ in 0..sends {
            worker.post(&sender, Request::send(b"hello")).unwrap();
        }
        until("the messages have arrived", || {
            if let Some(Event::Completed(done)) = worker.wait(Duration::from_millis(5)).unwrap() {
                done.result().unwrap();
                arrivals -= usize::from(done.connection() == receiver.id());
            }
            arrivals == 0
        });
    };
    assert!(!worker.shared_receives_ran_dry(&queue).unwrap());
    exchange(&mut worker, 2, 1, 1);
    assert!(!worker.shared_receives_ran_dry(&queue).unwrap());
    for receives in [0, 1] {
        exchange(&mut worker, receives, 2 - receives, 1);
        until("the queue is known to be dry", || {
            worker.poll().unwrap();
            worker.shared_receives_ran_dry(&queue).unwrap()
        });
    }
}
