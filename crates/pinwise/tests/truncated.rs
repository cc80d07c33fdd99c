//! A mapped file that is truncated under `soft`: whoever reaches the lost part fails, and nothing else.

use std::{fs::File, time::Duration};

use pinwise::{
    Access, Buffer, Connection, ConnectionConfig, Device, ErrorKind, Event, Exposed, Inline, Pool,
    RegionOptions, Request, Worker,
};
use pinwise_testing::{any_port, soft, until};

const SIZE: usize = 1 << 20;
/// What is left of the file. It is a multiple of every page size.
const LEFT: usize = 256 << 10;

fn truncated(device: &Device) -> (File, Exposed) {
    let file = tempfile::tempfile().unwrap();
    file.set_len(SIZE as u64).unwrap();
    let options = RegionOptions::new();
    let mapped = Exposed::map_file(&file, 0, SIZE, device.domain(), Access::all(), options);
    file.set_len(LEFT as u64).unwrap();
    (file, mapped.unwrap())
}

struct End {
    worker: Worker,
    connection: Connection,
}

impl End {
    fn post(&mut self, request: Request<Buffer>) {
        self.worker.post(&self.connection, request).unwrap();
    }
}

/// The end that owns the file, and its peer.
fn connect(device: &Device, crc: bool) -> [End; 2] {
    // No time-out may be what ends a connection.
    let config = ConnectionConfig::new().crc(crc).peer_timeout(Duration::from_secs(3600));
    let config = config.inline(Inline::UpTo(64));
    let new_end = || {
        let mut worker = Worker::new(device).unwrap();
        End { connection: worker.create(&config).unwrap(), worker }
    };
    let mut owner = new_end();
    let mut peer = new_end();
    let listener = owner.worker.listen(any_port()).unwrap();
    peer.worker.connect(&peer.connection, listener.local_addr(), &[]).unwrap();
    let mut connected = 0;
    until("both ends are connected", || {
        for end in [&mut owner, &mut peer] {
            match end.worker.poll().unwrap() {
                Some(Event::Incoming(it)) => end.worker.accept(it, &end.connection, &[]).unwrap(),
                Some(Event::Connected(_)) => connected += 1,
                _ => {}
            }
        }
        connected == 2
    });
    [owner, peer]
}

#[test]
fn copies_loads_and_stores_of_the_lost_part_are_errors() {
    let (_file, mapped) = truncated(&soft());
    mapped.write_at(LEFT - 100, &[7; 100]).unwrap();
    assert_eq!(mapped.load_u8(LEFT - 1).unwrap(), 7);
    for error in [
        mapped.read_at(LEFT - 50, &mut [0; 100]).unwrap_err(),
        mapped.write_at(LEFT - 50, &[0; 100]).unwrap_err(),
        mapped.load_u8(LEFT).unwrap_err(),
        mapped.load_u64(LEFT).unwrap_err(),
        mapped.store_u32(LEFT, 1).unwrap_err(),
    ] {
        assert!(error.to_string().contains("truncated"), "{error}");
    }
}

#[test]
fn a_request_that_reaches_the_lost_part_fails_its_connection() {
    let device = soft();
    let pool = Pool::new(device.domain()).unwrap();
    let (_file, mapped) = truncated(&device);
    let ranges = [LEFT..LEFT + 8, LEFT - 500..LEFT + 500, LEFT - 100_000..LEFT + 100_000];
    for crc in [false, true] {
        for range in &ranges {
            for verb in ["read", "write", "atomic", "send", "receive"] {
                let [mut owner, mut peer] = connect(&device, crc);
                let lost = mapped.slice(range.clone()).unwrap();
                let buffer = pool.take_zeroed(lost.len()).unwrap();
                match verb {
                    "read" => peer.post(Request::read(buffer, lost.remote())),
                    "write" => peer.post(Request::write(buffer, lost.remote())),
                    "atomic" if lost.len() > 8 => continue,
                    "atomic" => peer.post(Request::fetch_add(buffer, lost.remote(), 1)),
                    "send" => {
                        peer.worker.receive(&peer.connection, buffer, 0).unwrap();
                        owner.worker.post(&owner.connection, Request::send(&lost)).unwrap();
                    }
                    _ => {
                        owner.worker.receive(&owner.connection, &lost, 0).unwrap();
                        peer.post(Request::send(buffer));
                    }
                }
                let mut cause = None;
                until(&format!("a {verb} of {range:?} has failed"), || {
                    if let Some(Event::Completed(done)) = peer.worker.poll().unwrap() {
                        // A write or a send completes once the kernel has it. Nothing else may.
                        assert!(done.result().is_err() || matches!(verb, "write" | "receive"));
                    }
                    if let Some(Event::Closed(_, error)) = owner.worker.poll().unwrap() {
                        cause = Some(error);
                    }
                    cause.is_some()
                });
                let cause = cause.unwrap();
                assert_ne!(cause.kind(), ErrorKind::TimedOut);
                assert!(cause.to_string().contains("cannot reach registered memory"), "{cause}");
            }
        }
    }
}
