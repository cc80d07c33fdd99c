//! The program of `docs/tutorial.md`, which the build script takes from that page.

include!(concat!(env!("OUT_DIR"), "/tutorial.rs"));
