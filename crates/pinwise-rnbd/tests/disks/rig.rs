//! A server with one disk in memory.

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::{Arc, Mutex, RwLock},
};

use pinwise::{Budget, Error, Exposed, Frozen, Result};
use pinwise_rnbd::{Backend, Disk, Exports, Mode};
use pinwise_rtrs::{Client, ClientConfig, Server, ServerConfig};
use pinwise_testing::device;
pub(crate) use pinwise_testing::{PATIENCE, lasting_port, until};

pub(crate) const SIZE: u64 = 4 << 20;

pub(crate) fn errno<T: std::fmt::Debug>(result: Result<T>) -> i32 {
    let error = result.unwrap_err();
    error.raw_os_error().unwrap_or_else(|| panic!("{error}"))
}

/// It keeps whole writes by their offsets, which is all that these tests read.
#[derive(Default)]
pub(crate) struct Memory {
    pub(crate) blocks: Mutex<HashMap<u64, Vec<u8>>>,
    /// Every call that has begun, with its offset, and a write's first word.
    pub(crate) calls: Mutex<Vec<(&'static str, u64, u64)>>,
    /// Calls wait while one of these is locked for writing.
    pub(crate) writes: RwLock<()>,
    pub(crate) syncs: RwLock<()>,
    /// The call that fails, and its errno.
    pub(crate) failing: Mutex<Option<(&'static str, i32)>>,
}

impl Memory {
    fn call(&self, name: &'static str, offset: u64, word: u64) -> Result<()> {
        self.calls.lock().unwrap().push((name, offset, word));
        let failing = self.failing.lock().unwrap().filter(|(which, _)| *which == name);
        failing
            .map_or(Ok(()), |(_, errno)| Err(Error::os(name, io::Error::from_raw_os_error(errno))))
    }

    pub(crate) fn count(&self, name: &str) -> usize {
        self.calls.lock().unwrap().iter().filter(|call| call.0 == name).count()
    }
}

impl Backend for Memory {
    fn size(&self) -> u64 {
        SIZE
    }

    fn read(&self, offset: u64, into: &Exposed) -> Result<()> {
        self.call("read", offset, 0)?;
        into.write_at(0, &self.blocks.lock().unwrap()[&offset])
    }

    fn write(&self, offset: u64, from: &Exposed) -> Result<()> {
        self.call("write", offset, from.load_u64(0)?)?;
        let _turn = self.writes.read().unwrap();
        let mut bytes = vec![0; from.len()];
        from.read_at(0, &mut bytes)?;
        self.blocks.lock().unwrap().insert(offset, bytes);
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        let result = self.call("sync", 0, 0);
        drop(self.syncs.read());
        result
    }

    fn write_zeroes(&self, offset: u64, len: u64) -> Result<()> {
        self.call("zero", offset, len)
    }
}

/// [`Exports::add`] or [`Exports::add_write_back`].
pub(crate) type Add = fn(&mut Exports, &str, Arc<dyn Backend>, usize) -> Result<()>;

pub(crate) fn serve_on(
    address: SocketAddr,
    add: Add,
    backend: Arc<dyn Backend>,
    config: ServerConfig,
) -> Server {
    let mut exports = Exports::new();
    add(&mut exports, "disk", backend, 4).unwrap();
    let device = device().charged_to(&Budget::new(128 << 20).owner("server"));
    Server::start(&device, address, config, exports).unwrap()
}

pub(crate) fn serve(backend: Arc<dyn Backend>, config: ServerConfig) -> Server {
    serve_on(lasting_port(), Exports::add, backend, config)
}

pub(crate) fn in_memory(config: ServerConfig) -> (Server, Arc<Memory>) {
    let memory = Arc::<Memory>::default();
    (serve(memory.clone(), config), memory)
}

pub(crate) fn in_memory_with_write_back(config: ServerConfig) -> (Server, Arc<Memory>) {
    let memory = Arc::<Memory>::default();
    (serve_on(lasting_port(), Exports::add_write_back, memory.clone(), config), memory)
}

pub(crate) fn open_with(paths: &[SocketAddr], config: ClientConfig, mode: Mode) -> Result<Disk> {
    let session = Client::connect(device(), paths[0], config)?;
    paths[1..].iter().try_for_each(|&path| session.add_path(path).map(drop))?;
    Disk::open(session, "disk", mode)
}

pub(crate) fn open(server: &Server, mode: Mode) -> Result<Disk> {
    open_with(server.local_addrs(), ClientConfig::new(), mode)
}

/// A block of this word over and over.
pub(crate) fn block(disk: &Disk, word: u64, len: usize) -> Frozen {
    let mut buffer = disk.session().pool().take(len).unwrap();
    buffer.extend_from(&word.to_ne_bytes().repeat(len / 8)).unwrap();
    buffer.freeze()
}
