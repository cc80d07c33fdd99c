//! The client on `soft`, against a server that can be made to misbehave.

mod copies;
mod faults;
mod mock;
mod names;
mod profiles;
mod transfers;
mod trees;

use std::{fmt::Debug, time::Duration};

use pinwise::{Error, Result};
use pinwise_nfs::{Client, ClientConfig, Version};
use rustix::io::Errno;

use crate::mock::Mock;

fn config(mock: &Mock, version: Version) -> ClientConfig {
    let config = ClientConfig::new().version(version).timeout(Duration::from_secs(60));
    if version == Version::V3 { config.mount_port(mock.mount_port) } else { config }
}

fn connect_with(mock: &Mock, config: ClientConfig) -> Client {
    Client::connect(pinwise_testing::device(), mock.address, config).unwrap()
}

fn connect(mock: &Mock, version: Version) -> Client {
    connect_with(mock, config(mock, version))
}

fn each_version(test: impl Fn(&Mock, Version)) {
    for version in [Version::V3, Version::V4_1] {
        println!("version {version}");
        test(&Mock::start(), version);
    }
}

fn each_client(test: impl Fn(&Mock, &Client)) {
    each_version(|mock, version| test(mock, &connect(mock, version)));
}

fn get(client: &Client, path: &str) -> Result<Vec<u8>> {
    let mut reader = client.open(path)?;
    let mut all = Vec::new();
    while let Some(bytes) = reader.read()? {
        all.extend_from_slice(bytes);
    }
    Ok(all)
}

#[track_caller]
fn fails_with(result: Result<impl Debug>, errno: Errno) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.raw_os_error(), Some(errno.raw_os_error()), "{error}");
    error
}

#[track_caller]
fn fails_saying<T>(result: Result<T>, words: &str) -> Error {
    let error = result.err().expect("it fails");
    assert!(format!("{error:#}").contains(words), "{error:#}");
    error
}
