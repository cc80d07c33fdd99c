//! `pinwise devices`, and opening the device that `--device` names. It queries devices, and creates
//! no queue on them.

use pinwise::{Budget, ByteSize, Capabilities, Cards, Device, GidEntry, Port, Result};
use serde_json::{Map, Value, json};

use crate::output::print;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Show this device alone
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
}

/// Opens the device that `--device` names, or the default one.
pub(crate) fn open(name: Option<&str>) -> Result<Device> {
    name.map_or_else(Device::open_default, |name| Device::open(name.trim()))
}

/// The devices that `--device` lists, or else every card, charged to the owner called `owner`.
pub(crate) fn cards(name: Option<&str>, owner: &str) -> Result<Cards> {
    Cards::named(
        name.iter().flat_map(|list| list.split(',')).map(str::trim),
        &Budget::process().owner(owner),
    )
}

pub(crate) fn gid_json(entry: &GidEntry) -> Value {
    json!({
        "index": entry.index,
        "gid": entry.gid.to_string(),
        "kind": entry.kind.to_string(),
        "interface": entry.interface,
    })
}

pub(crate) fn features(limits: &Capabilities) -> Vec<String> {
    limits.features.names().map(str::to_ascii_lowercase).collect()
}

pub(crate) fn limits(limits: &Capabilities) -> [(&'static str, u64); 19] {
    [
        ("queue_pairs", limits.max_queue_pairs.into()),
        ("queue_depth", limits.max_queue_depth.into()),
        ("segments", limits.max_segments.into()),
        ("read_segments", limits.max_read_segments.into()),
        ("completion_queues", limits.max_completion_queues.into()),
        ("completion_entries", limits.max_completion_entries.into()),
        ("completion_vectors", limits.completion_vectors.into()),
        ("shared_receives", limits.max_shared_receives.into()),
        ("shared_segments", limits.max_shared_segments.into()),
        ("regions", limits.max_regions.into()),
        ("region_bytes", limits.max_region_bytes),
        ("windows", limits.max_windows.into()),
        ("domains", limits.max_domains.into()),
        ("message_bytes", limits.max_message_bytes.into()),
        ("initiator_depth", limits.max_initiator_depth.into()),
        ("responder_depth", limits.max_responder_depth.into()),
        ("request_data_bytes", limits.max_request_data.into()),
        ("accept_data_bytes", limits.max_accept_data.into()),
        ("reject_data_bytes", limits.max_reject_data.into()),
    ]
}

/// A device as it is now.
struct Snapshot {
    device: Device,
    ports: Vec<(Port, Vec<GidEntry>)>,
}

impl Snapshot {
    fn new(name: &str) -> Result<Self> {
        let device = open(Some(name))?;
        let ports = (1..=device.info().ports).map(|n| Ok((device.port(n)?, device.gids(n)?)));
        Ok(Self { ports: ports.collect::<Result<_>>()?, device })
    }

    fn features(&self) -> Vec<String> {
        features(self.device.capabilities())
    }

    fn json(&self) -> Value {
        let info = self.device.info();
        let ports = self.ports.iter().map(|(port, gids)| {
            json!({
                "number": port.number,
                "state": port.state.to_string(),
                "link": port.link.to_string(),
                "mtu": port.mtu.bytes(),
                "lid": port.lid,
                "megabits_per_second": port.megabits_per_second,
                "needs_gid": port.needs_gid,
                "gids": gids.iter().map(gid_json).collect::<Value>(),
            })
        });
        let limits = limits(self.device.capabilities()).map(|(name, n)| (name.into(), n.into()));
        json!({
            "name": info.name,
            "transport": info.transport.to_string(),
            "guid": format!("{:016x}", info.guid),
            "vendor_id": info.vendor_id,
            "part_id": info.part_id,
            "firmware": info.firmware,
            "ports": ports.collect::<Value>(),
            "features": self.features(),
            "limits": Map::from_iter(limits),
        })
    }

    fn table(&self) -> String {
        let info = self.device.info();
        let mut text = format!("{}: {} transport", info.name, info.transport);
        if info.guid != 0 {
            let guid = info.guid;
            let vendor = info.vendor_id;
            let part = info.part_id;
            text += &format!(", GUID {guid:016x}, vendor {vendor:#x}, part {part:#x}");
        }
        if !info.firmware.is_empty() {
            text += &format!(", firmware {}", info.firmware.escape_debug());
        }
        for (port, gids) in &self.ports {
            let Port { number, state, link, mtu, lid, .. } = port;
            text += &format!("\n  port {number}: {state}, {link}, MTU {}", mtu.bytes());
            if *lid != 0 {
                text += &format!(", LID {lid:#x}");
            }
            if let Some(rate) = port.megabits_per_second {
                text += &format!(", {} Gb/s", f64::from(rate) / 1e3);
            }
            for GidEntry { index, gid, kind, interface, .. } in gids {
                let interface = interface.as_deref().unwrap_or("-").escape_debug();
                text += &format!("\n    GID {index:<3} {gid:<39} {kind:<10} {interface}");
            }
        }
        let limits = limits(self.device.capabilities()).map(|(name, most)| {
            match name.strip_suffix("_bytes") {
                Some(name) => format!("{name:<19}{:>11}", ByteSize(most)),
                None => format!("{name:<19}{most:>11}"),
            }
        });
        for (title, cells) in [("features", &self.features()[..]), ("limits", &limits)] {
            text += &format!("\n  {title}");
            for row in cells.chunks(2) {
                let row: String = row.iter().map(|cell| format!("    {cell:<30}")).collect();
                text += &format!("\n{}", row.replace('_', " ").trim_end());
            }
        }
        text + "\n"
    }
}

/// A device that does not open is an error, but only after the others are shown.
pub(crate) fn run(args: &Args) -> Result<()> {
    let names = match &args.device {
        Some(name) => vec![name.clone()],
        None => [Device::list()?, vec![Device::SHM.into()]].concat(),
    };
    let snapshots: Vec<_> = names.iter().map(|name| Snapshot::new(name)).collect();
    let opened = snapshots.iter().flatten();
    print(&if args.json {
        format!("{}\n", json!({ "devices": opened.map(Snapshot::json).collect::<Value>() }))
    } else {
        opened.map(Snapshot::table).collect::<Vec<_>>().join("\n")
    });
    snapshots.into_iter().try_for_each(|snapshot| snapshot.map(drop))
}
