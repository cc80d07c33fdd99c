//! Which cores a test runs on. Its memory follows, as the kernel takes pages from the node of the
//! thread that first touches them.

use std::{fs, path::Path};

use pinwise::{Error, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::Settings;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    pub cores: Vec<usize>,
    pub node: Option<u32>,
}

/// Gives the calling thread its former cores back when it is dropped.
pub(crate) struct AffinityGuard(CpuSet);

impl Drop for AffinityGuard {
    fn drop(&mut self) {
        let _ = sched_setaffinity(None, &self.0);
    }
}

fn affinity() -> Result<CpuSet> {
    sched_getaffinity(None).map_err(|errno| Error::os("cannot list this thread's cores", errno))
}

fn listed(set: &CpuSet) -> Vec<usize> {
    (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect()
}

/// Confines the calling thread, and those that it starts, to `cores`.
pub(crate) fn confine(cores: &[usize]) -> Result<AffinityGuard> {
    let placed = AffinityGuard(affinity()?);
    let mut set = CpuSet::new();
    for &core in cores.iter() {
        set.set(core);
    }
    // The kernel drops unusable cores without a word, unless none is left.
    let granted = if sched_setaffinity(None, &set).is_ok() { affinity()? } else { CpuSet::new() };
    match cores.iter().find(|&&core| !granted.is_set(core)) {
        Some(core) => {
            let message = format!("cannot run on core {core}: it is absent, or outside the cpuset");
            let help = format!("this process runs on {:?}", listed(&placed.0));
            Err(Error::invalid_input(message).with_help(help))
        }
        None => Ok(placed),
    }
}

impl Placement {
    pub(crate) fn choose(settings: &Settings, device: &str) -> Result<Self> {
        Self::among(listed(&affinity()?), Path::new("/sys"), settings, device)
    }

    fn among(allowed: Vec<usize>, sysfs: &Path, settings: &Settings, device: &str) -> Result<Self> {
        if !settings.cores.is_empty() {
            return Ok(Self { cores: settings.cores.clone(), node: None });
        }
        let text =
            fs::read_to_string(sysfs.join(format!("class/infiniband/{device}/device/numa_node")));
        // A device with no node has -1 there, which does not parse.
        let device_node = text.ok().and_then(|text| text.trim().parse().ok());
        let node = settings.numa_node.or(device_node.filter(|_| settings.follow_device));
        let on_node = |core: &usize| {
            node.is_some_and(|n| {
                sysfs.join(format!("devices/system/node/node{n}/cpu{core}")).exists()
            })
        };
        let cores: Vec<usize> = allowed.iter().copied().filter(on_node).collect();
        match settings.numa_node {
            _ if !cores.is_empty() => Ok(Self { cores, node }),
            None => Ok(Self { cores: allowed, node: None }),
            Some(node) => Err(Error::invalid_input(format!(
                "NUMA node {node} has none of this process's cores, {allowed:?}"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;

    #[test]
    fn a_test_moves_to_its_devices_node_unless_told_otherwise() {
        let sysfs = tempfile::tempdir().unwrap();
        let folders = ["node0/cpu0", "node0/cpu1", "node1/cpu2", "node1/cpu3"];
        let nodes = sysfs.path().join("devices/system/node");
        let card = sysfs.path().join("class/infiniband/card/device");
        for folder in folders.iter() {
            fs::create_dir_all(nodes.join(folder)).unwrap();
        }
        fs::create_dir_all(&card).unwrap();
        fs::write(card.join("numa_node"), "1\n").unwrap();
        let place = |allowed: &[usize], options: Options| {
            let settings = Settings::new("write-bw".parse().unwrap(), &options).unwrap();
            let placement = Placement::among(allowed.to_vec(), sysfs.path(), &settings, "card");
            placement.ok().map(|placement| (placement.cores, placement.node))
        };
        let all = [0, 1, 2, 3];
        let none = Options::default;
        assert_eq!(place(&all, none()), Some((vec![2, 3], Some(1))));
        assert_eq!(place(&[1], none()), Some((vec![1], None)));
        assert_eq!(place(&all, Options { no_numa: true, ..none() }), Some((all.to_vec(), None)));
        assert_eq!(
            place(&all, Options { numa_node: Some(0), ..none() }),
            Some((vec![0, 1], Some(0)))
        );
        assert_eq!(place(&all, Options { numa_node: Some(7), ..none() }), None);
        assert_eq!(place(&all, Options { cores: vec![3, 0], ..none() }), Some((vec![3, 0], None)));
    }
}
