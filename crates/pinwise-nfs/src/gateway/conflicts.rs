//! Finding out who else may take the gateway's fixed source ports.
//!
//! It reads `/proc/sys`, and binds each port for a moment. It sends nothing.

use std::{fs, io, net::SocketAddr, ops::RangeInclusive};

use pinwise::{Error, ErrorKind};
use socket2::{Domain, Socket, Type};

use super::dial::{bind_fixed, source_address};

/// How many ports a warning names.
const EXAMPLES: usize = 8;

fn sysctl(name: &str) -> String {
    fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).unwrap_or_default()
}

/// One port, or a first and a last.
fn range(text: &str) -> Option<RangeInclusive<u16>> {
    let mut words = text.split(['-', ' ', '\t', '\n']).filter(|word| !word.is_empty());
    let first = words.next()?.parse().ok()?;
    let last = words.next().map_or(Some(first), |word| word.parse().ok())?;
    Some(first..=last)
}

/// Whether any of `ports` is `handed_out`, and not in the list of `reserved` ones.
fn overlaps(ports: &RangeInclusive<u16>, handed_out: &str, reserved: &str) -> bool {
    let reserved: Vec<_> = reserved.split(',').filter_map(range).collect();
    let is_exposed = |port| ports.contains(&port) && !reserved.iter().any(|it| it.contains(&port));
    range(handed_out).is_some_and(|mut handed_out| handed_out.any(is_exposed))
}

fn taken(ports: &RangeInclusive<u16>, server: SocketAddr) -> Vec<u16> {
    let Ok(source) = source_address(server) else { return Vec::new() };
    let is_taken = |&port: &u16| {
        let socket = Socket::new(Domain::for_address(server), Type::STREAM, None);
        let bound = socket.and_then(|socket| bind_fixed(&socket, source, port));
        bound.is_err_and(|cause| cause.kind() == io::ErrorKind::AddrInUse)
    };
    ports.clone().filter(is_taken).take(EXAMPLES).collect()
}

/// A warning for each way in which others have `ports`, or may get them.
pub(super) fn find(ports: &RangeInclusive<u16>, server: SocketAddr) -> Vec<Error> {
    let ours = format!("{}-{}", ports.start(), ports.end());
    let warning = |what: &str| {
        let effect = "a version 3 client's changes wait while another program has its port";
        Error::new(ErrorKind::AddressInUse, format!("the source ports {ours} {what}: {effect}"))
    };
    let mut warnings = Vec::new();
    let ephemeral = sysctl("net.ipv4.ip_local_port_range");
    if overlaps(ports, &ephemeral, &sysctl("net.ipv4.ip_local_reserved_ports")) {
        let help = format!("add {ours} to net.ipv4.ip_local_reserved_ports");
        warnings.push(warning("overlap net.ipv4.ip_local_port_range").with_help(help));
    }
    // The kernel's own NFS mounts bind these, reserved or not.
    let sunrpc = sysctl("sunrpc.min_resvport") + &sysctl("sunrpc.max_resvport");
    if overlaps(ports, &sunrpc, "") {
        let help = "if this host mounts NFS, set sunrpc.min_resvport above them";
        warnings.push(warning("overlap those of the kernel's NFS client").with_help(help));
    }
    let taken = taken(ports, server);
    if !taken.is_empty() {
        let help = "end the programs that have them, or give the gateway other source ports";
        warnings.push(warning(&format!("include some in use, such as {taken:?}")).with_help(help));
    }
    warnings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reserved_ports_do_not_overlap() {
        for (handed_out, reserved, expected) in [
            ("32768\t60999\n", "\n", false),
            ("1024\t65535\n", "\n", true),
            ("1024\t65535\n", "80,61000-65534\n", true),
            ("1024\t65535\n", "61000-65534,65535\n", false),
            ("", "", false),
        ] {
            assert_eq!(overlaps(&(61000..=65535), handed_out, reserved), expected, "{reserved}");
        }
    }
}
