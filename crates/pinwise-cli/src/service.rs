//! What the commands of every transport share: their options, and serving until a signal.

use std::{net::SocketAddr, time::Duration};

use pinwise::{Budget, Device, Result};
use pinwise_base::text::printable;
use pinwise_runtime::{Endpoint, Network, RuntimeConfig};
use serde_json::{Value, json};

use crate::{
    number,
    output::{print, print_json, remark},
    signals::Signals,
};

/// How long a server that was told to end may take to finish its work.
pub(crate) const DRAIN: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, clap::Args)]
pub(crate) struct Common {
    /// The device, or several, repeated or with commas [default: all for a server, the route's for a client]
    #[arg(short, long, global = true, value_name = "NAME", display_order = 900)]
    device: Vec<String>,
    /// Print JSON in place of text
    #[arg(long, global = true, display_order = 901)]
    pub json: bool,
}

/// All that a repeated `--device` was given, as one list with commas.
pub(crate) fn device_list(values: &[String]) -> Option<String> {
    (!values.is_empty()).then(|| values.join(","))
}

impl Common {
    pub(crate) fn device(&self) -> Option<String> {
        device_list(&self.device)
    }

    /// The cards that `--device` names, or else all.
    pub(crate) fn endpoint(&self) -> Result<Endpoint> {
        Endpoint::open(self.device.iter().flat_map(|list| list.split(',')).map(str::trim))
    }

    /// Prints a result as its `text`, or as its `fields`.
    pub(crate) fn report(&self, text: &str, fields: &Value) {
        if self.json { print_json(fields) } else { print(text) }
    }
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct WorkerCount {
    /// The most threads that serve clients; they start as clients come [default: one for each core]
    #[arg(long, value_name = "N", value_parser = number::count)]
    workers: Option<u32>,
}

impl WorkerCount {
    pub(crate) fn apply(self, runtime: RuntimeConfig) -> RuntimeConfig {
        match self.workers {
            Some(workers) => runtime.workers(workers as usize),
            None => runtime,
        }
    }
}

#[derive(Debug, clap::Args)]
pub(crate) struct Allow {
    /// Admit only these networks or addresses; may be repeated [default: all]
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    pub allow: Vec<Network>,
    /// The most connections that may be in their handshake at once [default: 1024]
    #[arg(long, value_name = "N", value_parser = number::count, display_order = 800)]
    pub max_handshakes: Option<u32>,
    /// How long a client may take over its handshake [default: 10s; 30s for disks]
    #[arg(long, value_name = "TIME", value_parser = number::duration, display_order = 801)]
    pub handshake_timeout: Option<Duration>,
    /// Whether the list is empty on a server that then admits only this host.
    #[arg(skip)]
    is_this_host: bool,
}

impl Allow {
    /// The same list, for a server that admits only this host if the list is empty.
    pub(crate) fn or_this_host(&self) -> Self {
        Self { allow: self.allow.clone(), is_this_host: self.allow.is_empty(), ..*self }
    }

    /// None leaves it to the server's default.
    fn list(&self) -> Option<&[Network]> {
        Some(&self.allow[..]).filter(|list| !list.is_empty())
    }

    pub(crate) fn restrict(&self, mut runtime: RuntimeConfig) -> RuntimeConfig {
        if let Some(most) = self.max_handshakes {
            runtime = runtime.max_handshakes(most as usize);
        }
        if let Some(time) = self.handshake_timeout {
            runtime = runtime.handshake_timeout(time);
        }
        match self.list() {
            Some(list) => runtime.allow(list.to_vec()),
            None => runtime,
        }
    }
}

/// A server that has started.
pub(crate) struct Serving<'a, D> {
    /// Its `Endpoint`, or its one `Device`.
    pub device: &'a D,
    pub addresses: &'a [SocketAddr],
    pub allow: &'a Allow,
}

impl<'a, D> Serving<'a, D>
where
    &'a D: Into<Endpoint>,
{
    /// The networks that it admits, or None for all. This host shows as loopback and the addresses listened on.
    fn admitted(&self) -> Option<Vec<String>> {
        if !self.allow.is_this_host {
            return self.allow.list().map(|list| list.iter().map(Network::to_string).collect());
        }
        let listening = self.addresses.iter().map(SocketAddr::ip);
        let own = listening.filter(|ip| !ip.is_loopback() && !ip.is_unspecified());
        let mut list = vec!["127.0.0.0/8".to_owned(), "::1/128".to_owned()];
        list.extend(own.map(|ip| Network::from(ip).to_string()));
        Some(list)
    }

    /// Makes the server controllable, and then says where it listens.
    ///
    /// From here on `pinwise stat` can read this process, and Ctrl-C or SIGTERM calls `stop` with the
    /// time to drain in. That comes first, as a script may act as soon as it sees the announcement.
    /// `text` and `fields` are what the server adds to its text and to its JSON.
    pub(crate) fn announce(
        &self,
        common: &Common,
        (mut text, mut fields): (String, Value),
        stop: impl Fn(Duration) + Send + 'static,
    ) -> Result<()> {
        crate::stat::answer();
        Signals::watch(move || stop(DRAIN))?;
        let endpoint: Endpoint = self.device.into();
        let devices = endpoint.devices()?;
        let names: Vec<_> = devices.iter().map(Device::name).collect();
        let allow = self.admitted();
        let whom = match &allow {
            _ if self.allow.is_this_host => "this host".into(),
            Some(list) => list.join(", "),
            None => "any client".into(),
        };
        if self.allow.is_this_host {
            remark(
                "note",
                "only this host is admitted, as there is no --allow: admit others by their network, as in `--allow 192.0.2.0/24`",
            );
        }
        for error in devices.iter().filter_map(|device| device.check_active().err()) {
            remark("warning", error);
        }
        for address in self.addresses {
            let cards = if address.ip().is_unspecified() {
                names.join(", ")
            } else {
                endpoint.cards().with_address(*address)?.name().to_owned()
            };
            text += &format!("listening on {address} ({}), for {whom}\n", printable(&cards));
        }
        fields["device"] = json!(endpoint.cards().with_address(self.addresses[0])?.name());
        fields["devices"] = json!(names);
        fields["listening"] = json!(self.addresses);
        fields["metrics"] = json!(crate::metrics::address());
        fields["allow"] = json!(allow);
        fields["budget_bytes"] = json!(Budget::process().limit());
        common.report(&text, &fields);
        Ok(())
    }
}
