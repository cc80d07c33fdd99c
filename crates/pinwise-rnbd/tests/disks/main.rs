//! RNBD on `soft`, over disks in memory that can stall and fail, and paths that can be cut.

mod calls;
mod copies;
mod durability;
mod failover;
mod linux;
mod profiles;
mod relay;
mod rig;
mod thin;
