//! What the cases are written with: the device under test, two ends on it, and their memory.

mod end;
#[allow(unsafe_code)]
mod memory;
mod rig;

use std::{
    fmt::Debug,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

pub(crate) use end::{End, Work};
pub(crate) use memory::{Memory, Span, export_as_dma_buf, socket_marks};
use pinwise_base::ByteSize;
pub(crate) use pinwise_verbs::*;
pub(crate) use rig::{A, B, Rig, Side};

pub(crate) use crate::subject::installed as subject;

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

pub(crate) fn device() -> &'static dyn Device {
    &*subject().device
}

pub(crate) fn port() -> Port {
    device().port(subject().port).unwrap()
}

pub(crate) fn gids() -> Vec<GidEntry> {
    device().gids(subject().port).unwrap()
}

/// Bytes that differ by `seed`, so that a misplaced piece shows. A shorter pattern is the start of
/// a longer one. They repeat at a prime period, as copying is quick even in an emulated debug build.
pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    const PERIOD: usize = 70_001;
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let words = 0..len.min(PERIOD).div_ceil(8);
    // The first byte is never 0, which fresh memory holds.
    let mut bytes = words.map(|_| (random.u64(..) | 1).to_le_bytes()).collect::<Vec<_>>().concat();
    bytes.truncate(PERIOD);
    let mut bytes = bytes.repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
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
    subject().ipv4.expect("the case needs an IPv4 address")
}

pub(crate) fn ipv6() -> IpAddr {
    subject().ipv6.expect("the case needs an IPv6 address")
}

pub(crate) fn any_port() -> SocketAddr {
    (subject().address().expect("the case needs an address"), 0).into()
}

/// The default options, with timeouts that a stalled processor does not reach.
pub(crate) fn options() -> ConnectOptions {
    ConnectOptions {
        ack_timeout: is_infiniband().then_some(18),
        connect_timeout: subject().patience,
        peer_timeout: 3 * subject().patience,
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
