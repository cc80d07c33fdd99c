//! The engine's promise on real devices: once a lease or a transfer has ended, no byte of its memory
//! moves, whatever the peer does. The peer is another process, which is stopped, delayed or cut off in
//! mid-transfer and then resumed.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `PINWISE_TEST_DEVICE`, `PINWISE_TEST_ADDRESS` | The device and its address, in place of `soft` on loopback |
//! | `PINWISE_TEST_REVOCATIONS` | How many must fall in mid-transfer |
//! | `PINWISE_TEST_PEER` | Where `peer::serve` listens on another host, in place of a child |
//! | `PINWISE_TEST_LISTEN`, `PINWISE_TEST_LINK` | For that peer: where it listens, and the link that it disturbs |

mod crowd;
mod leases;
mod link;
mod peer;
mod reads;
mod rig;
