//! NFS, MOUNT and rpcbind: the real client, through the real gateway, against a server that lies.

#![no_main]

mod replies;
mod server;
mod trees;

use std::{io::Cursor, os::unix::ffi::OsStrExt, time::Duration};

use pinwise::Result;
use pinwise_fuzz::{Input, PATIENCE, assert_printable, audited, loopback, pattern};
use pinwise_nfs::{Client, ClientConfig, Credentials, GatewayConfig, Version, fuzzing};

use self::server::{SERVER, script};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    fuzzing::records(bytes);
    let mut input = Input::new(bytes);
    let kind = input.byte() % 4;
    let size = input.size(40_000);
    server::begin(input, size);
    match kind {
        0 => {}
        1 => {
            let rpcbind = script().input.pick(&SERVER[..]);
            let found = fuzzing::find_port(rpcbind, PATIENCE);
            assert!(!is_honest() || found.unwrap() == Some(replies::PORT));
        }
        _ => talk(if kind == 2 { Version::V3 } else { Version::V4_1 }, size),
    }
});

fn is_honest() -> bool {
    script().input.faults == 0
}

/// An honest server's calls succeed, and no error carries a server's text raw.
#[track_caller]
fn judge<T>(outcome: Result<T>) -> Option<T> {
    outcome
        .inspect_err(|error| {
            assert!(!is_honest(), "{error}");
            assert_printable(&format!("{error:#}"));
        })
        .ok()
}

fn talk(version: Version, size: usize) {
    audited(16 << 20, |device| {
        let gateway = GatewayConfig::new().start(device, loopback(), SERVER[0]).unwrap();
        audited(1 << 20, |device| {
            let mut config = ClientConfig::new().version(version).timeout(PATIENCE);
            if version == Version::V3 {
                config = config.mount_port(SERVER[0].port());
            }
            let config = config.credentials(Credentials::new("host", 1, 1, []));
            let Some(client) = judge(Client::connect(device, gateway.local_addr(), config)) else {
                return;
            };
            for _ in 0..6 {
                let Some(step) = script().input.step(10) else { break };
                judge(operate(&client, step, size));
            }
            judge(client.close());
        });
        gateway.shutdown(Duration::ZERO).unwrap();
    });
}

fn operate(client: &Client, step: u8, size: usize) -> Result<()> {
    match step {
        0 => client.stat("/d/../l").map(drop),
        1 => client.read_link("/l").map(drop),
        2 => client.list("/d").map(|entries| {
            for name in entries.iter().map(|entry| entry.name.as_bytes()) {
                assert!(
                    !matches!(name, b"" | b"." | b"..")
                        && !name.contains(&b'/')
                        && !name.contains(&0)
                );
            }
        }),
        3 => {
            let mut reader = client.open("/l")?;
            let mut all = Vec::new();
            let stated = reader.attributes().size;
            while let Some(piece) = reader.read()? {
                all.extend_from_slice(piece);
                assert!(all.len() as u64 <= stated, "it read past the end");
            }
            assert!(!is_honest() || all == pattern(0, size), "a read went wrong");
            Ok(())
        }
        4 | 5 => {
            script().written.clear();
            let path = if step == 4 { "/d/f" } else { "/d/x" };
            let len = client.put(path, Cursor::new(pattern(0, size)), 0o4644)?;
            assert_eq!(len, size as u64);
            assert!(!is_honest() || script().written == pattern(0, size), "a write went wrong");
            Ok(())
        }
        6 => client.create_dir_all("/d/x", 0o755),
        7 => client.remove_all("/d"),
        8 => trees::get(client, size),
        _ => trees::put(client, size),
    }
}
