//! Reads the disk `disk` of an RNBD server on `soft` in order, one call at a time.
//!
//! ```text
//! disk ADDRESS SIZE blocking|async SECONDS    prints reads a second
//! ```

use std::net::SocketAddr;

use pinwise::Device;
use pinwise_rnbd::{Disk, Mode};
use pinwise_rtrs::{Client, ClientConfig};

use crate::{Result, USAGE, block_on, clock::Clock};

pub(crate) fn run(words: &[&str]) -> Result {
    let [address, size, style, seconds] = *words else { return Err(USAGE.into()) };
    let address: SocketAddr = address.parse()?;
    let session = Client::connect(&Device::open("soft")?, address, ClientConfig::new())?;
    let disk = Disk::open(session, "disk", Mode::ReadOnly)?;
    let mut bytes = vec![0; size.parse()?];
    let size = bytes.len() as u64;
    let mut offsets = (0..disk.info().size / size).map(|index| index * size).cycle();
    let mut clock = Clock::start(seconds)?;
    if style == "async" {
        block_on(async {
            while clock.tick() {
                disk.read_at_async(offsets.next().ok_or("the disk is too small")?, &mut bytes)
                    .await?;
            }
            Ok(())
        })?;
    } else {
        while clock.tick() {
            disk.read_at(offsets.next().ok_or("the disk is too small")?, &mut bytes)?;
        }
    }
    clock.report();
    Ok(disk.close()?)
}
