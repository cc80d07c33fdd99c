//! `pinwise bench`.

mod args;
mod json;
mod local;
mod names;
mod table;

use std::net::{SocketAddr, ToSocketAddrs};

pub(crate) use args::Args;
pub(crate) use names::spell_out;
use pinwise::{Error, ErrorKind, Result};
use pinwise_bench::{Bench, DEFAULT_PORT, Observer, Row, Settings, Setup};

use crate::output::remark;

/// A form of standard output.
trait Report {
    fn waiting(&mut self);
    fn connected(&mut self, setup: &Setup);
    fn measured(&mut self, row: &Row);
    /// The run has ended well.
    fn finish(&mut self);
}

/// Shows a run to the user.
struct Console<'a> {
    report: &'a mut dyn Report,
    name_the_port: bool,
}

impl Observer for Console<'_> {
    fn listening(&mut self, address: SocketAddr) {
        if self.name_the_port {
            remark("note", format_args!("listening on port {}", address.port()));
        }
        self.report.waiting();
    }

    fn turned_away(&mut self, why: &Error) {
        remark("warning", why);
    }

    fn connected(&mut self, setup: &Setup) {
        self.report.connected(setup);
    }

    fn measured(&mut self, row: &Row) {
        self.report.measured(row);
    }
}

/// The addresses of `HOST`, `HOST:PORT`, `[IPV6]` or `[IPV6]:PORT`, IPv4 first.
fn resolve(host: &str, port: Option<u16>) -> Result<Vec<SocketAddr>> {
    let host = host.trim();
    let unbracketed = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let has_port = host.contains("]:") || host.matches(':').count() == 1;
    let found = match has_port {
        true => host.to_socket_addrs(),
        false => (unbracketed.unwrap_or(host), port.unwrap_or(DEFAULT_PORT)).to_socket_addrs(),
    };
    let mut addresses: Vec<_> =
        found.map_err(|cause| Error::os(format_args!("cannot resolve {host:?}"), cause))?.collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    match port {
        Some(port) if addresses.iter().any(|address| address.port() != port) => {
            let message = format!("{host:?} and -p {port} name different ports");
            Err(Error::new(ErrorKind::InvalidInput, message))
        }
        _ => Ok(addresses),
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let settings = Settings::new(args.test, &args.options())?;
    let bench = Bench::new(crate::devices::open(args.device.as_deref())?, settings.clone())?;
    if args.local && local::is_server()? {
        let own = Some(bench.own_address()?);
        return bench.serve(own, args.port.unwrap_or(0), &mut local::Announcer);
    }
    let report: &mut dyn Report = match args.json {
        true => &mut json::Json::new(&settings),
        false => &mut table::Table(&settings),
    };
    let console = &mut Console { report, name_the_port: args.port == Some(0) };
    match &args.host {
        Some(host) => bench.connect(&resolve(host, args.port)?, console)?,
        None if args.local => local::with_server(|server| bench.connect(&[server], console))?,
        None => bench.serve(None, args.port.unwrap_or(DEFAULT_PORT), console)?,
    }
    console.report.finish();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_are_spelt_in_the_usual_ways() {
        let first = |host, port| resolve(host, port).map(|all| all[0].to_string()).ok();
        assert_eq!(first("127.0.0.1\r", None).unwrap(), "127.0.0.1:18515");
        for (host, port) in [("::1", Some(9)), ("[::1]", Some(9)), ("[::1]:9", None)] {
            assert_eq!(first(host, port).unwrap(), "[::1]:9");
        }
        assert_eq!(first("127.0.0.1:9", Some(10)), None);
    }
}
