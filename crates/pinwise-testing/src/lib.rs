//! What the tests of pinwise's crates share. It is not published.

pub mod faulty;
pub mod heap;
pub mod locked;
pub mod log;
pub mod restricted;
pub mod shm;
pub mod users;
mod wrapper;

use std::{
    env,
    net::{IpAddr, SocketAddr},
    sync::atomic::{AtomicU8, Ordering},
    thread,
    time::{Duration, Instant},
};

use pinwise::Device;

/// How long a test waits for what should come at once, even in an emulator on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Waits until something `holds`.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// The software device, with the [restriction](restricted) that `PINWISE_TEST_PROFILE` names.
pub fn soft() -> Device {
    restricted::open("soft")
}

/// The device that `PINWISE_TEST_DEVICE` names, or else `soft`, with that restriction.
pub fn device() -> Device {
    restricted::open(&device_name())
}

fn device_name() -> String {
    env::var("PINWISE_TEST_DEVICE").unwrap_or_else(|_| Device::SOFT.into())
}

/// Port 0 of `PINWISE_TEST_ADDRESS`, or else of loopback.
pub fn any_port() -> SocketAddr {
    let ip = env::var("PINWISE_TEST_ADDRESS").unwrap_or_else(|_| "127.0.0.1".into());
    SocketAddr::new(ip.parse().unwrap(), 0)
}

/// As [`any_port`], for a server that may stop and listen there again. On 127.0.0.1, another socket could
/// take its port meanwhile.
pub fn lasting_port() -> SocketAddr {
    // A card has only its own addresses.
    let is_named = ["PINWISE_TEST_DEVICE", "PINWISE_TEST_ADDRESS"].map(env::var_os) != [None, None];
    if is_named { any_port() } else { SocketAddr::new(own_host(), 0) }
}

/// A loopback address that no other test has, in this process or another. With
/// `PINWISE_TEST_HOSTS`, which lists a card's addresses, it is the next of those.
pub fn own_host() -> IpAddr {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    if let Ok(hosts) = env::var("PINWISE_TEST_HOSTS") {
        let taken = usize::from(NEXT.fetch_add(1, Ordering::Relaxed)) - 1;
        return hosts.split(' ').nth(taken).expect("there are enough hosts").parse().unwrap();
    }
    let [.., high, low] = std::process::id().to_be_bytes();
    [127, high | 128, low, NEXT.fetch_add(1, Ordering::Relaxed)].into()
}

/// Bytes that differ by `seed`, so that a misplaced piece shows. A shorter pattern is the start of
/// a longer one. They repeat at a prime period, as copying is quick even in an emulated debug
/// build.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    const PERIOD: usize = 70_001;
    let mut bytes = Vec::new();
    let mut state = (seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    while bytes.len() < len.min(PERIOD) {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&(state | 1).to_le_bytes());
    }
    bytes.truncate(PERIOD);
    let mut bytes = bytes.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}
