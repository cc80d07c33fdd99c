//! What the machine and the cgroup allow this process.
//!
//! It reads `/proc` and the cgroup file system at each call, and keeps no state.

use std::{fs, path::Path};

/// The machine's memory in bytes, or the limit of this process's cgroup if that is less.
pub fn machine_memory() -> usize {
    let info = rustix::system::sysinfo();
    let ram = (info.totalram as usize).saturating_mul(info.mem_unit as usize);
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit(&groups, Path::new("/sys/fs/cgroup")).map_or(ram, |limit| limit.min(ram))
}

/// The least limit of the process's memory cgroup and those above it, in either version of cgroups.
fn cgroup_limit(groups: &str, root: &Path) -> Option<usize> {
    let limits = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (root.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        // In a container the path may be the host's, and then only the mount's top is there.
        let read = |group: &Path| {
            fs::read_to_string(mount.join(group).join(file)).ok()?.trim().parse().ok()
        };
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(read).min()
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_on_the_way_up_holds() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let file = root.path().join(path);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        };
        write("a/b/c/memory.max", "max\n");
        write("a/b/memory.max", "5000\n");
        write("a/memory.max", "3000\n");
        write("memory/memory.limit_in_bytes", "7000\n");
        assert_eq!(cgroup_limit("0::/a/b/c\n", root.path()), Some(3000));
        assert_eq!(cgroup_limit("0::/\n", root.path()), None);
        assert_eq!(
            cgroup_limit("5:cpu:/a\n4:hugetlb,memory:/host/only\n", root.path()),
            Some(7000)
        );
        assert_eq!(cgroup_limit("", root.path()), None);
    }
}
