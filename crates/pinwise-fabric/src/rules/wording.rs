//! The words of a finding: what was seen, and what to do about it.

use super::{Reason, Scope, log::Log, norms::Norm, retest::Case};

pub(super) const WRONG_AT_TIMES: &str = "bytes arrived that were not sent, though not every time";

/// Bits a second, as ports are rated.
pub(crate) fn bit_rate(bits_per_second: f64) -> String {
    if bits_per_second >= 999.5e6 {
        format!("{} Gb/s", three_digits(bits_per_second / 1e9))
    } else {
        format!("{} Mb/s", three_digits(bits_per_second / 1e6))
    }
}

pub(crate) fn bandwidth(bytes_per_second: f32) -> String {
    bit_rate(f64::from(bytes_per_second) * 8.0)
}

pub(crate) fn latency(microseconds: f32) -> String {
    format!("{} us", three_digits(microseconds.into()))
}

pub(crate) fn three_digits(value: f64) -> String {
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$}")
}

/// What was seen of a case that stands.
pub(super) fn evidence(case: &Case, norm: &Norm, log: &Log) -> String {
    let figure = case.subject.figure(case.best, log).unwrap_or_default();
    let like = case.yardstick;
    let seen = match case.reason {
        Reason::Slow if figure < norm.relative_floor(like) => {
            let share = 100.0 * figure / like;
            format!("{}, {share:.0}% of the {} of its like", bandwidth(figure), bandwidth(like))
        }
        Reason::Slow => {
            format!("{}, under the minimum of {}", bandwidth(figure), bandwidth(norm.floor(0.0)))
        }
        Reason::HighLatency if figure > norm.relative_ceiling(like) => {
            format!("{}, where its like take {}", latency(figure), latency(like))
        }
        Reason::HighLatency => {
            format!("{}, over the maximum of {}", latency(figure), latency(norm.ceiling(like)))
        }
        Reason::Mtu => "small messages pass, and large ones do not".into(),
        Reason::WrongBytes => "bytes arrived that were not sent".into(),
        _ => log.error(case.best).unwrap_or("no message passes").into(),
    };
    match case.retests.len() {
        0 => format!("{seen} (not retested)"),
        1 => format!("{seen} (retested once)"),
        count if case.reason.is_a_figure() => format!("{seen} (best of {count} retests)"),
        count => format!("{seen} (retested {count} times)"),
    }
}

pub(super) fn remedy(scope: Scope, reason: Reason) -> &'static str {
    use Reason::*;
    use Scope::{Card, Group, Host, Pair, Rail};

    match (reason, scope) {
        (Absent, _) => {
            "check that the host is up, that pinwise was started on it, and that no firewall is between it and the leader"
        }
        (Died, _) => {
            "look in that rank's output and in `dmesg` for a crash, an OOM kill or a reboot"
        }
        (Hung, _) => {
            "look for a stopped process or a stuck driver (`ps`, `dmesg`), and check the host's link to the leader"
        }
        (Failed, _) => "mend what the error names; `pinwise doctor` on that host checks its limits",
        (MissingCard, _) => {
            "compare `lspci` and `dmesg` with a good host's, and reseat the card; the driver numbers the cards that it finds, so the lost one may have had another name"
        }
        (Down, _) => {
            "run `pinwise doctor` there; if the link is down, check the cable, the switch port and, on InfiniBand, the subnet manager; if the port is meant to be unused, name the others with --device"
        }
        (LowRate, _) => {
            "reseat or replace the cable and its transceivers, and compare the switch port's speed and width with its neighbours'"
        }
        (LinkErrors, _) => "clean, reseat or replace the cable and its transceivers",
        (PacketLoss, _) => {
            "look at the discards of this card's switch port, and on RoCE compare its PFC and ECN settings with a good host's"
        }
        (Intermittent, _) => {
            "look for link flaps in `dmesg` and in the switch's log, and reseat or replace the cable"
        }
        (WrongBytes, Pair | Group | Rail) => {
            "keep jobs off these hosts; look for ECC and PCIe errors on them (`dmesg`), and for errors on the switches between them"
        }
        (WrongBytes, Host | Card) => {
            "drain the host; look for ECC and PCIe errors (`dmesg`), and replace the card if its memory is sound"
        }
        (Mtu, Host | Card) => {
            "give the interface (`ip link`) and its switch port the MTU that the other hosts have"
        }
        (Mtu, Pair | Group | Rail) => {
            "raise the MTU of the switch ports along the path to the hosts'; `ping -M do -s SIZE` finds what passes"
        }
        (Unreachable, Host | Card) => {
            "run `pinwise doctor` there, and check its cable, address, routes and firewall, and its switch port's VLAN or partition"
        }
        (Unreachable, Pair) => {
            "check the routes and firewalls of both hosts, and the switches' route between them (`ibtracert`, `traceroute`)"
        }
        (Unreachable, Rail) => {
            "check what all share: the switches, the subnet manager or the routes, and the hosts' firewall rules"
        }
        (Slow, Card) => {
            "run `pinwise doctor` there for the PCIe link's width and speed; look for a rate limit, and try another cable or switch port"
        }
        (Slow, Host) => {
            "check what its cards share: other load, the power profile, the IOMMU and PCIe ACS; `pinwise doctor` there shows the PCIe links"
        }
        (Slow, Rail) => {
            "check the switches of this rail, and the PCIe slot and settings that its cards have on every host"
        }
        (HighLatency, Host | Card) => {
            "look for other load and for power saving (C-states, PCIe ASPM) on the host, and for queues at its switch port"
        }
        (HighLatency, Rail) => {
            "look for other traffic on the switches, and for power saving on the hosts"
        }
        (Slow | HighLatency, Pair) => {
            "trace the route between them (`ibtracert`, `traceroute`), and check the links between its switches for errors and other traffic"
        }
        (Slow | HighLatency | Unreachable, Group) => {
            "find the switch that these share, and check its uplinks and routes"
        }
    }
}
