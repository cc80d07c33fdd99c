//! Tests every link of an RDMA fabric, and names the host, card or pair that is bad.

#![forbid(unsafe_code)]

pub mod output;
pub mod rules;
