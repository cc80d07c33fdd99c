//! `pinwise rpc ping`: calls procedure 0, which every RPC program has, one call at a time.

use std::{
    fmt,
    net::SocketAddr,
    process::ExitCode,
    sync::mpsc,
    time::{Duration, Instant},
};

use pinwise::{ErrorKind, Result};
use pinwise_rpc::ClientConfig;
use serde::Serialize;

use super::target::{Connected, Target};
use crate::{
    latency::{Latency, Times},
    number::{integer, time},
    output::{print, remark, show},
    service::Common,
    signals::Signals,
};

#[derive(Debug, clap::Args)]
#[command(after_help = "The exit status is 0 if every call was answered, and 1 if not.")]
pub(super) struct Args {
    #[command(flatten)]
    target: Target,
    /// The calls to make on each connection; 0 for no end
    #[arg(short, long, value_name = "N", value_parser = integer, default_value = "3")]
    count: u64,
    /// The pause between them; 0 for none
    #[arg(short, long, value_name = "TIME", value_parser = time, default_value = "1s")]
    interval: Duration,
}

#[derive(Debug, Serialize)]
struct Report {
    device: String,
    server: SocketAddr,
    calls: u64,
    answered: u64,
    #[serde(flatten)]
    latency: Option<Latency>,
    credits: u32,
    call_inline_bytes: usize,
    reply_inline_bytes: usize,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            device,
            server,
            calls,
            answered,
            credits,
            call_inline_bytes,
            reply_inline_bytes,
            ..
        } = self;
        writeln!(f, "{server} answered {answered} of {calls} calls on {device}")?;
        if let Some(latency) = &self.latency {
            writeln!(f, "{latency}")?;
        }
        writeln!(
            f,
            "{credits} credits; inline calls of {call_inline_bytes} bytes, replies of {reply_inline_bytes}"
        )
    }
}

pub(super) fn run(args: &Args, common: &Common) -> Result<ExitCode> {
    let endpoint = common.endpoint()?;
    let target = &args.target;
    let Connected { server, device, clients } = target.connect(&endpoint, ClientConfig::new())?;
    crate::stat::answer();
    let (stop, stopped) = mpsc::channel();
    let signals = Signals::watch(move || {
        // The receiver has gone once the last round is over.
        let _ = stop.send(());
    })?;

    let mut times = Times::new();
    let mut calls = 0;
    for round in (1..).take_while(|&round| round <= args.count || args.count == 0) {
        if round > 1 && stopped.recv_timeout(args.interval).is_ok() {
            break;
        }
        for client in clients.iter().take_while(|_| signals.caught().is_none()) {
            let start = Instant::now();
            calls += 1;
            match client.call(target.request(client, 0)).map(|_| start.elapsed()) {
                Ok(time) => {
                    times.record(time);
                    if !common.json {
                        print(&format!(
                            "reply {round} from {server}: {:.1} µs\n",
                            time.as_secs_f64() * 1e6
                        ));
                    }
                }
                Err(error) if error.kind() == ErrorKind::TimedOut => remark("warning", error),
                Err(error) => return Err(target.explain(error)),
            }
        }
    }

    let stats = clients[0].stats()?;
    let answered = times.0.len();
    let report = Report {
        device,
        server,
        calls,
        answered,
        latency: (answered > 0).then(|| times.latency()),
        credits: stats.credits,
        call_inline_bytes: stats.call_inline,
        reply_inline_bytes: stats.reply_inline,
    };
    show(&report, common.json);
    Ok(ExitCode::from(u8::from(answered < calls || calls == 0)))
}
