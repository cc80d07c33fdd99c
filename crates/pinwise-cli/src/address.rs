//! Hosts and URLs as people type them. Resolving a name may block on DNS.

use std::net::SocketAddr;

use pinwise::{Error, Result};
pub(crate) use pinwise_base::address::{port_alone, resolve, resolve_all, resolve_local};

/// The addresses of a repeated `--listen`.
pub(crate) fn resolve_each(texts: &[String], default_port: u16) -> Result<Vec<SocketAddr>> {
    texts.iter().map(|text| resolve_local(text, Some(default_port))).collect()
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
