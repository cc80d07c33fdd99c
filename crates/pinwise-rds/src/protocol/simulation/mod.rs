//! The state machine in virtual time, with no device.
//!
//! | Module | Job |
//! |---|---|
//! | `world` | Two ends, on a network that breaks connections and delays news of that |
//! | `schedules` | Tests of those two ends, on random schedules and on chosen ones |
//! | `played` | Tests of one end, whose peers the test plays |

#[cfg(test)]
mod played;
#[cfg(test)]
mod schedules;
mod world;

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use pinwise::{Device, Pool};
use pinwise_runtime::AdmissionConfig;

#[cfg(fuzzing)]
pub(super) use self::world::follow;
use super::{PortId, Protocol};
use crate::config::Limits;

const LIMITS: Limits = Limits {
    credits: None,
    has_rnr_retry: true,
    transient: false,
    least_offer: None,
    takes_offers: false,
    takes_long_fragments: false,
    send_buffer: 12_000,
    receive_buffer: 6000,
    unacknowledged: 11_000,
    window: 1 << 20,
    overrun: 20_000,
    connections: 8,
    resting_paths: 8,
    histories: 8,
    histories_per_host: 8,
    admission: AdmissionConfig::new(1 << 30, 1),
    peer_timeout: Duration::from_secs(10),
    linger: Duration::from_secs(10),
};
/// Messages to the first must all arrive. Those to the second may be cancelled.
const PORTS: [u16; 2] = [4000, 4001];

struct End {
    protocol: Protocol,
    ports: [PortId; 2],
    /// By destination port: the messages that it has sent, and the number that it expects.
    sent: [u32; 2],
    expected: [u32; 2],
}

fn address(side: usize, port: u16) -> SocketAddr {
    ([192, 0, 2, 1 + side as u8], port).into()
}

impl End {
    fn new(pool: &Pool, limits: Limits, side: usize, first_sequence: u64, seed: u64) -> Self {
        let mut protocol =
            Protocol::new(limits, [pool.clone(), pool.clone()], first_sequence, seed);
        let ports =
            PORTS.map(|port| protocol.bind(Instant::now(), address(side, port)).unwrap().id);
        Self { protocol, ports, sent: [0; 2], expected: [0; 2] }
    }
}

pub(super) fn pool() -> Pool {
    Pool::new(Device::open("soft").unwrap().domain()).unwrap()
}
