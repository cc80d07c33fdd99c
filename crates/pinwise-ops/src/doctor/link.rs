//! Checks of a card's two links: its ports to the fabric, and PCIe to the processor. They only read `/sys`.

use std::net::Ipv6Addr;

use super::{Check, Level, Node};

/// The words of `4: ACTIVE`.
fn label(file: &Node) -> String {
    let text = file.text();
    text.split_once(": ").map_or("unknown", |(_, label)| label).into()
}

fn is_infiniband(port: &Node) -> bool {
    port.at("link_layer").text() == "InfiniBand"
}

/// Whether the port is active.
pub(super) fn state(port: &Node, mut check: Check<'_>) -> bool {
    let state = label(&port.at("state"));
    let physical = label(&port.at("phys_state"));
    let rate = port.at("rate").text();
    let infiniband = is_infiniband(port);
    let remedy = match (&*state, &*physical) {
        ("ACTIVE" | "ACTIVE_DEFER", _) => {
            let message = format!("active, {}, {rate}", port.at("link_layer").text());
            // On Ethernet the width is made up from the speed, and one lane is no fault.
            if infiniband && rate.contains("(1X") {
                check.found(
                    Level::Warning,
                    message + ": the link came up with one lane",
                    "reseat or replace the cable; `ibportstate` shows the widths that both ends allow",
                )
            } else {
                check.ok(message)
            }
            return true;
        }
        ("INIT" | "ARMED", _) if infiniband => {
            "no subnet manager has configured it: start `opensm` on one host, or the switch's own"
        }
        (_, "Disabled") if infiniband => "enable it with `ibportstate -D 0 PORT enable`",
        _ if infiniband => "check the cable and the switch's port",
        _ => {
            "bring its interface up with `ip link set NAME up` (`rdma link` names it), and check the cable"
        }
    };
    let message = format!("{}, with physical state {physical}", state.to_lowercase());
    check.found(Level::Failure, message, remedy);
    false
}

/// Whether an active port has an address.
pub(super) fn gids(device: &Node, port: &Node, mut check: Check<'_>) -> bool {
    let entry = |file: &Node| {
        let gid = file.text().parse::<Ipv6Addr>().ok()?;
        // An unused entry is zero, on some cards behind the default subnet prefix.
        let unused = gid.is_unspecified() || gid == Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0);
        (!unused).then(|| (file.name(), gid, port.at("gid_attrs/types").at(&file.name()).text()))
    };
    let entries: Vec<_> = port.at("gids").children().iter().filter_map(entry).collect();
    let remedy = "give its interface an address with `ip address add` (`rdma link` names it)";
    let Some((first, ..)) = entries.first() else {
        check.found(Level::Failure, "the GID table is empty", remedy);
        return false;
    };
    let count = entries.len();
    // The kernel gives the type `IB/RoCE v1` to the GIDs of InfiniBand, iWARP and EFA too.
    let is_roce = port.at("link_layer").text() == "Ethernet"
        && label(&device.at("node_type")) != "RNIC"
        && entries.iter().any(|(.., kind)| kind.contains("RoCE"));
    let routable =
        entries.iter().filter(|(_, gid, kind)| kind == "RoCE v2" && !gid.is_unicast_link_local());
    match routable.min_by_key(|(_, gid, _)| gid.to_ipv4_mapped().is_none()) {
        _ if !is_roce => check.ok(format!("{count} in the table, from index {first}")),
        Some((index, gid, _)) => {
            check.ok(format!(
                "{count} in the table; index {index} is {}, RoCE v2",
                gid.to_canonical()
            ));
        }
        None => check.found(
            Level::Warning,
            format!("{count} in the table, but none is RoCE v2 with a routable address"),
            remedy,
        ),
    }
    true
}

/// A software device and a virtual function have no link of their own, and get no finding.
pub(super) fn pcie(device: &Node, mut check: Check<'_>) {
    let link = |which: &str| {
        let read = |what| device.at(&format!("device/{which}_link_{what}")).number::<f64>();
        read("width").zip(read("speed")).filter(|&(width, _)| (1.0..=32.0).contains(&width))
    };
    let Some(((width, speed), (most_width, most_speed))) = link("current").zip(link("max")) else {
        return;
    };
    // The first two generations spend 2 bits in 10 on coding, and later ones about 2 in 130.
    let gigabits = width * speed * if speed < 8.0 { 0.8 } else { 128.0 / 130.0 };
    let rates =
        device.at("ports").children().into_iter().filter_map(|port| port.at("rate").number());
    let fastest_port = rates.fold(0.0, f64::max);
    let found = format!("x{width} at {speed} GT/s, or {gigabits:.0} Gb/s");
    let short = format!("{found}, where the card can do x{most_width} at {most_speed} GT/s");
    if width < most_width {
        let remedy = format!("reseat the card, or move it to a slot with {most_width} lanes wired");
        check.found(Level::Warning, short, remedy);
    } else if speed < most_speed {
        let remedy = "move the card to a slot of its own generation, or raise the slot's speed in the firmware's settings";
        check.found(Level::Warning, short, remedy);
    } else if gigabits < fastest_port {
        let message =
            format!("{found}: the card's most, but less than its port's {fastest_port} Gb/s");
        check.found(Level::Note, message, "expect the bus's rate and not the port's");
    } else {
        check.ok(format!("{found}: the card's most"));
    }
}
