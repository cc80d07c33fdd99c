//! `pinwise block serve`: opens the exports, announces them, and syncs each after the server has stopped.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use clap::builder::{OsStringValueParser, TypedValueParser};
use pinwise::{Budget, ByteSize, Error, ErrorKind, Result};
use pinwise_base::text::printable;
use pinwise_rnbd::{Backend, Exports, FileBackend, FileOptions};
use pinwise_rtrs::{PORT, RuntimeConfig, Server, ServerConfig};
use serde_json::json;

use crate::{
    address,
    number::{bytes, count, duration, size},
    output::remark,
    service::{Allow, Common, Serving, WorkerCount},
};

/// A constant, so that the same flags give the same sizes on any machine.
const BUDGET: usize = 512 << 20;

/// What decides a session's sizes.
#[derive(Debug, clap::Args)]
pub(crate) struct Sizing {
    /// The most memory for all sessions' chunks and queues [default: 512M]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<u64>,
    /// The sessions among which --memory is divided; further clients are rejected
    #[arg(long, value_name = "N", value_parser = count, default_value = "32")]
    max_sessions: u32,
    /// A session's requests in flight, from 2 to 4096 [default: what its share holds, from 16 to 512]
    #[arg(long, value_name = "N", value_parser = count)]
    queue_depth: Option<u32>,
    /// The largest request: a multiple of 4k, up to 512k [default: 124k, if the share holds that]
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    max_io_size: Option<usize>,
    /// Change a buffer's key with every request, so that a client cannot alter data that is being written
    #[arg(long)]
    always_invalidate: bool,
    #[command(flatten)]
    workers: WorkerCount,
}

impl Sizing {
    /// Also sets the budget, unless `--memory` has.
    pub(crate) fn config(&self, runtime: RuntimeConfig) -> Result<ServerConfig> {
        if self.memory.is_none() {
            Budget::process().set_limit(BUDGET)?;
        }
        let mut config = ServerConfig::new()
            .runtime(self.workers.apply(runtime))
            .max_sessions(self.max_sessions)
            .always_invalidate(self.always_invalidate);
        if let Some(depth) = self.queue_depth {
            config = config.queue_depth(depth);
        }
        if let Some(size) = self.max_io_size {
            config = config.max_io_size(size);
        }
        Ok(config)
    }
}

const ALLOW: &str = "Admit only these networks or addresses; may be repeated. RNBD has no authentication, so they may use every export [default: this host]";

#[derive(Debug, clap::Args)]
#[command(mut_arg("allow", |allow| allow.help(ALLOW)))]
pub(super) struct Args {
    /// The files or block devices, each with the name that clients ask for
    #[arg(required = true, value_name = "NAME=FILE", value_parser = OsStringValueParser::new().try_map(export))]
    exports: Vec<(String, PathBuf)>,
    /// Where to listen, by default on port 1234; a PORT alone is on every address; may be repeated
    #[arg(short, long, required = true, value_name = "ADDR[:PORT]")]
    listen: Vec<String>,
    #[command(flatten)]
    allow: Allow,
    /// Refuse every writer
    #[arg(long)]
    read_only: bool,
    /// Acknowledge writes before they are durable. If this host loses power, Linux's client then loses those that it has not flushed, and is not told
    #[arg(long, conflicts_with = "read_only")]
    write_back: bool,
    /// Bypass the page cache for files too, as is always done for block devices
    #[arg(long)]
    direct: bool,
    /// Let clients write a file that starts as a qcow2 image does, taking it for a raw disk
    #[arg(long, conflicts_with = "read_only")]
    raw: bool,
    /// The threads that do each export's I/O, at most 256
    #[arg(long, value_name = "N", value_parser = count, default_value = "8")]
    threads: u32,
    /// How long to wait for the exports' last sync, after Ctrl-C or SIGTERM
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "60")]
    sync_timeout: Duration,
    #[command(flatten)]
    sizing: Sizing,
}

/// Any byte may belong to FILE, so nothing is trimmed: that could name another file.
fn export(text: OsString) -> Result<(String, PathBuf), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
    let name = str::from_utf8(parts.next().unwrap_or_default()).map_err(|_| "NAME is not UTF-8")?;
    let file = parts.next().unwrap_or_default();
    if name.is_empty() || file.is_empty() {
        return Err("not NAME=FILE, such as vm1=/srv/vm1.img");
    }
    Ok((name.into(), OsStr::from_bytes(file).into()))
}

pub(super) fn run(args: &Args, common: &Common) -> Result<()> {
    let config = args.sizing.config(args.allow.restrict(RuntimeConfig::new()))?;
    let addresses = address::resolve_each(&args.listen, PORT)?;
    let mut exports = Exports::new();
    let mut files = Vec::new();
    let options = FileOptions::new().read_only(args.read_only).direct(args.direct).raw(args.raw);
    for (name, path) in &args.exports {
        let file = Arc::new(FileBackend::open_with(path, options)?);
        let add = if args.write_back { Exports::add_write_back } else { Exports::add };
        add(&mut exports, name, file.clone(), args.threads as usize)?;
        files.push((name, file));
    }
    let endpoint = common.endpoint()?;
    let server = Server::start(&endpoint, &addresses[..], config, exports)?;

    let sizes = server.sizes();
    if sizes.sessions < args.sizing.max_sessions {
        let held = sizes.sessions;
        let asked = args.sizing.max_sessions;
        let limit = if sizes.limited_by == "locked_memory" { "`ulimit -l`" } else { "the budget" };
        remark("warning", format!("{limit} holds {held} sessions of this size, and not {asked}"));
    }
    let mode = match (args.read_only, args.write_back) {
        (true, _) => "read-only",
        (false, true) => "read-write, write-back",
        (false, false) => "read-write, write-through",
    };
    let mut text = String::new();
    for (name, file) in &files {
        text += &format!("export {}: {}, {mode}\n", printable(name), ByteSize(file.size()));
    }
    let budget = ByteSize::from(Budget::process().limit());
    let io = ByteSize::from(sizes.max_io_size);
    let chunks = ByteSize::from(sizes.chunk_bytes());
    let sessions = sizes.sessions;
    let depth = sizes.queue_depth;
    text += &format!(
        "up to {sessions} sessions in {budget}, each with {depth} requests of {io} in {chunks}\n"
    );
    let exports =
        files.iter().map(|(name, file)| json!({ "name": name, "size_bytes": file.size() }));
    let fields = json!({
        "exports": Vec::from_iter(exports),
        "read_only": args.read_only,
        "write_back": args.write_back,
        "max_sessions": sessions,
        "max_workers": server.max_workers(),
        "queue_depth": depth,
        "max_io_size_bytes": sizes.max_io_size,
        "chunks_per_session_bytes": sizes.chunk_bytes(),
        "always_invalidate": args.sizing.always_invalidate,
    });
    let allow = args.allow.or_this_host();
    let serving = Serving { device: &endpoint, addresses: server.local_addrs(), allow: &allow };
    let stopper = server.stopper().clone();
    serving.announce(common, (text, fields), move |time| stopper.stop(time))?;

    // Every export is synced, whatever else has failed.
    let served = server.join();
    let syncs = files.into_iter().map(|(name, file)| (name.as_str(), move || file.sync()));
    served.and(sync_all(syncs, args.sync_timeout))
}

/// Runs the syncs side by side, as nothing can interrupt one whose disk does not answer. It warns of every
/// failure but the last, which it returns.
fn sync_all<'a>(
    syncs: impl Iterator<Item = (&'a str, impl FnOnce() -> Result<()> + Send + 'static)>,
    limit: Duration,
) -> Result<()> {
    let began = Instant::now();
    let started = Vec::from_iter(syncs.map(|(name, sync)| {
        let (done, outcome) = mpsc::channel();
        (name, thread::Builder::new().spawn(move || done.send(sync())), outcome)
    }));
    let late = |_| {
        let message = format!("its sync has not ended within {limit:?}, so writes may be lost");
        let error = Error::new(ErrorKind::TimedOut, message);
        Err(error.with_help("check the disk, or raise --sync-timeout"))
    };
    let mut last = Ok(());
    for (name, thread, outcome) in started {
        let synced = match thread {
            Ok(_) => {
                outcome.recv_timeout(limit.saturating_sub(began.elapsed())).unwrap_or_else(late)
            }
            Err(cause) => Err(Error::os("cannot start its sync", cause)),
        };
        if let Err(error) = synced {
            if let Err(earlier) = last {
                remark("warning", earlier);
            }
            last = Err(error.context(format_args!("export {name:?}")));
        }
    }
    last
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sync_that_never_ends_is_given_up_and_holds_up_no_other() {
        let (release, stuck) = mpsc::channel::<()>();
        let (synced, seen) = mpsc::channel();
        let syncs = [("sound", Some(synced), None), ("dead", None, Some(stuck))];
        let syncs = syncs.into_iter().rev().map(|(name, synced, stuck)| {
            (name, move || {
                if let Some(synced) = synced {
                    synced.send(()).unwrap();
                }
                if let Some(stuck) = stuck {
                    let _ = stuck.recv();
                }
                Ok(())
            })
        });
        let error = sync_all(syncs, Duration::from_millis(500)).unwrap_err();
        assert!(error.to_string().contains("has not ended within 500ms"), "{error}");
        seen.recv_timeout(Duration::from_secs(60)).unwrap();
        drop(release);
    }
}
