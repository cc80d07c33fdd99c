//! What the program's tools read: perftest's records and opening, a request to `bench serve`, and another process's answer to `stat`.

#![no_main]

use std::{
    io::Write,
    net::{Shutdown, TcpListener, TcpStream},
    sync::{LazyLock, Mutex},
};

use pinwise_fuzz::{Input, assert_printable, loopback};
use pinwise_ops::{channel, stat};
use serde_json::{Value, json};

static LISTENER: LazyLock<TcpListener> = LazyLock::new(|| TcpListener::bind(loopback()).unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    pinwise_bench::fuzzing::records(bytes);
    let mut input = Input::new(bytes);
    match input.byte() % 3 {
        0 => {}
        1 => perftest(&mut input),
        _ => ledger(&mut input),
    }
});

/// A peer that says `bytes` and no more.
fn say(mut peer: TcpStream, bytes: &[u8]) -> TcpStream {
    peer.write_all(bytes).and_then(|()| peer.shutdown(Shutdown::Write)).unwrap();
    peer
}

fn perftest(input: &mut Input) {
    let version: &[u8] = input.pick(&[
        b"6.06\0pinwise\0\0\0\0",
        b"6.06\0pinwise\0\x01\0\0",
        b"6.06\0pinwise\0\x03\0\0",
        b"6.28\0\0\0\0\0\0\0\0\0\0\0\0",
        b"5.60\0\0\0\0\0\0\0\0\0\0\0\0",
    ]);
    let work = [(); 8].map(|()| input.or(1).to_string()).join(" ");
    let mut rest = [b"work=", work.as_bytes(), b"\n-q=", &input.bytes(), b"\nhost="].concat();
    rest.extend(input.bytes());
    rest.resize(input.pick(&[512, 320, 312]), 0);
    let mut bytes = [version, &4096u32.to_be_bytes(), &64u32.to_be_bytes(), b"5\0", &rest].concat();
    input.damage(&mut bytes);
    let _peer = say(TcpStream::connect(LISTENER.local_addr().unwrap()).unwrap(), &bytes);
    if let Err(error) =
        pinwise_bench::fuzzing::handshake(LISTENER.accept().unwrap().0, input.byte())
    {
        assert_printable(&format!("{error:#}"));
    }
}

fn text(input: &mut Input) -> String {
    String::from_utf8_lossy(&input.bytes()).into()
}

fn ledger(input: &mut Input) {
    static ANSWER: Mutex<Value> = Mutex::new(Value::Null);
    static OFFERED: LazyLock<()> = LazyLock::new(|| {
        channel::offer("stat", |(): ()| Ok(ANSWER.lock().unwrap().clone())).unwrap()
    });
    let holding = |input: &mut Input| {
        let [bytes, count] = [(); 2].map(|()| input.or(1));
        json!({ "name": text(input), "count": count, "cap_bytes": bytes, "charged_bytes": bytes,
            "reserve_bytes": count, "counters": { text(input): count } })
    };
    let mut answer = holding(input);
    answer["owners"] = (0..input.byte() % 4).map(|_| holding(input)).collect();
    let mut bytes = answer.to_string().into_bytes();
    input.damage(&mut bytes);
    *ANSWER.lock().unwrap() = serde_json::from_slice(&bytes).unwrap_or_default();
    *OFFERED;
    match stat::read(std::process::id()) {
        Ok(read) => {
            assert_printable(&read.to_string());
            let metrics = stat::prometheus(&[read]);
            assert_printable(&metrics);
            assert!(
                metrics.lines().all(|line| line.starts_with("# ") || line.starts_with("pinwise_"))
            );
        }
        Err(error) => assert_printable(&format!("{error:#}")),
    }
}
