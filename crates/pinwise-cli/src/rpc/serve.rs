//! `pinwise rpc serve`, and what it shares with `pinwise nfs gateway`.

use std::{process::ExitCode, time::Duration};

use pinwise::Result;
use pinwise_rpc::{Endpoint, MOST_CREDITS, PORT, RuntimeConfig, Server, ServerConfig, Services};
use serde_json::json;

use super::test_program::TestProgram;
use crate::{
    address::resolve_each,
    number::{bytes, duration, integer},
    service::{Allow, Common, Serving, WorkerCount},
};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// Where to listen, by default on port 20049; a PORT alone is on every address; may be repeated
    #[arg(short, long, required = true, value_name = "ADDR[:PORT]")]
    listen: Vec<String>,
    #[command(flatten)]
    allow: Allow,
    #[command(flatten)]
    limits: Limits,
}

/// The sizes of a server.
#[derive(Debug, clap::Args)]
pub(crate) struct Sizes {
    /// The most calls in flight that a busy client is allowed
    #[arg(long, value_name = "N", value_parser = credits, default_value = "64")]
    pub credits: u32,
    /// The longest message without chunks, if the client agrees [default: 4k for calls, 8k for replies]
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    pub inline: Option<usize>,
    /// The longest call or reply, with its chunks
    #[arg(long, value_name = "SIZE", value_parser = bytes, default_value = "1088k")]
    pub max_message: usize,
    #[command(flatten)]
    workers: WorkerCount,
}

fn credits(text: &str) -> Result<u32, String> {
    let credits = u32::try_from(integer(text)?).ok().filter(|it| (1..=MOST_CREDITS).contains(it));
    credits.ok_or_else(|| format!("not from 1 to {MOST_CREDITS}"))
}

impl Sizes {
    pub(crate) fn config(&self, runtime: RuntimeConfig) -> ServerConfig {
        let config = ServerConfig::new()
            .runtime(self.workers.apply(runtime))
            .credits(self.credits)
            .max_message(self.max_message);
        match self.inline {
            Some(bytes) => config.inline_size(bytes),
            None => config,
        }
    }
}

/// The limits of a server.
#[derive(Debug, clap::Args)]
pub(crate) struct Limits {
    #[command(flatten)]
    sizes: Sizes,
    /// How long a client may take no replies or serve no reads before it is closed
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "30s")]
    stall_timeout: Duration,
}

impl Limits {
    pub(crate) fn config(&self, allow: &Allow) -> ServerConfig {
        self.sizes.config(allow.restrict(RuntimeConfig::new())).stall_timeout(self.stall_timeout)
    }
}

/// Says where it listens and whom it admits, and serves until a signal.
pub(crate) fn serve(
    server: Server,
    endpoint: &Endpoint,
    allow: &Allow,
    common: &Common,
) -> Result<ExitCode> {
    let serving = Serving { device: endpoint, addresses: server.local_addrs(), allow };
    let stopper = server.stopper().clone();
    serving.announce(common, (String::new(), json!({})), move |time| stopper.stop(time))?;
    server.join().map(|()| ExitCode::SUCCESS)
}

pub(super) fn run(args: &Args, common: &Common) -> Result<ExitCode> {
    let endpoint = common.endpoint()?;
    let addresses = resolve_each(&args.listen, PORT)?;
    let config = args.limits.config(&args.allow);
    let program = TestProgram::default();
    let programs = Services::per_worker(move || Ok(program.clone()));
    let server = Server::start(&endpoint, &addresses[..], config, programs)?;
    serve(server, &endpoint, &args.allow, common)
}
