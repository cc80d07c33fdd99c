//! The server and the path that a command works on.

use std::{ffi::OsString, net::SocketAddr, path::PathBuf, time::Duration};

use pinwise::{ErrorKind, Result};
use pinwise_nfs::{Client, ClientConfig, Version};
use serde_json::{Value, json};

use super::url;
use crate::{
    copying::put_name,
    number,
    output::{print, print_json, remark},
    service::Common,
};

/// How long the end of a session may take. It outlasts the client's own wait for a second connection's
/// handshake, which is no cause for a warning.
const CLOSING: Duration = Duration::from_secs(6);

#[derive(Debug, clap::Args)]
pub(super) struct Url {
    /// The place on the server, as nfs://HOST[:PORT]/PATH or HOST:/PATH; the port is 20049 by default
    pub url: OsString,
    #[command(flatten)]
    pub server: Server,
}

// How to talk to the server. A doc comment would become the help of each command.
#[derive(Debug, clap::Args)]
pub(super) struct Server {
    /// The protocol's version: 3 or 4.1
    #[arg(long, value_name = "VERSION", default_value_t)]
    nfs_version: Version,
    /// Version 3: the TCP port of the server's MOUNT service [default: ask its rpcbind]
    #[arg(long, value_name = "PORT", value_parser = number::port)]
    mount_port: Option<u16>,
    /// How long to wait for a server that falls silent or restarts
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = number::duration)]
    timeout: Duration,
    /// Act as this user, with no further groups [default: this process's]
    #[arg(long, value_name = "NUMBER")]
    uid: Option<u32>,
    /// Act as this group, with no further groups [default: this process's]
    #[arg(long, value_name = "NUMBER")]
    gid: Option<u32>,
}

pub(super) struct RemotePath {
    pub client: Client,
    pub path: PathBuf,
    pub device: String,
    server: SocketAddr,
    pub version: Version,
    json: bool,
}

impl Url {
    pub(super) fn with(
        &self,
        common: &Common,
        work: impl FnOnce(&mut RemotePath) -> Result<()>,
    ) -> Result<()> {
        self.server.with_all(std::slice::from_ref(&self.url), common, |remote, _| work(remote))
    }
}

impl Server {
    /// Connects, does `work` with the paths of `urls`, and ends the session. The first path is the report's.
    pub(super) fn with_all(
        &self,
        urls: &[OsString],
        common: &Common,
        work: impl FnOnce(&mut RemotePath, &[PathBuf]) -> Result<()>,
    ) -> Result<()> {
        let (server, paths) = url::parse(urls)?;
        let version = self.nfs_version;
        let mut config = ClientConfig::new().version(version).timeout(self.timeout);
        if let Some(port) = self.mount_port {
            config = config.mount_port(port);
        }
        if let Some(uid) = self.uid {
            config = config.uid(uid);
        }
        if let Some(gid) = self.gid {
            config = config.gid(gid);
        }
        let endpoint = common.endpoint()?;
        let device = endpoint.route(None, server)?.name().to_owned();
        let client = Client::connect(endpoint, server, config)?;
        let json = common.json;
        let path = paths[0].clone();
        let mut remote = RemotePath { client, path, device, server, version, json };
        let outcome = work(&mut remote, &paths).map_err(|error| url::explain(error, &paths));
        // A server that has fallen silent is not waited for twice.
        if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
            let client = remote.client;
            // After a failure, calls may still be in flight.
            let closing = async {
                if outcome.is_ok() {
                    client.close_for_exit_async().await
                } else {
                    client.close_async().await
                }
            };
            if let Err(error) = pinwise_runtime::block_on(CLOSING, closing) {
                remark("warning", error.context("the server will remember this client a while"));
            }
        }
        outcome
    }
}

impl RemotePath {
    pub(super) fn wants_json(&self) -> bool {
        self.json
    }

    /// Prints `text`, or as JSON `fields` with what every command reports.
    pub(super) fn report(&self, text: String, mut fields: Value) {
        if !self.json {
            return print(&text);
        }
        fields["device"] = json!(self.device);
        fields["server"] = json!(self.server);
        fields["nfs_version"] = json!(self.version.to_string());
        put_name(&mut fields, "path", &self.path);
        print_json(&fields);
    }
}
