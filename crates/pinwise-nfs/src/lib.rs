//! An NFS client over RDMA, and a gateway to NFS servers that have only TCP.
//!
//! A [`Client`] speaks NFSv3 or NFSv4.1, and needs no mount and no root.
//!
//! ```no_run
//! use std::io::Cursor;
//!
//! use pinwise_nfs::{Client, ClientConfig, Endpoint, PORT};
//!
//! # fn main() -> pinwise::Result<()> {
//! let server = ([127, 0, 0, 1], PORT).into();
//! let client = Client::connect(Endpoint::new()?, server, ClientConfig::new())?;
//! client.put("/export/greeting", Cursor::new("hello"), 0o644)?;
//! client.get("/export/greeting", "copy")?;
//! let mut reader = client.open("/export/greeting")?;
//! while let Some(bytes) = reader.read()? {
//!     println!("{} bytes", bytes.len());
//! }
//! client.close()
//! # }
//! ```

#![forbid(unsafe_code)]

mod acl;
mod attributes;
mod blocking;
mod client;
mod config;
mod connection;
mod directories;
mod gateway;
mod listing;
mod operation;
mod paths;
mod put;
mod reader;
mod rights;
mod second;
mod status;
mod tcp;
mod tree;
mod upload;
mod v3;
mod v4;
mod waiting;
mod window;

pub use attributes::{Attributes, Entry, Kind};
pub use client::Client;
pub use config::{ClientConfig, Version};
pub use gateway::GatewayConfig;
pub use pinwise_files::{Source, Target};
pub use pinwise_rpc::{ClientStats, Credentials, Endpoint, PORT};
pub use reader::Reader;
pub use tree::{TreeEvent, TreeOptions, TreeTotals};

const PROGRAM: u32 = 100_003;

/// For the targets in `fuzz/`.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::{gateway::fuzzing::*, v3::fuzzing::*};
}
