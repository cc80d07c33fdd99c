//! `pinwise nfs gateway`: turns the flags into a `GatewayConfig`, and serves until a signal.

use std::{ops::RangeInclusive, process::ExitCode, time::Duration};

use pinwise::Result;
use pinwise_nfs::GatewayConfig;

use crate::{
    address::{resolve, resolve_each},
    number::{duration, port},
    output::remark,
    rpc::serve::{Limits, serve},
    service::{Allow, Common},
};

const NFS_OVER_TCP: u16 = 2049;

pub(super) const ABOUT: &str =
    "Take mounts over RDMA, and relay them to a server that has only TCP";
const ALLOW: &str = "Admit only these networks or addresses; may be repeated. They get all that the server grants the gateway [default: this host]";

#[derive(Debug, clap::Args)]
#[command(about = ABOUT, mut_arg("allow", |allow| allow.help(ALLOW)))]
pub(super) struct Args {
    /// Where to take RDMA mounts, by default on port 20049; a PORT alone is on every address; may be repeated
    #[arg(short, long, required = true, value_name = "ADDR[:PORT]")]
    listen: Vec<String>,
    /// The NFS server to relay to over TCP; the port is 2049 by default
    #[arg(long, value_name = "ADDR[:PORT]")]
    server: String,
    #[command(flatten)]
    allow: Allow,
    /// Connect from a port below 1024, as an export without `insecure` demands
    #[arg(long)]
    privileged_port: bool,
    /// The ports among which a version 3 client's address picks its own [default: 61000-65535, or 665-920 with --privileged-port]
    #[arg(long, value_name = "FIRST-LAST", value_parser = ports)]
    source_ports: Option<RangeInclusive<u16>>,
    /// How long the server may take over a call before its client is made to send it again
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "90s")]
    timeout: Duration,
    #[command(flatten)]
    limits: Limits,
}

fn ports(text: &str) -> Result<RangeInclusive<u16>, String> {
    let (first, last) = text.split_once('-').ok_or("not two ports, as in 61000-65535")?;
    Ok(port(first)?..=port(last)?)
}

pub(super) fn run(args: &Args, common: &Common) -> Result<ExitCode> {
    let addresses = resolve_each(&args.listen, pinwise_rpc::PORT)?;
    let server = resolve(&args.server, NFS_OVER_TCP)?;
    let config = GatewayConfig::new().rpc(args.limits.config(&args.allow));
    let mut config = config.privileged_port(args.privileged_port).timeout(args.timeout);
    if let Some(ports) = &args.source_ports {
        config = config.source_ports(ports.clone());
    }
    for conflict in config.port_conflicts(server)? {
        remark("warning", format_args!("{conflict:#}"));
    }
    let endpoint = common.endpoint()?;
    serve(
        config.start(&endpoint, &addresses[..], server)?,
        &endpoint,
        &args.allow.or_this_host(),
        common,
    )
}
