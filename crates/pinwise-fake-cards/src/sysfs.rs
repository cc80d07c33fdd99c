//! Writes the files that stand for a machine's `/sys` and `/dev`.

use std::{fs, io, os::unix::fs::symlink, path::Path};

use crate::{
    Adapter, Setup,
    card::{GID_TABLE_LEN, Link},
    kernel::drivers,
};

fn write(directory: &Path, name: &str, text: impl AsRef<str>) -> io::Result<()> {
    let path = directory.join(name);
    fs::create_dir_all(path.parent().unwrap_or(directory))?;
    fs::write(path, format!("{}\n", text.as_ref()))
}

/// Bytes in hexadecimal, two to a group.
fn groups(bytes: &[u8]) -> String {
    let groups: Vec<_> = bytes.chunks(2).map(|b| format!("{:02x}{:02x}", b[0], b[1])).collect();
    groups.join(":")
}

pub(crate) fn create(root: &Path, setup: &Setup) -> io::Result<()> {
    write(root, "sys/class/infiniband_verbs/abi_version", "6")?;
    write(root, "sys/class/misc/rdma_cm/abi_version", "4")?;
    write(root, "dev/infiniband/rdma_cm", "")?;
    setup.adapters.iter().try_for_each(|adapter| add(root, setup, adapter))
}

fn add(root: &Path, setup: &Setup, adapter: &Adapter) -> io::Result<()> {
    let identity = drivers::of(adapter.card).identity();
    let node = format!("uverbs{}", adapter.index);
    write(root, &format!("dev/infiniband/{node}"), "")?;

    let function = root.join(format!("sys/devices/fake/0000:f{:x}:00.0", adapter.index));
    let (vendor, part) = identity.pci;
    write(&function, "vendor", format!("{vendor:#06x}"))?;
    write(&function, "device", format!("{part:#06x}"))?;
    write(&function, "numa_node", "-1")?;
    let alias = format!("pci:v{vendor:08X}d{part:08X}sv00000000sd00000000bc02sc00i00");
    write(&function, "modalias", alias)?;
    // On InfiniBand this stands for the interface of IPoIB.
    fs::create_dir_all(function.join("net/lo"))?;
    let module = root.join("sys/bus/pci/drivers").join(identity.module);
    fs::create_dir_all(&module)?;
    symlink(module, function.join("driver"))?;

    let verbs = root.join("sys/class/infiniband_verbs").join(&node);
    write(&verbs, "ibdev", &adapter.name)?;
    write(&verbs, "abi_version", identity.abi_version.to_string())?;
    // With this number rdma-core takes any character device for the node.
    write(&verbs, "dev", "0:0")?;
    symlink(&function, verbs.join("device"))?;
    fs::create_dir(function.join("infiniband_verbs"))?;
    symlink(&verbs, function.join("infiniband_verbs").join(&node))?;

    let device = root.join("sys/class/infiniband").join(&adapter.name);
    let (number, kind) = drivers::node_type(adapter.card);
    write(&device, "node_type", format!("{number}: {kind}"))?;
    write(&device, "node_guid", groups(&adapter.guid()))?;
    write(&device, "node_desc", "a fake card, for tests")?;
    write(&device, "board_id", "FAKE")?;
    write(&device, "fw_ver", "0.0.0")?;
    symlink(&function, device.join("device"))?;
    (1..=adapter.ports).try_for_each(|number| add_port(&device, number, setup, adapter))
}

fn add_port(device: &Path, number: u8, setup: &Setup, adapter: &Adapter) -> io::Result<()> {
    let port = &device.join(format!("ports/{number}"));
    let link = adapter.card.link();
    let layer = match link {
        Link::InfiniBand => "InfiniBand",
        Link::Roce | Link::Iwarp => "Ethernet",
        Link::Efa => "Unknown",
    };
    write(port, "link_layer", layer)?;
    write(port, "state", "4: ACTIVE")?;
    write(port, "phys_state", "5: LinkUp")?;
    write(port, "rate", if adapter.xdr { "800 Gb/sec (4X XDR)" } else { "100 Gb/sec (4X EDR)" })?;
    write(port, "lid", format!("{:#x}", adapter.lid(number)))?;
    for (index, pkey) in setup.pkeys().iter().enumerate() {
        write(port, &format!("pkeys/{index}"), format!("{pkey:#06x}"))?;
    }
    let gids = adapter.gids(number);
    for index in 0..GID_TABLE_LEN {
        let Some(entry) = gids.get(index) else {
            write(port, &format!("gids/{index}"), groups(&[0; 16]))?;
            continue;
        };
        write(port, &format!("gids/{index}"), groups(&entry.gid))?;
        let kind = if entry.is_roce_v2 { "RoCE v2" } else { "IB/RoCE v1" };
        write(port, &format!("gid_attrs/types/{index}"), kind)?;
        if layer == "Ethernet" {
            write(port, &format!("gid_attrs/ndevs/{index}"), "lo")?;
        }
    }
    Ok(())
}
