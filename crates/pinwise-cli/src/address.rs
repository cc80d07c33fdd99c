//! Hosts and URLs as people type them. Resolving a name may block on DNS.

use std::net::{SocketAddr, ToSocketAddrs};

use pinwise::{Error, ErrorKind, Result};

/// The addresses of `HOST`, `HOST:PORT`, `IPV6`, `[IPV6]` or `[IPV6]:PORT`, IPv4 first.
pub(crate) fn resolve_all(host: &str, default_port: u16) -> Result<Vec<SocketAddr>> {
    let host = host.trim();
    let unbracketed = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let has_port = host.contains("]:") || host.matches(':').count() == 1;
    let found = if has_port {
        host.to_socket_addrs()
    } else {
        (unbracketed.unwrap_or(host), default_port).to_socket_addrs()
    };
    let mut addresses: Vec<_> =
        found.map_err(|cause| Error::os(format_args!("cannot resolve {host:?}"), cause))?.collect();
    addresses.sort_by_key(SocketAddr::is_ipv6);
    Ok(addresses)
}

/// The first of [`resolve_all`].
pub(crate) fn resolve(host: &str, default_port: u16) -> Result<SocketAddr> {
    let first = resolve_all(host, default_port)?.into_iter().next();
    first.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("{host:?} has no address")))
}

/// One address for each of `hosts`.
pub(crate) fn resolve_each(hosts: &[String], default_port: u16) -> Result<Vec<SocketAddr>> {
    hosts.iter().map(|host| resolve(host, default_port)).collect()
}

/// The server of `SCHEME://HOST[:PORT]/PATH`, and what follows the slash, as it was typed.
pub(crate) fn url<'a>(
    text: &'a str,
    scheme: &str,
    default_port: u16,
) -> Result<(SocketAddr, &'a str)> {
    // Nothing is trimmed from the end, where any byte may belong to a name.
    let line = text.trim_start();
    let rest = line.split_once("://").filter(|(given, _)| given.eq_ignore_ascii_case(scheme));
    match rest.map(|(_, rest)| rest.split_once('/').unwrap_or((rest, ""))) {
        Some((host, path)) if !host.is_empty() => Ok((resolve(host, default_port)?, path)),
        _ => Err(Error::invalid_input(format!(
            "{text:?} is not a URL such as {scheme}://HOST[:PORT]/NAME"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_spellings_agree() {
        for host in ["::1", "[::1]", "[::1]:20049", " [::1]:20049\r\n"] {
            assert_eq!(resolve(host, 20049).unwrap().to_string(), "[::1]:20049", "{host}");
        }
        for text in ["nfs://127.0.0.1/a/é b", " NFS://127.0.0.1:9/a/é b"] {
            assert_eq!(url(text, "nfs", 9).unwrap(), (([127, 0, 0, 1], 9).into(), "a/é b"));
        }
    }

    #[test]
    fn a_name_keeps_its_last_bytes() {
        assert_eq!(url("rnbd://127.0.0.1/disk \r\n", "rnbd", 9).unwrap().1, "disk \r\n");
    }

    #[test]
    fn what_is_not_understood_is_refused() {
        for text in ["127.0.0.1/a", "rnbd://127.0.0.1/a", "nfs:///a", "nfs://127.0.0.1:70000/a"] {
            assert!(url(text, "nfs", 9).is_err(), "{text}");
        }
    }
}
