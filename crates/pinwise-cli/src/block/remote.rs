//! Opening a remote disk, and `pinwise block info`.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use pinwise::{ByteSize, Error, Result};
use pinwise_base::text::{columns, printable};
use pinwise_rnbd::{Disk, Mode};
use pinwise_rtrs::{Client, ClientConfig, PORT, PathAddress};
use serde_json::{Value, json};

use crate::{address, number::duration, service::Common};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Policy {
    /// Each path in turn
    #[value(alias = "rr")]
    RoundRobin,
    /// The path with the fewest requests
    #[value(aliases = ["mi", "least-in-flight"])]
    MinInflight,
    /// The path whose heartbeat came back soonest
    #[value(aliases = ["ml", "least-latency"])]
    MinLatency,
}

#[derive(Debug, clap::Args)]
#[group(id = "remote")]
pub(super) struct Args {
    /// The disk: rnbd://HOST[:PORT]/NAME
    url: String,
    /// A further path to the same server, by default to the URL's port; may be repeated
    #[arg(long = "path", value_name = "[SOURCE@]HOST[:PORT]")]
    paths: Vec<String>,
    /// How each request's path is chosen
    #[arg(long, value_enum, ignore_case = true, default_value = "min-inflight")]
    policy: Policy,
    /// How long to go on dialling once every path is lost
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "30s")]
    timeout: Duration,
    /// What the server calls this session [default: a random name]
    #[arg(long, value_name = "NAME")]
    session: Option<String>,
}

fn path(text: &str, port: u16) -> Result<PathAddress> {
    let Some((source, host)) = text.split_once('@') else {
        return Ok(address::resolve(text, port)?.into());
    };
    let unfit = |_| Error::invalid_input(format!("the source {source:?} is no IP address"));
    let source: IpAddr = source.trim().trim_matches(['[', ']']).parse().map_err(unfit)?;
    Ok(PathAddress::from(address::resolve(host, port)?).source(source))
}

/// An open disk, and where it is.
pub(super) struct RemoteDisk {
    pub disk: Disk,
    pub name: String,
    /// The card of its first path.
    pub device: String,
    server: SocketAddr,
}

impl RemoteDisk {
    /// Prints `text`, or as JSON `fields` with what every command reports.
    pub(super) fn report(&self, common: &Common, text: &str, mut fields: Value) {
        fields["device"] = json!(self.device);
        fields["server"] = json!(self.server);
        fields["name"] = json!(self.name);
        common.report(text, &fields);
    }
}

impl Args {
    pub(super) fn open(&self, common: &Common, mode: Mode) -> Result<RemoteDisk> {
        let endpoint = common.endpoint()?;
        let (server, name) = address::url(&self.url, "rnbd", PORT)?;
        let further = self.paths.iter().map(|text| path(text, server.port()));
        let further = further.collect::<Result<Vec<_>>>()?;
        let config =
            ClientConfig::new().reconnect_timeout(self.timeout).policy(match self.policy {
                Policy::RoundRobin => pinwise_rtrs::Policy::RoundRobin,
                Policy::MinInflight => pinwise_rtrs::Policy::LeastInFlight,
                Policy::MinLatency => pinwise_rtrs::Policy::LeastLatency,
            });
        let mut config = config.timeout(self.timeout + ANSWER_WITHIN);
        if let Some(name) = &self.session {
            config = config.name(name.trim());
        }
        crate::stat::answer();
        let session = Client::connect(&endpoint, server, config)?;
        let device = session.paths()?.swap_remove(0).device.unwrap_or_default();
        for path in further {
            session.add_path(path)?;
        }
        Ok(RemoteDisk { disk: Disk::open(session, name, mode)?, name: name.into(), device, server })
    }
}

/// What a request may take beyond the wait for a path.
const ANSWER_WITHIN: Duration = Duration::from_secs(120);

pub(super) fn info(args: &Args, common: &Common) -> Result<()> {
    let opened @ RemoteDisk { disk, device, .. } = &args.open(common, Mode::ReadOnly)?;
    disk.close()?;
    let info = disk.info();
    let depth = disk.session().queue_depth();
    let io = disk.max_io_size();
    let limit = |bytes| if bytes == 0 { "no".into() } else { format!("up to {}", ByteSize(bytes)) };
    let cache = match (info.write_back, info.fua) {
        (false, _) => "write-through",
        (true, false) => "write-back",
        (true, true) => "write-back, with FUA",
    };
    let rows = [
        ("size", format!("{} ({} bytes)", ByteSize(info.size), info.size)),
        ("blocks", format!("{} bytes, {} physical", info.block_size, info.physical_block_size)),
        ("requests", format!("{depth} in flight, of up to {}", ByteSize::from(io))),
        ("discard", limit(info.max_discard)),
        ("write zeroes", limit(info.max_write_zeroes)),
        ("cache", cache.into()),
        ("device", printable(device)),
    ];
    let fields = json!({
        "size_bytes": info.size,
        "block_size_bytes": info.block_size,
        "physical_block_size_bytes": info.physical_block_size,
        "queue_depth": depth,
        "max_io_size_bytes": io,
        "max_discard_bytes": info.max_discard,
        "max_write_zeroes_bytes": info.max_write_zeroes,
        "write_back": info.write_back,
        "fua": info.fua,
    });
    opened.report(
        common,
        &columns(&rows.map(|(name, value)| vec![name.into(), value]), 0..0),
        fields,
    );
    Ok(())
}
