//! Runs this end of a test: opens the device, watches for signals, and serves or connects. What it
//! measures goes to a `Console`.

pub(super) mod local;

use std::{net::SocketAddr, process::ExitCode};

pub(crate) use local::is_local_server;
use pinwise::{Cards, Error, Result};
use pinwise_bench::{Bench, DEFAULT_PORT, Settings, Test};

use super::{args::Flags, print::Console};
use crate::{
    address,
    process::restart_with,
    signals::{self, Signals},
};

/// The device that `-d` names, or else every card.
pub(super) fn cards(name: Option<&str>) -> Result<Cards> {
    crate::devices::cards(name, "bench")
}

/// The addresses of `host`, whose own port must agree with `-p`.
fn resolve(host: &str, port: Option<u16>) -> Result<Vec<SocketAddr>> {
    let addresses = address::resolve_all(host, port.unwrap_or(DEFAULT_PORT))?;
    match port {
        Some(port) if addresses.iter().any(|address| address.port() != port) => {
            let message = format!("{host:?} and -p {port} name different ports");
            Err(Error::invalid_input(message))
        }
        _ => Ok(addresses),
    }
}

/// Runs this end of a test, and returns the signal that cut it short.
fn measure(
    test: Test,
    flags: &Flags,
    is_child: bool,
    open: impl FnOnce(Option<&str>) -> Result<Cards>,
    console: &mut Console<'_>,
) -> Result<Option<u8>> {
    let options = flags.options(test)?;
    let port = flags.connection.port;
    let settings = Settings::new(test, &options)?;
    if settings.gpu.is_some() && settings.is_two_sided() {
        // mlx5's driver would otherwise have the processor store short messages in the GPU.
        restart_with("MLX5_SCATTER_TO_CQE", "0")?;
    }
    let endless = options.endless;
    // With --local each end gets a core of its own, unless the user has placed them.
    let unplaced = settings.cores.is_empty() && settings.numa_node.is_none();
    let apart = unplaced && settings.threads == 1;
    let bench = Bench::on_cards(&open(flags.connection.device.as_deref())?, settings)?;
    let monitor = bench.monitor();
    let stopped = monitor.clone();
    let signals = Signals::watch(move || stopped.stop())?;
    if is_child {
        bench.serve(Some(bench.own_address()?), port.unwrap_or(0), &mut local::Announcer)?;
        return Ok(None);
    }
    console.prepare(monitor.clone())?;
    match &flags.host {
        Some(host) => bench.connect(&resolve(host, port)?, console),
        None if flags.local => {
            local::with_server(apart, &monitor, |at| bench.connect(&[at], console))
        }
        None => bench.serve(None, port.unwrap_or(DEFAULT_PORT), console),
    }?;
    // A signal is the one way for an endless run to end well.
    Ok(signals.caught().filter(|_| !(endless && console.began())))
}

/// Runs this end of a test and shows all that it measured, however it ends.
pub(super) fn run_and_show(
    test: Test,
    flags: &Flags,
    open: impl FnOnce(Option<&str>) -> Result<Cards>,
    console: &mut Console<'_>,
) -> Result<ExitCode> {
    let is_child = flags.local && local::is_server()?;
    let outcome = measure(test, flags, is_child, open, console);
    // The server of `--local` shows nothing. Its parent reads a failure from its standard error.
    if is_child {
        return outcome.map(|_| ExitCode::SUCCESS);
    }
    let signal = outcome.as_ref().ok().copied().flatten();
    console.finish(outcome.map(drop), signal.is_some())?;
    Ok(signal.map_or(ExitCode::SUCCESS, |signal| ExitCode::from(signals::status(signal))))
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
