//! Serves a file as a disk, and writes and reads it.

use std::{error::Error, sync::Arc};

use pinwise::Device;
use pinwise_rnbd::{Disk, Exports, FileBackend, Mode};
use pinwise_rtrs::{Client, ClientConfig, Server, ServerConfig};

fn main() -> Result<(), Box<dyn Error>> {
    let image = tempfile::NamedTempFile::new()?;
    image.as_file().set_len(16 << 20)?;
    let device = Device::open("soft")?;
    let mut exports = Exports::new();
    exports.add("scratch", Arc::new(FileBackend::open(image.path())?), 4)?;
    let config = ServerConfig::new().max_sessions(1).queue_depth(16);
    let server = Server::start(&device, "127.0.0.1:0", config, exports)?;

    let session = Client::connect(&device, server.local_addr(), ClientConfig::new())?;
    let disk = Disk::open(session, "scratch", Mode::ReadWrite)?;
    let mut back = vec![0; 1 << 20];
    disk.write_at(4096, &vec![7; 1 << 20])?;
    disk.flush()?;
    disk.read_at(4096, &mut back)?;
    assert!(back.iter().all(|&byte| byte == 7));
    Ok(disk.close()?)
}
