//! What the cases are written with: the device under test, two ends on it, and their memory.

mod end;
#[allow(unsafe_code)]
mod memory;
mod rig;

use std::{
    env,
    fmt::Debug,
    net::{IpAddr, SocketAddr},
    sync::{Arc, LazyLock},
    time::Duration,
};

pub(crate) use end::{End, Work};
pub(crate) use memory::{Memory, Span, export_as_dma_buf, socket_marks};
use pinwise_base::ByteSize;
pub(crate) use pinwise_testing::pattern;
pub(crate) use pinwise_verbs::*;
pub(crate) use rig::{A, B, Rig, Side};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

/// The longest wait for anything; generous, for emulated and loaded machines.
pub(crate) const PATIENCE: Duration = Duration::from_secs(20);

fn setting(name: &str, default: &str) -> String {
    env::var(name).unwrap_or_else(|_| default.into())
}

pub(crate) fn device_name() -> String {
    setting("PINWISE_TEST_DEVICE", "soft")
}

pub(crate) fn device() -> &'static dyn Device {
    static DEVICE: LazyLock<Result<Arc<dyn Device>>> = LazyLock::new(|| match &*device_name() {
        "soft" => pinwise_iwarp::open(),
        name => pinwise_ibverbs::open(name),
    });
    &**DEVICE.as_ref().expect("PINWISE_TEST_DEVICE must name a device")
}

pub(crate) fn capabilities() -> &'static Capabilities {
    device().capabilities()
}

pub(crate) fn has(features: Features) -> bool {
    capabilities().features.contains(features)
}

/// Whether sends and writes are acknowledged, so that the peer's refusal is their status. On iWARP
/// they may have completed by then.
pub(crate) fn is_infiniband() -> bool {
    device().info().transport == Transport::InfiniBand
}

pub(crate) fn ipv4() -> IpAddr {
    setting("PINWISE_TEST_ADDRESS", "127.0.0.1").parse().expect("PINWISE_TEST_ADDRESS")
}

pub(crate) fn ipv6() -> IpAddr {
    setting("PINWISE_TEST_ADDRESS6", "::1").parse().expect("PINWISE_TEST_ADDRESS6")
}

pub(crate) fn any_port() -> SocketAddr {
    (ipv4(), 0).into()
}

/// The default options, with timeouts that a stalled processor does not reach.
pub(crate) fn options() -> ConnectOptions {
    ConnectOptions {
        ack_timeout: is_infiniband().then_some(18),
        connect_timeout: PATIENCE,
        peer_timeout: 3 * PATIENCE,
        ..ConnectOptions::default()
    }
}

#[track_caller]
pub(crate) fn assert_bytes(actual: &[u8], expected: &[u8]) {
    assert_eq!(actual.len(), expected.len(), "the lengths differ");
    if actual != expected {
        let at = actual.iter().zip(expected).position(|(a, e)| a != e).unwrap();
        let len = actual.len();
        panic!("byte {at} of {len} is {:#04x}, not {:#04x}", actual[at], expected[at]);
    }
}

/// Private data arrives exactly on iWARP, and padded with zeros on InfiniBand and RoCE.
#[track_caller]
pub(crate) fn assert_private_data(actual: &[u8], sent: &[u8]) {
    let mut expected = sent.to_vec();
    if is_infiniband() {
        expected.resize(actual.len().max(sent.len()), 0);
    }
    assert_bytes(actual, &expected);
}

#[track_caller]
pub(crate) fn assert_kind(error: &Error, kind: ErrorKind) {
    assert_eq!(error.kind(), kind, "{error:#}");
}

#[track_caller]
pub(crate) fn assert_names_limit<T: Debug>(result: Result<T>, limit: impl Into<u64>) {
    let error = result.unwrap_err();
    let limit = limit.into();
    let text = format!("{error:#}");
    let named = text.contains(&limit.to_string()) || text.contains(&ByteSize(limit).to_string());
    assert!(named, "the limit of {limit} is not in: {text}");
}
