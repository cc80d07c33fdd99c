//! MOUNT (RFC 1813, appendix I), which lists a server's exports and gives the handle of each.
//!
//! Its calls go over TCP and block, so each runs on a thread of its own.

use std::{net::SocketAddr, time::Duration};

use async_lock::OnceCell;
use pinwise::{Error, ErrorKind, Result};
use pinwise_rpc::{Auth, Decoder, Encode};
use rustix::io::Errno;

use super::tcp::{RPCBIND_PORT, Stream, find_port};
use crate::{
    operation::Handle,
    paths::{components, shown},
    status,
    waiting::on_thread,
};

const MOUNT: (u32, u32) = (100005, 3);
const MNT: u32 = 1;
const UMNT: u32 = 3;
const EXPORT: u32 = 5;
const MAX_PATH: usize = 1024;
const MAX_GROUP: usize = 255;
const AUTH_SYS: u32 = 1;
/// How many exports an error names.
const EXAMPLES: usize = 8;

#[derive(Clone)]
struct Service {
    address: SocketAddr,
    auth: Auth,
    timeout: Duration,
}

impl Service {
    fn connect(&self, reserved: bool) -> Result<Stream> {
        Stream::connect(self.address, MOUNT, self.auth.clone(), reserved, self.timeout)
    }

    fn mount(&self, path: &[u8]) -> Result<Handle> {
        let mut stream = self.connect(true)?;
        let mut arguments = Vec::new();
        arguments.opaque(path);
        let handle = stream.call(MNT, &arguments, mounted)?;
        // The server's list of mounts is only advice, and the handle outlives the entry. Leaving the list
        // now means that a client that is killed leaves nothing behind. So a failure harms nothing.
        let _ = stream.call(UMNT, &arguments, |_| Ok(()));
        Ok(handle)
    }
}

fn mounted(results: &mut Decoder<'_>) -> Result<Handle> {
    status::check(results.u32()?).map_err(|error| {
        if status::is(&error, Errno::ACCESS) {
            error.with_help(
                "the export must name this host and, unless this process is root, have the `insecure` \
                 option; version 4.1 needs no such option",
            )
        } else {
            error
        }
    })?;
    let handle = super::handle(results)?;
    let flavours = (0..results.u32()?).map(|_| results.u32()).collect::<Result<Vec<_>>>()?;
    if !flavours.is_empty() && flavours.iter().all(|&flavour| flavour > AUTH_SYS) {
        let message = "the export does not take AUTH_SYS, which is all that this client has";
        return Err(Error::new(ErrorKind::Unsupported, message).with_help("add `sec=sys` to it"));
    }
    Ok(handle)
}

struct Export {
    path: Vec<u8>,
    handle: OnceCell<Handle>,
}

fn exports(results: &mut Decoder<'_>) -> Result<Vec<Export>> {
    let mut exports = Vec::new();
    while results.bool()? {
        exports.push(Export { path: results.opaque(MAX_PATH)?.to_vec(), handle: OnceCell::new() });
        while results.bool()? {
            results.opaque(MAX_GROUP)?;
        }
    }
    Ok(exports)
}

/// A server's exports. Each is mounted when a path first needs it.
pub(crate) struct Exports {
    service: Service,
    exports: Vec<Export>,
}

impl Exports {
    /// Asks the host of `address`. It blocks.
    pub(crate) fn list(
        mut address: SocketAddr,
        port: Option<u16>,
        auth: Auth,
        timeout: Duration,
    ) -> Result<Self> {
        address.set_port(RPCBIND_PORT);
        let ask = || {
            let missing = || Error::new(ErrorKind::NotFound, "it has no version 3 over TCP");
            let port = find_port(address, MOUNT, timeout).and_then(|port| port.ok_or_else(missing));
            port.map_err(|error| {
                (error.context(format_args!("cannot find MOUNT through rpcbind at {address}")))
                    .with_help("use version 4.1, which needs neither, and which alone reaches a server on another host than its gateway; or, if MOUNT runs there, give MOUNT's port")
            })
        };
        address.set_port(port.map_or_else(ask, Ok)?);
        let service = Service { address, auth, timeout };
        let exports = (service.connect(false).and_then(|mut s| s.call(EXPORT, &[], exports)))
            .map_err(|error| error.context(format_args!("cannot list the exports at {address}")))?;
        Ok(Self { service, exports })
    }

    /// The longest export that `names` start with: how many of them it covers, and its handle.
    pub(crate) async fn root_of(&self, names: &[Vec<u8>]) -> Result<(usize, Handle)> {
        let matching = self.exports.iter().filter_map(|export| {
            let depth = components(&export.path).count();
            components(&export.path).eq(names.get(..depth)?).then_some((depth, export))
        });
        let (depth, export) =
            matching.max_by_key(|&(depth, _)| depth).ok_or_else(|| self.no_match())?;
        let mount = || {
            let service = self.service.clone();
            let path = export.path.clone();
            on_thread(move || service.mount(&path))
        };
        let handle = (export.handle.get_or_try_init(mount).await)
            .map_err(|e| e.context(format_args!("cannot mount {:?}", shown(&export.path))))?;
        Ok((depth, handle.clone()))
    }

    fn no_match(&self) -> Error {
        let paths: Vec<_> = self.exports.iter().take(EXAMPLES).map(|e| shown(&e.path)).collect();
        let help = match self.exports.len().saturating_sub(EXAMPLES) {
            0 => format!("the server exports {paths:?}"),
            more => format!("the server exports {paths:?} and {more} more"),
        };
        Error::os("no export holds the path", Errno::NOENT).with_help(help)
    }
}
