//! A place on a server as people type it: `nfs://HOST[:PORT]/PATH`, or `HOST:/PATH` as for `mount`.

use std::{
    ffi::OsStr,
    net::SocketAddr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use pinwise::{Error, ErrorKind, Result};
use pinwise_nfs::PORT;

use crate::address;

const SCHEME: &[u8] = b"nfs://";

/// The host with its port, and the path. A path is bytes, so it is taken as it was given.
fn split(url: &OsStr) -> Option<(&str, &Path)> {
    // Nothing is trimmed from the end, where any byte may belong to a name.
    let line = url.as_bytes().trim_ascii_start();
    let has_scheme =
        line.get(..SCHEME.len()).is_some_and(|start| start.eq_ignore_ascii_case(SCHEME));
    let rest = if has_scheme { &line[SCHEME.len()..] } else { line };
    let slash = rest.iter().position(|&byte| byte == b'/').unwrap_or(rest.len());
    let (host, path) = rest.split_at(slash);
    let host = str::from_utf8(host).ok()?;
    let host = match host.strip_suffix(':') {
        Some(host) if has_scheme => host,
        // That is another scheme's URL.
        Some(_) if path.starts_with(b"//") => return None,
        Some(host) => host,
        None if has_scheme => host,
        None => return None,
    };
    let path = if path.is_empty() { "/".as_ref() } else { OsStr::from_bytes(path) };
    (!host.is_empty()).then_some((host, path.as_ref()))
}

/// The server of all `urls`, and their paths.
pub(super) fn parse(urls: &[impl AsRef<OsStr>]) -> Result<(SocketAddr, Vec<PathBuf>)> {
    let mut server: Option<(&str, SocketAddr)> = None;
    let mut paths = Vec::new();
    for url in urls.iter().map(AsRef::as_ref) {
        let (host, path) = split(url).ok_or_else(|| {
            let forms = "nfs://HOST[:PORT]/PATH or HOST:/PATH";
            Error::invalid_input(format!("{url:?} is not a URL such as {forms}"))
        })?;
        match server {
            None => server = Some((host, address::resolve(host, PORT)?)),
            Some((first, address)) if first == host || address == address::resolve(host, PORT)? => {
            }
            Some((first, _)) => {
                let message = format!("the sources are on two servers, {first:?} and {host:?}");
                return Err(Error::invalid_input(message).with_help("give each its own command"));
            }
        }
        paths.push(path.into());
    }
    let (_, server) = server.expect("a command has a URL");
    Ok((server, paths))
}

/// What other programs would have read in `path`, and is here only a part of a name.
fn hint(path: &Path) -> Option<&'static str> {
    let bytes = path.as_os_str().as_bytes();
    let query = bytes.split(|&byte| byte == b'?').nth(1);
    if query.is_some_and(|query| query.contains(&b'=')) {
        return Some(
            "a URL has no `?` options here, so that is read as a part of the name: give --uid, --gid, \
             --nfs-version or --mount-port",
        );
    }
    if bytes.contains(&b'*') {
        return Some(
            "a path on the server has no wildcards: name each file, or its folder with -r",
        );
    }
    let is_escape = |it: &[u8]| it[0] == b'%' && it[1..].iter().all(u8::is_ascii_hexdigit);
    bytes.windows(3).any(is_escape).then_some(
        "a path has no `%` escapes here: write the character itself, such as a space for %20, in quotes",
    )
}

/// Adds a hint to the error for a name that is not found, if one of `paths` is spelled for another program.
pub(super) fn explain(error: Error, paths: &[PathBuf]) -> Error {
    match paths.iter().find_map(|path| hint(path)) {
        Some(hint) if error.kind() == ErrorKind::NotFound => {
            let help = error.help().map_or(hint.into(), |help| format!("{hint}; {help}"));
            error.with_help(help)
        }
        _ => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_spellings_agree() {
        for (host, address) in [
            ("127.0.0.1", "127.0.0.1:20049"),
            ("127.0.0.1:9", "127.0.0.1:9"),
            ("[::1]", "[::1]:20049"),
            ("[::1]:9", "[::1]:9"),
            ("::1", "[::1]:20049"),
        ] {
            for start in [format!("nfs://{host}"), format!(" NFS://{host}:"), format!("{host}:")] {
                for (typed, path) in [("/a:/é b\n", "/a:/é b\n"), ("/a/.", "/a/."), ("", "/")] {
                    let (server, paths) = parse(&[format!("{start}{typed}")]).unwrap();
                    assert_eq!(server.to_string(), address, "{start}");
                    assert_eq!(paths[0].as_os_str(), path, "{start}");
                }
            }
        }
    }

    #[test]
    fn what_is_not_understood_is_refused() {
        for text in
            ["127.0.0.1/a", "rnbd://127.0.0.1/a", "nfs:///a", ":/a", "127.0.0.1:a", "a/b:/c"]
        {
            assert_eq!(split(text.as_ref()), None, "{text}");
        }
        assert!(parse(&["127.0.0.1:/a", "nfs://127.0.0.1:20049/b"]).is_ok());
        assert!(parse(&["127.0.0.1:/a", "127.0.0.2:/b"]).is_err());
    }
}
