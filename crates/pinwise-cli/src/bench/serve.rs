//! `pinwise bench serve`.

use std::{ffi::OsString, process::ExitCode, time::Duration};

use clap::FromArgMatches;
use pinwise::{Error, Result};
use pinwise_bench::{DEFAULT_PORT, Server, ServerConfig, Settings};
use pinwise_runtime::RuntimeConfig;
use serde_json::json;

use crate::{
    address::resolve_each,
    number::{count, duration, port},
    process::restart_with,
    service::{Allow, Common, Serving},
};

#[derive(Debug, clap::Args)]
#[command(
    mut_arg("allow", |arg| {
        arg.help("Admit only these networks or addresses, for clients and for their queue pairs; may be repeated [default: this host]")
    }),
    after_long_help = "A client is `pinwise bench TEST HOST [OPTIONS]`, or pinwise under one of \
                       perftest's names. Its options hold for both ends, but for those that name a \
                       file, a core, a counter or an address, which stay at the client."
)]
pub(crate) struct Args {
    /// Where to listen; may be repeated [default: every address]
    #[arg(short, long, value_name = "ADDR[:PORT]")]
    listen: Vec<String>,
    /// The port, where --listen names none; 0 takes a free one
    #[arg(short, long, value_parser = port, default_value_t = DEFAULT_PORT)]
    port: u16,
    #[command(flatten)]
    allow: Allow,
    /// The most clients at once [default: 64]
    #[arg(long, value_name = "N", value_parser = count)]
    max_clients: Option<u32>,
    /// The most clients at once from one address [default: 16]
    #[arg(long, value_name = "N", value_parser = count)]
    max_clients_per_host: Option<u32>,
    /// How long one client is served [default: 1h]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    max_duration: Option<Duration>,
    /// Put the buffers of a client with --use_hugepages on huge pages here too, and do not refuse it
    #[arg(long)]
    allow_huge_pages: bool,
    /// Put the buffers of a client with --use_cuda or --use_rocm on the GPU of that number here too, and do not refuse it
    #[arg(long)]
    allow_gpus: bool,
    /// Run this test with stock perftest's clients, which do not say what they want, as in 'write-bw -s 1M'
    #[arg(long, value_name = "TEST_AND_OPTIONS")]
    perftest: Option<String>,
    #[command(flatten)]
    common: Common,
}

/// The settings of a test and its options, as they would follow `pinwise bench`.
fn preset(line: &str) -> Result<Settings> {
    let mut words: Vec<OsString> = line.split_whitespace().map(Into::into).collect();
    super::args::spell_out(&mut words, super::command())?;
    let matches = super::command().no_binary_name(true).try_get_matches_from(words);
    let parsed = matches.and_then(|matches| super::Args::from_arg_matches(&matches));
    let parsed = parsed.map_err(|usage| super::json::usage_cause(&usage))?;
    let flags = &parsed.flags;
    let names_a_place = flags.host.is_some()
        || flags.local
        || flags.connection.device.is_some()
        || flags.connection.port.is_some();
    match parsed.test {
        Some(test) if !names_a_place => Settings::new(test, &flags.options(test)?),
        _ => Err(Error::invalid_input("it takes a test and its options, with no host, -d or -p")),
    }
}

impl Args {
    fn config(&self, allow: &Allow) -> Result<ServerConfig> {
        let mut config = ServerConfig::default();
        let or = |given: Option<u32>, default| given.map_or(default, |count| count as usize);
        config.admission = allow.restrict(RuntimeConfig::new());
        config.max_handshakes = or(allow.max_handshakes, config.max_handshakes);
        config.handshake_timeout = allow.handshake_timeout.unwrap_or(config.handshake_timeout);
        config.max_clients = or(self.max_clients, config.max_clients);
        config.max_clients_per_host = or(self.max_clients_per_host, config.max_clients_per_host);
        config.max_duration = self.max_duration.unwrap_or(config.max_duration);
        config.huge_pages = self.allow_huge_pages;
        config.gpus = self.allow_gpus;
        let perftest = self.perftest.as_deref().map(preset).transpose();
        config.perftest = perftest.map_err(|error| error.context("--perftest"))?;
        let gpus = self.allow_gpus;
        config.add_protocol(pinwise_fabric::GREETING_PREFIX, move |stream, greeting, guest| {
            pinwise_fabric::serve_guest(stream, greeting, guest, gpus)
        });
        Ok(config)
    }
}

pub(super) fn run(args: &Args) -> Result<ExitCode> {
    let allow = args.allow.or_this_host();
    let config = args.config(&allow)?;
    if config.gpus || config.perftest.as_ref().is_some_and(|settings| settings.gpu.is_some()) {
        // mlx5's driver would otherwise have the processor store short messages in the GPU.
        restart_with("MLX5_SCATTER_TO_CQE", "0")?;
    }
    let endpoint = args.common.endpoint()?;
    let addresses = resolve_each(&args.listen, args.port)?;
    let server = Server::bind(endpoint.cards(), &addresses, args.port, config)?;
    let serving = Serving { device: &endpoint, addresses: server.local_addrs(), allow: &allow };
    let stopper = server.stopper();
    serving.announce(&args.common, (String::new(), json!({})), move |time| stopper.stop(time))?;
    server.run();
    Ok(ExitCode::SUCCESS)
}
