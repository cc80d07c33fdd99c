//! Checks of this process's and this machine's limits. They only read, through `sysfs` and `getrlimit`.

use pinwise::{ByteSize, locked_memory_limit, machine_memory};
use pinwise_base::system::{
    MAPPINGS_PER_QUEUE_PAIR, RAISE_DESCRIPTORS, RAISE_LOCKED_MEMORY, RAISE_MAPPINGS,
};
use rustix::process::{Resource, getrlimit};

use super::{Check, Level, Node};

/// Fewer descriptors than this hold back a server on `soft`, which takes one for each connection.
const FEW_DESCRIPTORS: u64 = 4096;
/// The kernel's default.
const USUAL_MAPPINGS: u64 = 65_530;

/// `None` is no limit.
pub(super) struct Limits {
    pub(super) locked: Option<usize>,
    pub(super) memory: usize,
    pub(super) descriptors: Option<u64>,
}

impl Limits {
    pub(super) fn now() -> Self {
        let descriptors = getrlimit(Resource::Nofile).current;
        Self { locked: locked_memory_limit(), memory: machine_memory(), descriptors }
    }

    pub(super) fn locked_memory(&self, has_card: bool, mut check: Check<'_>) {
        let Some(limit) = self.locked else { return check.ok("no limit applies") };
        let may = ByteSize::from(limit);
        let has = ByteSize::from(self.memory);
        let message = format!("may lock {may} of the machine's {has}");
        // The default budget is half of the memory, so a limit above that is never the one to refuse.
        match (limit >= self.memory / 2, has_card) {
            (true, _) => check.ok(message),
            (false, true) => check.found(Level::Warning, message, RAISE_LOCKED_MEMORY),
            (false, false) => {
                check.found(Level::Note, message + "; soft locks none", RAISE_LOCKED_MEMORY)
            }
        }
    }

    pub(super) fn descriptors(&self, mut check: Check<'_>) {
        let Some(limit) = self.descriptors else { return check.ok("no limit applies") };
        let message = format!("may open {limit}; each connection on soft takes one");
        if limit < FEW_DESCRIPTORS {
            check.found(Level::Note, message, RAISE_DESCRIPTORS)
        } else {
            check.ok(message)
        }
    }
}

pub(super) fn mappings(root: &Node, mut check: Check<'_>) {
    let Some(limit) = root.at("proc/sys/vm/max_map_count").number::<u64>() else {
        return check.found(Level::Note, "cannot read vm.max_map_count", "mount /proc");
    };
    let message =
        format!("may have {limit}, enough for {} queue pairs", limit / MAPPINGS_PER_QUEUE_PAIR);
    if limit < USUAL_MAPPINGS {
        check.found(Level::Warning, message, RAISE_MAPPINGS)
    } else {
        check.ok(message)
    }
}

pub(super) fn huge_pages(root: &Node, mut check: Check<'_>) {
    const POOLS: &str = "sys/kernel/mm/hugepages";
    let pool = |pool: &Node| {
        let kib: u64 = pool.name().strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
        let count = |what| pool.at(&format!("{what}_hugepages")).number::<u64>().unwrap_or(0);
        Some((kib, count("free").saturating_sub(count("resv")), count("nr")))
    };
    let pools: Vec<_> = root.at(POOLS).children().iter().filter_map(pool).collect();
    let Some((kib, _, total)) = pools.iter().min_by_key(|(kib, _, total)| (*total == 0, *kib))
    else {
        return check.found(
            Level::Note,
            "the kernel has no pools",
            "use base or transparent huge pages",
        );
    };
    let each = pools
        .iter()
        .map(|(kib, free, all)| format!("{}: {free} of {all} free", ByteSize(kib << 10)));
    let message = each.collect::<Vec<_>>().join("; ");
    if pools.iter().any(|(_, free, _)| *free > 0) {
        return check.ok(message);
    }
    // Enough for 128 MiB.
    let wanted = total + (128 << 10) / kib.clamp(&1, &(128 << 10));
    let remedy = format!(
        "only if you ask for huge pages: `echo {wanted} | sudo tee /{POOLS}/hugepages-{kib}kB/nr_hugepages`"
    );
    check.found(Level::Note, message, remedy);
}

/// The address of a PCI function that is surely an RDMA card, with or without its driver.
pub(super) fn card_on_pci(root: &Node) -> Option<String> {
    const INFINIBAND_CLASSES: [&str; 2] = ["0x0207", "0x0c06"];
    const MELLANOX: &str = "0x15b3";
    let is_card = |function: &&Node| {
        let class = function.at("class").text();
        INFINIBAND_CLASSES.iter().any(|known| class.starts_with(known))
            || (class.starts_with("0x02") && function.at("vendor").text() == MELLANOX)
    };
    root.at("sys/bus/pci/devices").children().iter().find(is_card).map(Node::name)
}

/// Tells a card without its driver from no card.
pub(super) fn no_device(root: &Node, mut check: Check<'_>) {
    match card_on_pci(root) {
        Some(card) => check.found(
            Level::Failure,
            format!("the kernel shows no RDMA device, though there is a card at PCI {card}"),
            "load its RDMA driver, as in `modprobe mlx5_ib`, and read `dmesg`; a container must be given the device",
        ),
        None => check.found(
            Level::Failure,
            "the kernel shows no RDMA device",
            "load the card's RDMA driver; with no card, use `--device soft`, or add Soft-RoCE with `rdma link add rxe0 type rxe netdev NAME`",
        ),
    }
}
