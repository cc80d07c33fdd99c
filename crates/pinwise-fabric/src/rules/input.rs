//! What the rules are told, and the rounds that they ask for.

use serde::{Deserialize, Serialize};

/// One process of the test. Its rank is its index in the list of hosts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    /// Its name for people. It is empty if the rank never came and the launcher does not name it.
    pub name: String,
    /// Equal for ranks that share a kernel and a network namespace, and so share their cards.
    pub machine: u64,
    /// The ports that it would test, those that are down too, in the same order on every host.
    pub cards: Vec<Card>,
}

/// One port of a card.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Card {
    /// Its name, such as `mlx5_0`, which no other card of the host has. Cards of one name form a rail.
    pub device: String,
    /// Its link layer, such as `InfiniBand` or `RoCE`. Only links of one kind are compared.
    pub kind: String,
    /// The rate that the port has negotiated, if that means anything for the device.
    pub bits_per_second: Option<u64>,
    /// Why it cannot be used, such as "the port is down".
    pub down: Option<String>,
}

/// What the user may choose.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// Test all pairs, however many hosts there are.
    pub all_pairs: bool,
    /// A link below this is slow, whatever its like do.
    pub min_bytes_per_second: Option<f64>,
    /// A link above this has a high latency, whatever its like do.
    pub max_latency_us: Option<f64>,
}

/// Pairs that run at the same time. No rank is in two of them.
#[derive(Clone, Debug, PartialEq)]
pub struct Round {
    /// Whether it tests suspects again. Such a round decides, so it should measure for longer.
    pub retest: bool,
    /// At least one.
    pub pairs: Vec<Pair>,
}

/// Two ranks, which test each of `links` in both directions, one direction at a time.
#[derive(Clone, Debug, PartialEq)]
pub struct Pair {
    /// The two ranks.
    pub ranks: [u32; 2],
    /// For each link, the index in [`Host::cards`] at each of the two ranks. At least one.
    pub links: Vec<[u16; 2]>,
}

/// What came of one direction of one link.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    /// The bytes arrived, and were right.
    Passed {
        /// The bandwidth.
        bytes_per_second: f64,
        /// Half the median round trip of a small message.
        latency_us: f64,
    },
    /// Bytes arrived that were not sent.
    WrongBytes,
    /// Small messages passed, and large ones did not.
    LargeLost,
    /// No connection came about, or not even small messages passed. It holds the error's text.
    Unreachable(String),
}

/// How a rank left the test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    /// It never joined.
    Absent,
    /// Its connection to the leader ended.
    Died,
    /// It stopped answering the leader.
    Hung,
    /// It said that it cannot go on, as when it has no memory to register.
    Failed,
}

/// How far the test is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The rounds that have been given out.
    pub round: u32,
    /// The rounds that are known to be needed. It grows when suspects are found.
    pub rounds: u32,
    /// Whether suspects are being tested again.
    pub retesting: bool,
}
