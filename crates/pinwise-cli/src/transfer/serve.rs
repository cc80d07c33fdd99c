//! `pinwise transfer serve`: gives each client pages of its own, and leases them for as long as that client's
//! control connection lasts. One engine serves all of them, and each has a thread for its control connection.

use std::{
    net::{SocketAddr, TcpListener, TcpStream},
    process::ExitCode,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use pinwise::{Error, Result, gpu::Gpu};
use pinwise_base::system::explain_unbound;
use pinwise_runtime::{
    RuntimeConfig,
    traffic::{Role, Traffic},
};
use pinwise_transfer::{Access, Config, Endpoint, Engine, Footprint};
use serde_json::json;

use super::{
    cache::{Cache, Placement},
    control::{Answer, Control, Op, PORT, Request},
    handshakes::{Handshake, Handshakes},
};
use crate::{
    address::resolve_each,
    number::{count, port},
    service::{Allow, Common, Serving},
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES: u32 = 1024;

#[derive(Debug, clap::Args)]
#[command(mut_arg("allow", |arg| arg.help("Give tickets only to these networks or addresses; may be repeated [default: this host]")))]
pub(super) struct Args {
    /// Where to hand out tickets, by default on TCP port 18520; a PORT alone is on every address; may be repeated. Pages travel to the same addresses
    #[arg(short, long, required = true, value_name = "ADDR[:PORT]")]
    listen: Vec<String>,
    /// The port that pages travel to [default: a free one]
    #[arg(long, value_name = "PORT", value_parser = port)]
    data_port: Option<u16>,
    #[command(flatten)]
    allow: Allow,
    /// The most clients at once
    #[arg(long, value_name = "N", value_parser = count, default_value = "256")]
    max_clients: u32,
    #[command(flatten)]
    placement: Placement,
}

struct Server {
    engine: Engine,
    endpoint: Endpoint,
    gpu: Option<Gpu>,
    admission: RuntimeConfig,
    max_clients: usize,
    /// How long a client may hold its place before it has asked for pages.
    handshake_timeout: Duration,
    handshakes: Arc<Handshakes>,
    /// Each client holds a clone, which counts them.
    clients: Arc<()>,
}

impl Server {
    fn accept(self: Arc<Self>, listener: &TcpListener) {
        loop {
            let outcome = listener.accept().map_err(|cause| Error::os("cannot accept", cause));
            if let Err(error) = outcome.and_then(|(socket, peer)| self.admit(socket, peer)) {
                tracing::warn!(%error, "a client was not served");
                // A lack of descriptors would otherwise make this spin.
                thread::sleep(Duration::from_millis(10));
            }
        }
    }

    fn admit(self: &Arc<Self>, socket: TcpStream, peer: SocketAddr) -> Result<()> {
        let local = socket.local_addr().map_err(|cause| Error::os("cannot accept", cause))?;
        let mut control = Control::new(socket)?;
        let place = self.clients.clone();
        let refusal = if !self.admission.admits(peer.ip(), local.ip()) {
            Some(("allow", format!("{} is not admitted: the server needs --allow", peer.ip())))
        } else if Arc::strong_count(&place) - 1 > self.max_clients {
            let most = self.max_clients;
            Some(("max_clients", format!("it has the {most} clients that --max-clients allows")))
        } else {
            None
        };
        if let Some((limit, reason)) = refusal {
            return self.refuse(&mut control, peer, limit, reason);
        }
        let handshake = self.handshakes.begin(control.socket());
        control.send(&Answer::Ok(String::new()))?;

        let server = self.clone();
        let serve = move || {
            tracing::info!(%peer, "a client has come");
            let outcome = server.serve(&mut control, peer, handshake);
            drop(place);
            match outcome {
                Ok(()) => tracing::info!(%peer, "a client has gone"),
                Err(error) => {
                    tracing::warn!(%peer, %error, "a client has failed");
                    // It may have gone already.
                    let _ = control.send(&Answer::Err(error.to_string()));
                }
            }
        };
        let started = thread::Builder::new().name("client".into()).spawn(serve);
        started.map(drop).map_err(|cause| Error::os("cannot start a thread", cause))
    }

    fn refuse(
        &self,
        control: &mut Control,
        peer: SocketAddr,
        limit: &'static str,
        reason: String,
    ) -> Result<()> {
        Traffic::new("transfer", Role::Server, self.endpoint.owner().budget()).refused(Some(limit));
        tracing::warn!(%peer, %reason, limit, "refused a client");
        control.send(&Answer::Err(reason))
    }

    fn serve(&self, control: &mut Control, peer: SocketAddr, handshake: Handshake) -> Result<()> {
        let out_of_turn = || Error::protocol("a request came out of turn");
        let first = control.receive_within(self.handshake_timeout);
        if !handshake.finish() {
            let reason = "this client has made way for a newer one, by --max-handshakes".into();
            return self.refuse(control, peer, "max_handshakes", reason);
        }
        let Some(first) = first? else { return Ok(()) };
        let Request::Lease { shape, op } = first else { return Err(out_of_turn()) };
        let cache = Cache::new(&self.engine, &self.endpoint, self.gpu, shape)?;
        // A GPU's new memory may hold what another program left there.
        cache.fill(0)?;
        let access = match op {
            Op::Write => Access::WRITE,
            Op::Read => Access::READ,
        };
        let mut leases = Vec::new();
        for pages in cache.transfers() {
            leases.push(cache.region.lease(pages, access, Duration::MAX)?);
        }
        let mut converse = || {
            for lease in &leases {
                control.send(&Answer::Ok(lease.ticket().to_string()))?;
            }
            while let Some(request) = control.receive()? {
                match request {
                    Request::Fill(seed) => cache.fill(seed)?,
                    Request::Check(seed) => cache.check(seed)?,
                    Request::Alive => continue,
                    Request::Lease { .. } => return Err(out_of_turn()),
                }
                control.send(&Answer::Ok(String::new()))?;
            }
            Ok(())
        };
        let outcome = converse();
        // This ends all leases at once, where dropping them would wait for each in turn.
        cache.region.unregister();
        outcome
    }
}

pub(super) fn run(args: &Args, common: &Common) -> Result<ExitCode> {
    let endpoint = common.endpoint()?;
    Footprint::target(&endpoint.device()?).check_budget()?;
    let gpu = args.placement.open()?;
    let mut listeners = Vec::new();
    let mut addresses = Vec::new();
    for address in resolve_each(&args.listen, PORT)? {
        let failed = |cause| {
            explain_unbound(
                Error::os(format_args!("cannot listen on {address}"), cause),
                address.ip(),
            )
        };
        let listener = TcpListener::bind(address).map_err(failed)?;
        addresses.push(listener.local_addr().map_err(failed)?);
        listeners.push(listener);
    }

    let allow = args.allow.or_this_host();
    let admission = allow.restrict(RuntimeConfig::new()).this_host_by_default();
    let data_port = args.data_port.unwrap_or(0);
    let config = Config::new()
        .listen(addresses.iter().map(|address| SocketAddr::new(address.ip(), data_port)))
        .runtime(admission.clone());
    let engine = Engine::start(&endpoint, config)?;
    let server = Arc::new(Server {
        engine,
        endpoint,
        gpu,
        admission,
        max_clients: args.max_clients as usize,
        handshake_timeout: allow.handshake_timeout.unwrap_or(HANDSHAKE_TIMEOUT),
        handshakes: Handshakes::new(allow.max_handshakes.unwrap_or(MAX_HANDSHAKES) as usize),
        clients: Arc::default(),
    });
    for listener in listeners {
        let server = server.clone();
        let accept = thread::Builder::new().name("accept".into());
        accept
            .spawn(move || server.accept(&listener))
            .map_err(|cause| Error::os("cannot start a thread", cause))?;
    }

    let (stop, stopped) = mpsc::channel();
    let serving = Serving { device: &server.endpoint, addresses: &addresses, allow: &allow };
    let fields = json!({ "data_addresses": server.engine.addresses() });
    serving.announce(common, (String::new(), fields), move |_| {
        // A second signal finds nobody waiting.
        let _ = stop.send(());
    })?;
    let _ = stopped.recv();
    server.engine.close();
    Ok(ExitCode::SUCCESS)
}
