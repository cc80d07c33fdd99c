//! How far each RDMA card is from a GPU. In sysfs a device's real path lists the host bridge and
//! every bridge above it, so this only compares paths.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

/// What lies between a GPU and a card. The nearer compares as less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Distance {
    /// Only PCIe switches (`PIX` or `PXB` in `nvidia-smi topo`).
    Switch,
    /// One of the processor's host bridges (`PHB`).
    HostBridge,
    /// Two host bridges of one NUMA node (`NODE`).
    NumaNode,
    /// The link between NUMA nodes (`SYS`).
    System,
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Switch => "behind the same PCIe switch",
            Self::HostBridge => "on the same host bridge",
            Self::NumaNode => "on another host bridge",
            Self::System => "on another NUMA node",
        })
    }
}

/// An RDMA card, as seen from a GPU. The nearer compares as less.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct NearbyCard {
    /// What lies between them.
    pub distance: Distance,
    /// The steps up and down the PCI tree from one to the other.
    pub hops: usize,
    /// The device's name, such as `mlx5_0`.
    pub name: String,
}

/// `[domain:]bus:device[.function]` as sysfs spells it. `nvidia-smi` prints a domain of 8 digits.
pub(crate) fn canonical(text: &str) -> Option<String> {
    let text = text.trim();
    let (place, function) = text.split_once('.').unwrap_or((text, "0"));
    let hex = |digits| u32::from_str_radix(digits, 16).ok();
    let numbers: Vec<u32> = place.split(':').map(hex).collect::<Option<_>>()?;
    let (domain, bus, device) = match numbers[..] {
        [bus, device] => (0, bus, device),
        [domain, bus, device] => (domain, bus, device),
        _ => return None,
    };
    let function = hex(function)?;
    (bus < 256 && device < 32 && function < 8)
        .then(|| format!("{domain:04x}:{bus:02x}:{device:02x}.{function}"))
}

/// A device's place in the PCI tree.
struct Place {
    /// From its host bridge down to itself.
    path: Vec<String>,
    /// Empty or -1 where the kernel knows of none.
    numa_node: String,
}

impl Place {
    fn of(link: PathBuf) -> Option<Self> {
        let real = link.canonicalize().ok()?;
        let names = real.iter().map(|name| name.to_string_lossy().into_owned());
        let is_host_bridge = |name: &String| name.starts_with("pci") && name.contains(':');
        let path: Vec<_> = names.skip_while(|name| !is_host_bridge(name)).collect();
        let numa_node = fs::read_to_string(real.join("numa_node")).unwrap_or_default();
        (!path.is_empty()).then_some(Self { path, numa_node })
    }
}

pub(crate) fn nearest_cards(sysfs: &Path, bus_id: &str) -> Vec<NearbyCard> {
    let Some(gpu) = Place::of(sysfs.join("bus/pci/devices").join(bus_id)) else {
        return Vec::new();
    };
    let entries = fs::read_dir(sysfs.join("class/infiniband")).into_iter().flatten().flatten();
    let mut cards = Vec::new();
    for entry in entries {
        let Some(card) = Place::of(entry.path().join("device")) else { continue };
        let shared = gpu.path.iter().zip(&card.path).take_while(|(a, b)| a == b).count();
        let distance = match shared {
            0 if gpu.numa_node == card.numa_node => Distance::NumaNode,
            0 => Distance::System,
            1 => Distance::HostBridge,
            _ => Distance::Switch,
        };
        let hops = gpu.path.len() + card.path.len() - 2 * shared;
        let name = entry.file_name().to_string_lossy().into_owned();
        cards.push(NearbyCard { distance, hops, name });
    }
    cards.sort();
    cards
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn every_usual_spelling_of_an_address_is_the_same() {
        for text in ["0000:3b:00.0", "00000000:3B:00.0", "3b:00.0", "3B:00", " 0:3b:0\n"] {
            assert_eq!(canonical(text).as_deref(), Some("0000:3b:00.0"), "{text}");
        }
        for text in ["", "3b", "3b:20", "100:00.0", "3b:00.8", "0:0:3b:00.0", "../3b:00"] {
            assert_eq!(canonical(text), None, "{text}");
        }
    }

    #[test]
    fn cards_are_ranked_by_what_lies_between() {
        let root = tempfile::tempdir().unwrap();
        let add = |link: &str, path: &str, node: &str| {
            let real = root.path().join("devices").join(path);
            fs::create_dir_all(&real).unwrap();
            fs::write(real.join("numa_node"), node).unwrap();
            let link = root.path().join(link);
            fs::create_dir_all(link.parent().unwrap()).unwrap();
            symlink(real, link).unwrap();
        };
        add("bus/pci/devices/0000:1b:00.0", "pci0000:17/port/up/down0/inner/down0/gpu", "0");
        for (name, path, node) in [
            ("a", "pci0000:97/port/card", "1"),
            ("b", "pci0000:3a/port/card", "0"),
            ("c", "pci0000:17/port2/card", "0"),
            ("d", "pci0000:17/port/up/down1/card", "0"),
            ("e", "pci0000:17/port/up/down0/inner/down1/card", "0"),
            ("rxe0", "virtual/net/eth0", ""),
        ] {
            add(&format!("class/infiniband/{name}/device"), path, node);
        }
        let cards = nearest_cards(root.path(), "0000:1b:00.0");
        let found: Vec<_> = cards.iter().map(|card| (&*card.name, card.distance)).collect();
        let expected = [
            ("e", Distance::Switch),
            ("d", Distance::Switch),
            ("c", Distance::HostBridge),
            ("b", Distance::NumaNode),
            ("a", Distance::System),
        ];
        assert_eq!(found, expected);
        assert_eq!(nearest_cards(root.path(), "0000:1c:00.0"), []);
    }
}
