//! The server and the path that a command works on.

use std::{
    ffi::{OsStr, OsString},
    net::SocketAddr,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    time::Duration,
};

use pinwise::{ErrorKind, Result};
use pinwise_nfs::{Client, ClientConfig, PORT, Version};
use serde_json::{Value, json};

use crate::{
    address,
    copying::put_name,
    number,
    output::{print, print_json, remark},
    service::Common,
};

#[derive(Debug, clap::Args)]
pub(super) struct Url {
    /// The place on the server, as nfs://HOST[:PORT]/PATH; the port is 20049 by default
    url: OsString,
    /// The protocol's version: 3 or 4.1
    #[arg(long, value_name = "VERSION", default_value_t)]
    nfs_version: Version,
    /// Version 3: the TCP port of the server's MOUNT service [default: ask its rpcbind]
    #[arg(long, value_name = "PORT", value_parser = number::port)]
    mount_port: Option<u16>,
    /// How long to wait for a server that falls silent or restarts
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = number::duration)]
    timeout: Duration,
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
    /// A path is bytes, so it is taken from the URL as it was given.
    fn parse(&self) -> Result<(SocketAddr, PathBuf)> {
        let (server, _) = address::url(&self.url.to_string_lossy(), "nfs", PORT)?;
        let path = self.url.as_bytes().splitn(4, |&byte| byte == b'/').nth(3).unwrap_or(b"");
        Ok((server, OsStr::from_bytes(&[b"/", path].concat()).into()))
    }

    /// Connects, does `work`, and ends the session.
    pub(super) fn with(
        &self,
        common: &Common,
        work: impl FnOnce(&mut RemotePath) -> Result<()>,
    ) -> Result<()> {
        let (server, path) = self.parse()?;
        let version = self.nfs_version;
        let mut config = ClientConfig::new().version(version).timeout(self.timeout);
        if let Some(port) = self.mount_port {
            config = config.mount_port(port);
        }
        let endpoint = common.endpoint()?;
        let device = endpoint.route(None, server)?.name().to_owned();
        let client = Client::connect(endpoint, server, config)?;
        let json = common.json;
        let mut remote = RemotePath { client, path, device, server, version, json };
        let outcome = work(&mut remote);
        // A server that has fallen silent is not waited for twice.
        if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
            let closing = remote.client.close_async();
            if let Err(error) = pinwise_runtime::block_on(crate::service::DRAIN, closing) {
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
