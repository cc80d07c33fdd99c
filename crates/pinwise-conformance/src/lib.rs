//! One test suite for every pinwise provider: the cases of `pinwise-suite`, as tests.
//!
//! `cargo test -p pinwise-conformance` runs it. Both ends of every connection are on one device:
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `PINWISE_TEST_DEVICE` | The device | `soft` |
//! | `PINWISE_TEST_ADDRESS` | A local IPv4 address of its first port | `127.0.0.1` |
//! | `PINWISE_TEST_ADDRESS6` | A local IPv6 address of that port | `::1` |
//! | `PINWISE_TEST_LINK` | Its network interface. Adds a case that takes it down and up | |
//!
//! A case is skipped only if the device lacks a feature that it needs, and the output names the
//! feature. For `soft`, rxe, siw and the fake mlx5, `tests/conformance/skips/` pins those cases.
//! `tests/conformance/faults.rs` lists the promises that rxe and siw themselves break.

pub mod null;
