//! Closed connections that have bytes left to deliver, in greater number than an engine has records
//! for.

mod support;

use std::{net::SocketAddr, time::Duration};

use pinwise_verbs::*;
use support::{raw::*, *};

/// More than the engine's spare records.
const PEERS: usize = 250;

/// Sends until the socket is full, closes the connection, and returns how many sends completed.
fn fill_and_close(end: &mut End, source: &Memory) -> usize {
    let mut completed = 0;
    loop {
        end.post(0, Op::Send, &[source.all()]);
        let Some(done) = end.try_completion() else { break };
        assert_eq!(done.status, Status::Success);
        completed += 1;
    }
    end.engine.destroy_qp(end.qp).unwrap();
    end.qp = end.add_qp(None);
    completed
}

/// Dials `end` and completes the handshake, unless its listener takes no connection for now.
fn try_admit(end: &mut End, address: SocketAddr, options: &ConnectOptions) -> Result<Raw, Raw> {
    let mut raw = Raw::dial(address);
    // Locking the buffer keeps most of what is sent in the other socket.
    socket2::SockRef::from(&raw.0).set_recv_buffer_size(32 << 10).unwrap();
    raw.put(end, &request(false));
    let event = (0..300).find_map(|_| {
        let event = end.try_event();
        if event.is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        event
    });
    let Some(Event::Request { request, .. }) = event else { return Err(raw) };
    end.engine.accept(request, end.qp, b"", options).unwrap();
    raw.take(end, 24).unwrap();
    // A responder sends nothing before the initiator's first frame.
    raw.put(end, &write(Target::default(), b""));
    assert!(matches!(until(|| end.try_event()), Event::Established { .. }));
    Ok(raw)
}

#[test]
fn new_connections_wait_and_no_completed_send_is_lost() {
    let options = ConnectOptions { peer_timeout: 4 * PATIENCE, ..Default::default() };
    let mut end = End::new();
    let address = end.listen();
    let source = end.memory(&[7; 30_000], Access::empty());
    let mut closed = Vec::new();
    let mut waiting = None;
    while waiting.is_none() && closed.len() < PEERS {
        match try_admit(&mut end, address, &options) {
            Ok(raw) => closed.push((raw, fill_and_close(&mut end, &source))),
            Err(raw) => waiting = Some(raw),
        }
    }

    let mut other = End::new();
    let elsewhere = other.listen();
    let patient = ConnectOptions { connect_timeout: 4 * PATIENCE, ..options };
    end.engine.connect(end.qp, None, elsewhere, b"", &patient).unwrap();
    let dial_waited = (0..100).all(|_| {
        end.progress();
        other.try_event().is_none()
    });

    for (raw, completed) in &mut closed {
        // A socket that had been closed outright would answer this with a reset.
        raw.put(&mut end, &write(Target::default(), b""));
        for _ in 0..*completed {
            assert_eq!(raw.expect(&mut end, 3).len(), 18 + source.len);
        }
    }
    assert!(waiting.is_some() && dial_waited && closed.len() >= 192, "{}", closed.len());

    // Both go ahead once the sockets have gone.
    closed.clear();
    end.request();
    until(|| {
        end.progress();
        other.try_event()
    });
}
