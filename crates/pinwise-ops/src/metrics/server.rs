//! The HTTP server of the metrics: hyper on one thread of its own, which shares nothing with the workers
//! but the locks that a report takes for a moment.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    fmt,
    future::ready,
    io,
    net::SocketAddr,
    rc::Rc,
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode,
    body::Incoming,
    header::{self, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use pinwise::{Budget, Error, Result, ToSocketAddrs};
use tokio::{
    net::{TcpListener, TcpStream},
    runtime,
    sync::oneshot,
    task::{JoinHandle, LocalSet, spawn_local},
    time::{sleep, timeout},
};
use tracing::{debug, warn};

use super::{CONTENT_TYPE, text};

/// The connections that are served at once. One more closes the oldest, a silent one first, so stalled
/// scrapers cannot keep a sound one out.
pub const MAX_SCRAPERS: usize = 32;
/// How long a connection has to send its request and take the answer. It is Prometheus's own default.
pub const TIMEOUT: Duration = Duration::from_secs(10);

/// The longest request, with its headers.
const MAX_REQUEST: usize = 16 << 10;
/// The pause after each connection that is accepted, which bounds what a greedy scraper costs.
const PAUSE: Duration = Duration::from_millis(10);
/// A page is sent again until this many times as long has passed as it took to make. So making pages takes
/// at most a twentieth of a core.
const REUSE: u32 = 20;

/// Answers `GET /metrics` with [`text`], until it is dropped. It costs one sleeping thread.
///
/// It has neither TLS nor authentication, and the metrics show the peers' addresses.
///
/// ```
/// # fn main() -> pinwise::Result<()> {
/// let server = pinwise_ops::metrics::Server::start("127.0.0.1:0", pinwise::Budget::process())?;
/// println!("scrape http://{}/metrics", server.local_addr());
/// # Ok(()) }
/// ```
#[must_use = "dropping the server closes its port"]
pub struct Server {
    address: SocketAddr,
    /// Dropping the sender ends the thread.
    running: Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>,
}

impl Server {
    /// Listens on the first of `address`'s addresses that it can, and serves the metrics of `budget`.
    pub fn start(address: impl ToSocketAddrs, budget: &Budget) -> Result<Self> {
        let addresses = Vec::from_iter(address.to_query()?.resolve()?);
        Self::try_start(&addresses, budget.clone())
            .map_err(|cause| Error::os("cannot serve the metrics", cause))
    }

    fn try_start(addresses: &[SocketAddr], budget: Budget) -> io::Result<Self> {
        let listener = std::net::TcpListener::bind(addresses)?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let (stop, stopped) = oneshot::channel();
        let (started, outcome) = std::sync::mpsc::channel();
        // The runtime is made and dropped on its thread, as tokio forbids the latter in a caller's task.
        let thread = thread::Builder::new().name("pinwise-metrics".into()).spawn(move || {
            let prepare = || {
                let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
                let listener = runtime.block_on(async { TcpListener::from_std(listener) })?;
                Ok((runtime, listener))
            };
            let (runtime, listener) = match prepare() {
                Ok(prepared) => prepared,
                Err(cause) => {
                    let _ = started.send(cause);
                    return;
                }
            };
            drop(started);
            let tasks = LocalSet::new();
            tasks.spawn_local(accept(listener, budget));
            let _ = tasks.block_on(&runtime, stopped);
        })?;
        match outcome.recv() {
            Ok(cause) => Err(cause),
            Err(_) => Ok(Self { address, running: Some((stop, thread)) }),
        }
    }

    /// Where it listens, with its port filled in.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            // A panic there has been shown already.
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Server").field(&self.address).finish()
    }
}

/// The texts that are being sent. There are at most two, however many scrapers read how slowly.
struct Pages {
    budget: Budget,
    current: Bytes,
    expires: Instant,
    /// The one before, while a scraper may still be reading it.
    previous: Option<Bytes>,
}

impl Pages {
    fn get(&mut self) -> Result<Bytes> {
        self.previous.take_if(|page| page.is_empty() || page.is_unique());
        let began = Instant::now();
        let is_being_read = !self.current.is_empty() && !self.current.is_unique();
        if began >= self.expires && !(is_being_read && self.previous.is_some()) {
            let old = std::mem::replace(&mut self.current, text(&self.budget)?.into());
            self.expires = began + REUSE * began.elapsed();
            if is_being_read {
                self.previous = Some(old);
            }
        }
        Ok(self.current.clone())
    }

    fn answer(&mut self, request: &Request<Incoming>) -> Response<Full<Bytes>> {
        let (status, body) = if request.uri().path() != "/metrics" {
            (StatusCode::NOT_FOUND, "the metrics are at /metrics\n".into())
        } else if ![Method::GET, Method::HEAD].contains(request.method()) {
            (StatusCode::METHOD_NOT_ALLOWED, "the metrics can only be read\n".into())
        } else {
            match self.get() {
                Ok(page) => (StatusCode::OK, page),
                Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n").into()),
            }
        };
        let mut response = Response::new(Full::new(body));
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(CONTENT_TYPE));
        headers.insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
        response
    }
}

struct Scraper {
    peer: SocketAddr,
    has_asked: Rc<Cell<bool>>,
    task: JoinHandle<()>,
}

async fn accept(listener: TcpListener, budget: Budget) {
    let pages = Pages { budget, current: Bytes::new(), expires: Instant::now(), previous: None };
    let pages = Rc::new(RefCell::new(pages));
    // The oldest first.
    let mut scrapers = Vec::<Scraper>::new();
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                scrapers.retain(|scraper| !scraper.task.is_finished());
                if scrapers.len() == MAX_SCRAPERS {
                    let silent = scrapers.iter().position(|scraper| !scraper.has_asked.get());
                    let oldest = scrapers.remove(silent.unwrap_or(0));
                    oldest.task.abort();
                    warn!(peer = %oldest.peer, "closed a stalled scraper, to make way for another");
                }
                let has_asked = Rc::new(Cell::new(false));
                let task = spawn_local(converse(stream, peer, pages.clone(), has_asked.clone()));
                scrapers.push(Scraper { peer, has_asked, task });
            }
            // Out of descriptors or memory, which only time can mend.
            Err(error) => warn!(%error, "cannot accept a scraper"),
        }
        sleep(PAUSE).await;
    }
}

/// Answers one request. Without keep-alive, the pause between connections also paces requests.
async fn converse(
    stream: TcpStream,
    peer: SocketAddr,
    pages: Rc<RefCell<Pages>>,
    has_asked: Rc<Cell<bool>>,
) {
    let service = service_fn(|request| {
        has_asked.set(true);
        ready(Ok::<_, Infallible>(pages.borrow_mut().answer(&request)))
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST)
        // The page is then shared by reference, and not copied for each connection.
        .writev(true)
        .serve_connection(TokioIo::new(stream), service);
    match timeout(TIMEOUT, connection).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => debug!(%peer, %error, "a scrape failed"),
        Err(_) => debug!(%peer, "a scrape timed out"),
    }
}
