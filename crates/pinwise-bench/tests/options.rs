//! What the options do to a run on `soft`.

mod common;

use std::{
    fs,
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use common::{Seen, bench, pair, run, serving};
use pinwise_bench::{Options, RateUnit, Row};

#[test]
fn both_directions_are_validated_and_summed_on_every_thread() {
    for (test, managed) in
        [("write-bw", true), ("read-bw", false), ("send-bw", true), ("atomic-bw", false)]
    {
        for end in pair(test, |o| {
            o.bidirectional = true;
            o.validate = true;
            o.warm_up = true;
            o.connection_manager = managed;
            o.queue_pairs = Some(3);
            o.threads = Some(2);
            o.compare_swap = test == "atomic-bw";
            o.rx_depth = Some(30);
        }) {
            let row = end.bandwidth();
            let halves = end.bandwidth().directions.as_ref().unwrap();
            let count = if test == "send-bw" { 3 * (300 - 128) } else { 900 };
            assert_eq!([row.iterations, halves.remote.iterations], [count; 2], "{test}");
            assert_eq!(
                row.bytes_per_second,
                halves.local.bytes_per_second + halves.remote.bytes_per_second
            );
        }
    }
}

#[test]
fn every_way_of_receiving_takes_every_message() {
    let ways: [fn(&mut Options); 6] = [
        |o| {
            o.shared_receives = true;
            o.receive_list = Some(7);
        },
        |o| o.shared_receives = true,
        |o| {
            o.receive_list = Some(7);
            o.validate = true;
        },
        |o| {
            o.events = true;
            o.bidirectional = true;
        },
        |o| {
            o.reversed = true;
            o.managed_control = true;
        },
        |o| o.poll_batch = Some(2),
    ];
    for (way, test) in ways.into_iter().flat_map(|way| [(way, "send-bw"), (way, "write-bw")]) {
        for end in pair(test, |o| {
            o.queue_pairs = Some(2);
            o.rx_depth = Some(40);
            o.send_immediate = test == "send-bw";
            o.write_immediate = test == "write-bw";
            way(o);
        }) {
            let row = end.bandwidth();
            let setup = end.setup.as_ref().unwrap();
            assert_eq!(row.iterations, 600);
            assert!(row.largest_poll <= setup.settings.poll_batch.unwrap_or(256));
            let sends = setup.leads || setup.settings.bidirectional;
            assert_eq!(row.peak_bytes_per_second.is_some(), sends);
        }
    }
}

#[test]
fn a_stop_at_either_end_yields_what_was_measured() {
    for (test, both) in
        [("write-bw", false), ("send-bw", true), ("write-lat", false), ("send-lat", false)]
    {
        for stopped in 0..2 {
            let ends = [(); 2].map(|()| {
                bench(test, |o| {
                    o.all_sizes = true;
                    o.iterations = Some(1 << 32);
                    o.bidirectional = both;
                })
            });
            let watched = ends[1].monitor();
            let stopped = ends[stopped].monitor();
            let watcher = thread::spawn(move || {
                while watched.progress().is_none_or(|progress| progress.messages < 5) {
                    thread::sleep(Duration::from_millis(5));
                }
                stopped.stop();
            });
            for end in run(&ends[0], &ends[1]) {
                match &end.rows[..] {
                    [Row::Bandwidth(row)] => assert!(row.cut_short && row.iterations > 0),
                    [Row::Latency(row)] => assert!(row.cut_short && row.samples > 0),
                    rows => panic!("{test}: {rows:?}"),
                }
            }
            watcher.join().unwrap();
        }
    }
}

#[test]
fn a_sender_never_passes_the_rate_limit() {
    // 1000 messages of 8 bytes a second, in each unit.
    for (test, limit, unit, burst, warm_up) in [
        ("write-bw", 1000.0, RateUnit::Messages, 10, false),
        ("read-bw", 64e-6, RateUnit::Gigabits, 1000, true),
        ("send-bw", 8000.0 / f64::from(1 << 20), RateUnit::Mebibytes, 64, false),
    ] {
        let [_, client] = pair(test, |o| {
            o.rate_limit = Some(limit);
            o.rate_unit = unit;
            o.burst = Some(burst);
            o.iterations = Some(100);
            o.warm_up = warm_up;
        });
        assert!(client.bandwidth().messages_per_second <= 1000.0, "{:?}", client.bandwidth());
    }
}

#[test]
fn the_gap_and_the_warm_up_are_no_part_of_a_sample() {
    let [_, client] = pair("read-lat", |o| {
        o.iterations = Some(20);
        o.latency_gap = Some(10_000);
        o.warm_up = true;
        o.keep_samples = true;
    });
    let row = client.latency();
    assert_eq!((row.iterations, row.samples, row.samples_us.len()), (20, 17, 17));
    assert!(row.usage.cpu.elapsed_seconds - row.seconds >= 0.2);
}

#[test]
fn a_warm_up_is_no_part_of_either_ends_row() {
    for (test, depth, count) in [("send-bw", 40, 260), ("write-bw", 40, 260), ("send-bw", 300, 150)]
    {
        for end in pair(test, |o| {
            o.warm_up = true;
            o.tx_depth = Some(depth);
            o.queue_pairs = Some(2);
            o.write_immediate = test == "write-bw";
            o.validate = true;
        }) {
            assert_eq!(end.bandwidth().iterations, 2 * count, "{test}");
        }
    }
}

#[test]
fn a_payload_arrives_in_the_servers_mapped_file() {
    let folder = tempfile::tempdir().unwrap();
    let payload = folder.path().join("p");
    let mapped = folder.path().join("m");
    let page = pinwise::page_size();
    fs::write(&payload, "0x04030201,0x08070605\n").unwrap();
    fs::write(&mapped, vec![0xee; 3 * page]).unwrap();
    let server = bench("write-bw", |o| {
        o.map_file = Some(mapped.clone());
        o.map_offset = Some(page as u64);
    });
    run(&server, &bench("write-bw", |o| o.payload_file = Some(payload.clone())));
    let bytes = fs::read(&mapped).unwrap();
    assert_eq!(bytes[2 * page - 1..][..10], [0xee, 1, 2, 3, 4, 5, 6, 7, 8, 0xee]);
}

/// Copies a control connection, less the mark by which a version says that it is pinwise's.
fn copy_as_stock(mut from: &TcpStream, mut to: &TcpStream) {
    const MARKED: &[u8] = b"6.06\0pinwise";
    let mut bytes = [0; 4096];
    to.set_nodelay(true).unwrap();
    while let Ok(len @ 1..) = from.read(&mut bytes) {
        if let Some(at) = bytes[..len].windows(MARKED.len()).position(|it| it == MARKED) {
            bytes[at + 5..at + MARKED.len()].fill(0);
        }
        let _ = to.write_all(&bytes[..len]);
    }
    let _ = to.shutdown(Shutdown::Write);
}

/// Each end takes the other for stock perftest, so neither closes until it has waited in vain.
#[test]
fn stock_perftest_is_left_to_close_a_managed_control_connection() {
    let [server, client] = [(); 2].map(|()| bench("read-lat", |o| o.managed_control = true));
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let start = Instant::now();
    let relayed = relay.local_addr().unwrap();
    let (served, connected) = serving(&server, |address| {
        thread::spawn(move || {
            let near = relay.accept().unwrap().0;
            let far = TcpStream::connect(address).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| copy_as_stock(&near, &far));
                copy_as_stock(&far, &near);
            });
        });
        client.connect(&[relayed], &mut Seen::default())
    });
    connected.unwrap();
    assert_eq!(served.unwrap().setup.unwrap().peer_program, "perftest 6.06");
    assert!(start.elapsed() >= Duration::from_secs(2));
}

/// The opening of perftest 6.28's `ib_write_bw -s 8 -n 300 -q QUEUE_PAIRS`.
fn opening_of_6_28(len: usize, queue_pairs: u32) -> [Vec<u8>; 5] {
    let words = [0, 0, 2, 1, 0, 0, 1, 0, 0, 8, 0, 300, 0, queue_pairs, 5];
    let mut record = words.map(u32::to_be_bytes).concat();
    record.resize(len, 0);
    let version = [b"6.28".as_slice(), &[0; 12]].concat();
    [version, vec![0, 0, 16, 0], vec![0, 0, 0, 64], b"3\0".to_vec(), record]
}

fn take(stream: &mut TcpStream, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

#[test]
fn a_server_answers_6_28_at_its_length_and_names_what_differs() {
    for len in [312, 320] {
        let (served, answer) = serving(&bench("write-bw", |_| ()), |address| {
            let mut stream = TcpStream::connect(address).unwrap();
            let [.., answer] = opening_of_6_28(len, 2).map(|record| {
                stream.write_all(&record).unwrap();
                take(&mut stream, record.len())
            });
            assert_eq!(stream.read(&mut [0]).unwrap(), 0);
            answer
        });
        assert_eq!(answer[..80], opening_of_6_28(len, 1)[4][..80]);
        let error = served.err().unwrap().to_string();
        assert!(error.ends_with("the ends differ: -q is 1 here and 2 there"), "{error}");
    }
}

#[test]
fn a_client_of_6_28_sends_its_key_after_a_record_of_the_right_length() {
    for (len, short, words) in
        [(320, false, "closed"), (312, true, "closed"), (312, false, "312 bytes, not 320")]
    {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let server = thread::spawn(move || {
            let mut stream = listener.accept().unwrap().0;
            for record in opening_of_6_28(len, 1) {
                take(&mut stream, record.len());
                stream.write_all(&record).unwrap();
            }
            if words == "closed" {
                assert!(take(&mut stream, 108).ends_with(b":00000000:\0"));
            } else {
                take(&mut stream, 8);
            }
        });
        let client = bench("write-bw", |o| o.short_parameter_record = short);
        let error = client.connect(&[address], &mut Seen::default()).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
        server.join().unwrap();
    }
}
