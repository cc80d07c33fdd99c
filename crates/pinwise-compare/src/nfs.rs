//! Writes a file of an NFSv3 server to standard output, by the library on `soft`, as `nfs-cat` does.
//!
//! ```text
//! nfs ADDRESS PATH blocking|async
//! ```

use std::{
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
};

use pinwise::Device;
use pinwise_nfs::{Client, ClientConfig, Version};

use crate::{Result, USAGE, block_on};

pub(crate) fn run(words: &[&str]) -> Result {
    let [address, path, style] = *words else { return Err(USAGE.into()) };
    let device = Device::open("soft")?;
    let config = ClientConfig::new().version(Version::V3);
    // `Stdout` would search the bytes for the ends of lines.
    let mut out = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    if style == "async" {
        return block_on(async {
            let client = Client::connect_async(&device, address.parse()?, config).await?;
            let mut reader = client.open_async(path).await?;
            while let Some(bytes) = reader.read_async().await? {
                out.write_all(bytes)?;
            }
            Ok(())
        });
    }
    let client = Client::connect(&device, address.parse()?, config)?;
    let mut reader = client.open(path)?;
    while let Some(bytes) = reader.read()? {
        out.write_all(bytes)?;
    }
    Ok(())
}
