//! Drives the real program, on `soft`.

mod addresses;
mod block;
mod consumers;
mod devices;
mod docs;
mod failures;
mod fake_mlx5;
mod flags;
mod gpu;
mod harness;
mod interruption;
mod manual;
mod names;
mod nfs;
mod observing;
mod operating;
mod rds;
mod reporting;
mod rpc;
mod runs;
mod self_test;
mod servers;
mod serving;
mod soak;
mod transfer;
mod validation;
