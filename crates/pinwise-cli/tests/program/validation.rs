//! `--data_validation`, with a relay on loopback that damages one byte.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
};

use pinwise_bench::{Test, Verb};

use crate::harness::{client, local, rows, server};

/// Copies an iWARP stream, but for one bit near the end of its twentieth frame.
fn copy_damaged(mut from: &TcpStream, mut to: &TcpStream) -> io::Result<u64> {
    let mut pass = |len: usize, damaged: Option<usize>| -> io::Result<usize> {
        let mut bytes = vec![0; len];
        from.read_exact(&mut bytes)?;
        damaged.inspect(|&at| bytes[at] ^= 1);
        to.write_all(&bytes)?;
        Ok(bytes.last_chunk().map_or(0, |last| u16::from_be_bytes(*last).into()))
    };
    let private_data = pass(20, None)?;
    pass(private_data, None)?;
    let mut frames = 0;
    while frames < 20 {
        let len = pass(2, None)?;
        // A read request (46 bytes) or a credit (18) carries no payload under test.
        let counts = len > 18 && len != 46;
        frames += usize::from(counts);
        pass((len + 2).next_multiple_of(4) + 2, (frames == 20).then(|| len - 2))?;
    }
    io::copy(&mut from, &mut to)
}

/// Relays the control connection of `-R` as it is, then damages the data connection one way.
fn relay(server: u16, towards_server: bool) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for (near, is_data) in listener.incoming().flatten().zip([false, true]) {
            let far = TcpStream::connect(("127.0.0.1", server)).unwrap();
            for (from, to, damage) in
                [(&near, &far, towards_server), (&far, &near, !towards_server)]
            {
                let from = from.try_clone().unwrap();
                let to = to.try_clone().unwrap();
                to.set_nodelay(true).unwrap();
                thread::spawn(move || {
                    let _ = if is_data && damage {
                        copy_damaged(&from, &to)
                    } else {
                        io::copy(&mut &from, &mut &to)
                    };
                    to.shutdown(Shutdown::Write)
                });
            }
        }
    });
    port
}

fn size(test: Test) -> u32 {
    if test.verb == Verb::Atomic { 8 } else { 333 }
}

#[test]
fn sound_runs_pass() {
    for test in Test::all() {
        let table = local(&format!("{test} -n 300 -s {} --data_validation", size(test))).succeeds();
        assert!(table.contains("Data validation : ON") && rows(&table).len() == 1, "{table}");
    }
    for test in ["write-bw", "read-bw", "send-bw", "atomic-bw"] {
        local(&format!("{test} -n 60 -q 2 -t 9 -l 3 --data_validation")).succeeds();
    }
    for test in ["write-bw", "read-bw", "send-bw", "write-lat"] {
        local(&format!("{test} -a -n 5 -t 2 --data_validation")).succeeds();
    }
}

#[test]
fn one_damaged_bit_fails_every_test() {
    for test in Test::all() {
        let line = format!("{test} -R -n 100 -s {} --data_validation", size(test));
        let (server, port) = server(&line);
        let client = client(&line, relay(port, !test.verb.fetches()));
        let checker = if test.verb == Verb::Send || test.is_ping_pong() { server } else { client };
        checker.fails(&["data validation failed", "message 19 "]);
    }
}

#[test]
fn only_validation_or_a_crc_notices_the_damage() {
    let line = "write-bw -R -n 100 -s 333";
    let (first, port) = server(line);
    client(line, relay(port, true)).succeeds();
    first.succeeds();

    let (second, port) = server(line);
    let client = client(&format!("{line} --crc"), relay(port, true));
    assert!((client.fails(&[]) + &second.fails(&[])).contains("CRC"));
}
