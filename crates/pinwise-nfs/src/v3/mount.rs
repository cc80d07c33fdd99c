//! MOUNT (RFC 1813, appendix I), which lists a server's exports and gives the handle of each.
//!
//! Its calls go over TCP and block, so they run on threads of their own. The thread that lists the exports
//! waits a moment for the first to be mounted, which then needs no other thread or connection.

use std::{net::SocketAddr, sync::mpsc, time::Duration};

use async_channel::Sender;
use async_lock::OnceCell;
use pinwise::{Error, ErrorKind, Result};
use pinwise_rpc::{Auth, Decoder, Encode};
use rustix::io::Errno;

use super::tcp::{RPCBIND_PORT, Stream, find_port};
use crate::{
    operation::Handle,
    paths::{components, shown},
    status,
    waiting::{on_thread, on_thread_and_then},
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
/// How long the connection that has listed the exports stays open for a mount.
const LINGER: Duration = Duration::from_millis(100);

/// A path to mount, and where its handle goes.
type Order = (Vec<u8>, Sender<Result<Handle>>);

#[derive(Clone)]
struct Service {
    address: SocketAddr,
    auth: Auth,
    timeout: Duration,
}

impl Service {
    /// Finds MOUNT on the host of `address`.
    fn find(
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
        Ok(Self { address, auth, timeout })
    }

    fn connect(&self) -> Result<Stream> {
        Stream::connect(self.address, MOUNT, self.auth.clone(), true, self.timeout)
    }

    fn list(&self) -> Result<(Stream, Vec<Export>)> {
        let address = self.address;
        let failed =
            |error: Error| error.context(format_args!("cannot list the exports at {address}"));
        let mut stream = self.connect().map_err(failed)?;
        let exports = stream.call(EXPORT, &[], exports).map_err(failed)?;
        Ok((stream, exports))
    }
}

fn mount(mut stream: Stream, path: &[u8]) -> Result<Handle> {
    let mut arguments = Vec::new();
    arguments.opaque(path);
    let handle = stream.call(MNT, &arguments, mounted)?;
    // The server's list of mounts is only advice, and the handle outlives the entry. Leaving the list
    // now means that a client that is killed leaves nothing behind. So a failure harms nothing.
    let _ = stream.call(UMNT, &arguments, |_| Ok(()));
    Ok(handle)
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
    /// To the thread that has listed them. It takes one order, and drops any other.
    lister: mpsc::SyncSender<Order>,
}

impl Exports {
    /// Asks the host of `address`. That starts at once.
    pub(crate) fn list(
        address: SocketAddr,
        port: Option<u16>,
        auth: Auth,
        timeout: Duration,
    ) -> impl Future<Output = Result<Self>> {
        let (lister, orders) = mpsc::sync_channel::<Order>(1);
        let list = move || {
            let service = Service::find(address, port, auth, timeout)?;
            let (stream, exports) = service.list()?;
            Ok((Self { service, exports, lister }, stream))
        };
        on_thread_and_then(list, move |stream| {
            if let Ok((path, reply)) = orders.recv_timeout(LINGER) {
                // The caller may have gone.
                let _ = reply.try_send(mount(stream, &path));
            }
        })
    }

    async fn mount(&self, path: &[u8]) -> Result<Handle> {
        let (reply, answer) = async_channel::bounded(1);
        if self.lister.try_send((path.to_vec(), reply)).is_ok()
            && let Ok(outcome) = answer.recv().await
        {
            return outcome;
        }
        let service = self.service.clone();
        let path = path.to_vec();
        on_thread(move || mount(service.connect()?, &path)).await
    }

    /// The longest export that `names` start with: how many of them it covers, and its handle.
    pub(crate) async fn root_of(&self, names: &[Vec<u8>]) -> Result<(usize, Handle)> {
        let matching = self.exports.iter().filter_map(|export| {
            let depth = components(&export.path).count();
            components(&export.path).eq(names.get(..depth)?).then_some((depth, export))
        });
        let (depth, export) =
            matching.max_by_key(|&(depth, _)| depth).ok_or_else(|| self.no_match())?;
        let handle = (export.handle.get_or_try_init(|| self.mount(&export.path)).await)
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
