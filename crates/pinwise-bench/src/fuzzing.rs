//! What the fuzz target checks of perftest's handshake. It stops short of dialling what a key names.

use std::{net::TcpStream, sync::LazyLock};

use pinwise::{Device, Result};

use crate::{
    Bandwidth, Bench, Key, Options, Role, Settings,
    control::Control,
    handshake,
    request::Request,
    wire::{self, KeyForm, PeerSettings},
};

/// Whatever parses is written as it was read, and is safe to print and to compute with.
pub fn records(bytes: &[u8]) {
    for form in [KeyForm::Text, KeyForm::TextWithGid, KeyForm::Binary, KeyForm::LongBinary] {
        // The bytes as they are, and as changes to a good record.
        let mut changed = Key::default().emit(form);
        for &[at, byte] in bytes.as_chunks().0 {
            if let Some(old) = changed.get_mut(usize::from(at)) {
                *old = byte;
            }
        }
        for key in [bytes, &changed].into_iter().flat_map(|bytes| Key::parse(bytes, form)) {
            assert!(key.qp_number < 1 << 24 && key.psn < 1 << 24);
            assert_eq!(Key::parse(&key.emit(form), form).unwrap(), key);
        }
    }
    for (name, value) in PeerSettings::parse(bytes).0 {
        assert!(!(name + &value).contains(char::is_control));
    }
    assert!(!wire::parse_refusal(bytes).to_string().contains(char::is_control));
    request(bytes);
    let words = bytes.as_chunks().0.iter().take(9).map(|word| u64::from_be_bytes(*word));
    if let Some(row) = Bandwidth::from_words(&Vec::from_iter(words)) {
        let peak = row.peak_bytes_per_second.unwrap_or(0.0);
        let figures = [row.seconds, row.bytes_per_second, row.messages_per_second, peak];
        for figure in row.ports.iter().flatten().map(|port| port.bytes_per_second).chain(figures) {
            assert!(figure.is_finite() && figure >= 0.0, "{row:?}");
        }
    }
}

/// A request is refused in plain text, or gives settings that name nothing of the server's own.
fn request(bytes: &[u8]) {
    const NAMES: [&str; 12] = [
        "size",
        "iterations",
        "seconds",
        "margin",
        "queue_pairs",
        "threads",
        "tx_depth",
        "rx_depth",
        "post_list",
        "burst",
        "rate_limit",
        "latency_gap",
    ];
    // Each three bytes give one option a number of any magnitude.
    let numbers = bytes.as_chunks().0.iter().take(6).map(|&[name, digits, shift]| {
        format!(
            "\"{}\":{}",
            NAMES[usize::from(name) % NAMES.len()],
            u64::from(digits) << (shift % 57)
        )
    });
    let numbers = format!("{{{}}}", Vec::from_iter(numbers).join(","));
    // The bytes as they are, and as the options of a good request.
    let head =
        br#"..{"test":"send-bw","device":"","is_routed":true,"forces_ethernet":false,"options":"#;
    for bytes in [bytes, &[head, bytes, b"}"].concat(), &[head, numbers.as_bytes(), b"}"].concat()]
    {
        assert!(Request::bytes_missing(bytes) <= crate::request::MAX_REQUEST);
        match Request::parse(bytes).and_then(|request| request.settings()) {
            Ok(settings) => {
                assert!(settings.map_file.is_none() && settings.payload_file.is_none());
                assert!(settings.counters.is_empty() && settings.cores.is_empty());
                assert!(settings.connect_timeout() <= settings.peer_timeout());
            }
            Err(error) => assert!(!error.to_string().contains(char::is_control)),
        }
    }
}

/// Runs the handshake with the peer on `stream`, in the role and the test that `choice` picks.
pub fn handshake(stream: TcpStream, choice: u8) -> Result<()> {
    static BENCHES: LazyLock<[Bench; 2]> = LazyLock::new(|| {
        ["write-bw", "send-lat"].map(|test| {
            let settings = Settings::new(test.parse().unwrap(), &Options::default()).unwrap();
            Bench::new(Device::open("soft").unwrap(), settings).unwrap()
        })
    });
    let bench = &BENCHES[usize::from(choice & 1)];
    let role = if choice & 2 == 0 { Role::Server } else { Role::Client };
    let mut control = Control::over_tcp(bench.monitor(), stream, role).unwrap();
    let handshake = handshake::exchange(bench, &mut control)?;
    assert!(handshake.page <= 256 << 10 && handshake.line <= 1024 && handshake.mtu <= bench.mtu());
    handshake.settle(bench, &mut control).map(drop)
}
