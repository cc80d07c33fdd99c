//! Hosts and ports as people type them, on the command line, in Rust and in Python. Resolving a name
//! may block on DNS.

use std::net::{self, IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};

use crate::{
    Error, ErrorKind, Result, number,
    system::{routed_address, wildcard},
};

/// The host without its brackets, and the port if there is one.
fn split(text: &str) -> Result<(&str, Option<u16>)> {
    let text = text.trim();
    // Without brackets, all of an IPv6 address's colons are its own.
    let has_port = text.contains("]:") || text.matches(':').count() == 1;
    let (host, port) = match text.rsplit_once(':').filter(|_| has_port) {
        Some((host, port)) => (host, Some(port_of(text, port)?)),
        None => (text, None),
    };
    let unbracketed = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    Ok((unbracketed.unwrap_or(host), port))
}

fn port_of(text: &str, port: &str) -> Result<u16> {
    number::port(port)
        .map_err(|cause| Error::invalid_input(format!("the port of {text:?} is wrong: {cause}")))
}

/// Whether the C library would make an IPv4 address of what is none in full. It reads `20049` as
/// 0.0.78.81, `10.1` as 10.0.0.1, and `192.0.2.010` as 192.0.2.8. No host's name ends in a number.
fn is_short_ipv4(host: &str) -> bool {
    let last_label = host.trim_end_matches('.').rsplit('.').next().unwrap_or(host);
    !host.contains(':') && number::integer(last_label).is_ok() && host.parse::<Ipv4Addr>().is_err()
}

/// The addresses of a name or an IP address, of which there is at least one. Those that this host
/// has a route to come first, and among those IPv4.
pub fn look_up(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    if host.is_empty() {
        return Err(Error::invalid_input("the host is missing")
            .with_help("put its name or address before the port, as in 192.0.2.1:20049"));
    }
    if is_short_ipv4(host) {
        let help = if host.contains('.') {
            "an IPv4 address is four decimal numbers up to 255 without leading zeros, as in 192.0.2.1"
        } else {
            "a port follows its host, as in 192.0.2.1:20049"
        };
        let message = format!("{host:?} is neither a host's name nor an IP address");
        return Err(Error::invalid_input(message).with_help(help));
    }
    let found = net::ToSocketAddrs::to_socket_addrs(&(host, port)).map_err(|cause| {
        Error::os(format_args!("cannot resolve {host:?}"), cause).with_kind(ErrorKind::NotFound)
    })?;
    let mut addresses: Vec<_> = found.collect();
    if addresses.is_empty() {
        return Err(Error::new(ErrorKind::NotFound, format!("{host:?} has no address")));
    }
    addresses.sort_by_cached_key(|&address| (routed_address(address).is_none(), address.is_ipv6()));
    Ok(addresses)
}

/// The addresses of `HOST`, `HOST:PORT`, `IPV6`, `[IPV6]` or `[IPV6]:PORT`, as [`look_up`] gives them.
pub fn resolve_all(text: &str, default_port: u16) -> Result<Vec<SocketAddr>> {
    let (host, port) = split(text)?;
    look_up(host, port.unwrap_or(default_port))
}

/// The first of [`resolve_all`].
pub fn resolve(text: &str, default_port: u16) -> Result<SocketAddr> {
    Ok(resolve_all(text, default_port)?[0])
}

/// The port of `PORT`, `:PORT` or `*:PORT`, if `text` is one of those.
pub fn port_alone(text: &str) -> Result<Option<u16>> {
    match split(text)? {
        (bare, None) if number::integer(bare).is_ok() => port_of(text, bare).map(Some),
        ("" | "*", port) => Ok(port),
        _ => Ok(None),
    }
}

/// Where to listen: what [`resolve`] takes, or a [port alone](port_alone) for [every
/// address](wildcard). Without a `default_port`, the text must have a port.
pub fn resolve_local(text: &str, default_port: Option<u16>) -> Result<SocketAddr> {
    if let Some(port) = port_alone(text)? {
        return Ok(SocketAddr::new(wildcard(), port));
    }
    let (host, port) = split(text)?;
    Ok(look_up(host, port.or(default_port).ok_or_else(|| no_port(text))?)?[0])
}

fn no_port(text: &str) -> Error {
    Error::invalid_input(format!("{text:?} has no port"))
        .with_help("add one, as in 127.0.0.1:9464 or [::1]:9464")
}

/// What stands for one or more socket addresses: the same types as for the standard library's trait of
/// this name, such as `SocketAddr`, `&[SocketAddr]`, `"host:20049"` and `("host", 20049)`.
///
/// That trait hands text to the C library, which reads `10.1` as 10.0.0.1 and `192.0.2.010` as
/// 192.0.2.8. This one refuses such forms, as the program does.
pub trait ToSocketAddrs {
    #[doc(hidden)]
    fn to_query(&self) -> Result<Query<'_>>;
}

/// Addresses as a caller gave them.
#[derive(Clone, Copy, Debug)]
pub enum Query<'a> {
    /// One address.
    One(SocketAddr),
    /// Any number of them.
    Several(&'a [SocketAddr]),
    /// A host that has to be [looked up](look_up), and a port.
    Name(&'a str, u16),
}

impl<'a> Query<'a> {
    fn of(host: &'a str, port: u16) -> Self {
        host.parse().map_or(Self::Name(host, port), |ip| Self::One(SocketAddr::new(ip, port)))
    }

    /// The addresses. Only a name may block, and a single address allocates nothing.
    pub fn resolve(self) -> Result<impl Iterator<Item = SocketAddr> + use<>> {
        let (one, several) = match self {
            Self::One(address) => (Some(address), Vec::new()),
            Self::Several(addresses) => (None, addresses.to_vec()),
            Self::Name(host, port) => (None, look_up(host, port)?),
        };
        Ok(one.into_iter().chain(several))
    }
}

/// Implements the trait for these types, by an expression of the value `$given`.
macro_rules! to_socket_addrs {
    ($($type:ty),*: |$given:ident| $query:expr) => {$(
        impl ToSocketAddrs for $type {
            fn to_query(&self) -> Result<Query<'_>> {
                let $given = self;
                Ok($query)
            }
        }
    )*};
}

to_socket_addrs!(SocketAddr: |address| Query::One(*address));
to_socket_addrs!(
    SocketAddrV4, SocketAddrV6, (IpAddr, u16), (Ipv4Addr, u16), (Ipv6Addr, u16):
    |address| Query::One((*address).into())
);
to_socket_addrs!([SocketAddr]: |all| Query::Several(all));
to_socket_addrs!((&str, u16): |pair| Query::of(pair.0, pair.1));
to_socket_addrs!((String, u16): |pair| Query::of(&pair.0, pair.1));
to_socket_addrs!(str, String: |text| {
    let (host, port) = split(text)?;
    Query::of(host, port.ok_or_else(|| no_port(text))?)
});

impl<T: ToSocketAddrs + ?Sized> ToSocketAddrs for &T {
    fn to_query(&self) -> Result<Query<'_>> {
        (**self).to_query()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_spellings_agree() {
        for text in ["::1", "[::1]", "[::1]:20049", " [::1]:20049\r\n", "0:0:0:0:0:0:0:1"] {
            assert_eq!(resolve(text, 20049).unwrap().to_string(), "[::1]:20049", "{text}");
        }
        for text in ["fe80::1%lo", "fe80::1%1", "[fe80::1%lo]", "[fe80::1%lo]:9", "[FE80::1%1]:9"] {
            assert_eq!(resolve(text, 9).unwrap().to_string(), "[fe80::1%1]:9", "{text}");
        }
        for text in ["20049", ":20049", "*:20049", " 20049\r", "0x4e51"] {
            let expected = SocketAddr::new(wildcard(), 20049);
            assert_eq!(resolve_local(text, None).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn rust_calls_read_text_as_the_program_does() {
        fn first(given: impl ToSocketAddrs) -> Result<String, ErrorKind> {
            let found = given.to_query().and_then(Query::resolve).map_err(|error| error.kind());
            Ok(found?.next().unwrap().to_string())
        }
        assert_eq!(first("localhost:80").unwrap(), "127.0.0.1:80");
        assert_eq!(first(String::from("[fe80::1%lo]:80")).unwrap(), "[fe80::1%1]:80");
        assert_eq!(first(("::1", 80)).unwrap(), "[::1]:80");
        assert_eq!(first((Ipv4Addr::LOCALHOST, 80)).unwrap(), "127.0.0.1:80");
        for text in ["127.1:80", "127.0.0.010:80", "0:80", "127.0.0.1", "::1"] {
            assert_eq!(first(text), Err(ErrorKind::InvalidInput), "{text}");
        }
        assert_eq!(first(("127.1", 80)), Err(ErrorKind::InvalidInput));
    }

    #[test]
    fn no_number_is_taken_for_an_address_by_accident() {
        for text in ["127.1", "127.0.1:9", "0177.0.0.1", "127.0.0.010", "0x7f.1", "1.2.3.256", ""] {
            assert_eq!(resolve(text, 9).unwrap_err().kind(), ErrorKind::InvalidInput, "{text}");
            let refusal = resolve_local(text, Some(9)).unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::InvalidInput, "{text}");
        }
        for text in ["20049", ":20049", "0", "2130706433:9", "0x7f000001", "[1]:9", "[::1]:"] {
            assert_eq!(resolve(text, 9).unwrap_err().kind(), ErrorKind::InvalidInput, "{text}");
        }
        assert!(resolve_local("65536", Some(9)).unwrap_err().to_string().contains("65535"));
        assert!(["node1", "1a", "10.example", "::1.2.3.4"].iter().all(|it| !is_short_ipv4(it)));
    }
}
