//! Finds and opens devices. It compares sysfs with libibverbs' list, so that it can say what is
//! missing when the kernel shows a device that cannot be driven.

use std::{
    fs, io,
    path::{Path, PathBuf},
    slice,
};

use pinwise_verbs::{Error, ErrorKind, Result};

use crate::{
    limits,
    sys::{
        self, Owned,
        verbs::{Context, Device, Verbs},
    },
};

/// A device that has just been opened.
pub(crate) struct Opened {
    pub(crate) verbs: &'static Verbs,
    pub(crate) context: Owned<Context>,
    pub(crate) identity: Device,
}

pub(crate) fn list() -> Result<Vec<String>> {
    Machine(Path::new("/")).list(|| Ok(DeviceList::new()?.names().collect()))
}

pub(crate) fn open(name: &str) -> Result<Opened> {
    let machine = Machine(Path::new("/"));
    machine.require(name)?;
    let driven = DeviceList::new().map_err(|complaint| no_library(name, &complaint))?;
    let index = driven.names().position(|n| n == name).ok_or_else(|| machine.undriven(name))?;
    let verbs = driven.verbs;
    let device = driven.devices()[index];
    // This must come before the first MR or queue, and opening a device makes some to try features.
    crate::fork::protect(verbs)?;
    // SAFETY: the list keeps the device alive until the context does.
    let (identity, context) = unsafe {
        (*device, Owned::create(|| (verbs.ibv_open_device)(device), verbs.ibv_close_device))
    };
    let context = context.map_err(|cause| unopened(name, &sys::text(&identity.dev_name), cause))?;
    Ok(Opened { verbs, context, identity })
}

/// The devices that libibverbs has a driver for.
struct DeviceList {
    verbs: &'static Verbs,
    /// Null where the kernel has no verbs interface.
    list: *mut *mut Device,
    len: usize,
}

impl DeviceList {
    /// Fails with the loader's complaint.
    fn new() -> Result<Self, String> {
        let verbs = Verbs::load().map_err(ToString::to_string)?;
        let mut len = 0;
        // SAFETY: `len` is writable.
        let list = unsafe { (verbs.ibv_get_device_list)(&mut len) };
        Ok(Self { verbs, list, len: len.try_into().unwrap_or(0) })
    }

    fn devices(&self) -> &[*mut Device] {
        if self.list.is_null() {
            return &[];
        }
        // SAFETY: the list has `len` entries until it is freed.
        unsafe { slice::from_raw_parts(self.list, self.len) }
    }

    fn names(&self) -> impl Iterator<Item = String> {
        // SAFETY: the list keeps its devices alive.
        self.devices().iter().map(|&device| sys::text(unsafe { &(*device).name }))
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if !self.list.is_null() {
            // SAFETY: the list came from `ibv_get_device_list`, and is freed once.
            unsafe { (self.verbs.ibv_free_device_list)(self.list) }
        }
    }
}

/// The root of a file system with `sys` and `dev` in it.
struct Machine<'a>(&'a Path);

impl Machine<'_> {
    /// The sorted names in one of sysfs's classes, which is absent until its module is loaded.
    fn class(&self, class: &str) -> Vec<(String, PathBuf)> {
        let entries = fs::read_dir(self.0.join("sys/class").join(class)).into_iter().flatten();
        let named =
            |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into(), entry.path());
        let mut entries: Vec<_> = entries.flatten().map(named).collect();
        entries.sort();
        entries
    }

    fn devices(&self) -> Vec<String> {
        self.class("infiniband").into_iter().map(|(name, _)| name).collect()
    }

    /// `driven` is called only if there is a device: libibverbs may print warnings as it starts.
    fn list(&self, driven: impl FnOnce() -> Result<Vec<String>, String>) -> Result<Vec<String>> {
        let mut devices = self.devices();
        let Some(first) = devices.first() else { return Ok(devices) };
        let driven = driven().map_err(|complaint| no_library(first, &complaint))?;
        if !devices.iter().any(|name| driven.contains(name)) {
            return Err(self.undriven(first));
        }
        // The sort is stable, so each group stays in order of name.
        devices.sort_by_key(|name| !driven.contains(name));
        Ok(devices)
    }

    fn require(&self, name: &str) -> Result<()> {
        let devices = self.devices();
        if devices.iter().any(|device| device == name) {
            return Ok(());
        }
        let present = if devices.is_empty() { "none".into() } else { devices.join(", ") };
        let message = format!("there is no RDMA device named {name:?}: the kernel has {present}");
        Err(Error::new(ErrorKind::NotFound, message))
    }

    /// Why libibverbs does not list a device that the kernel has.
    fn undriven(&self, name: &str) -> Error {
        let serves =
            |path: &Path| fs::read_to_string(path.join("ibdev")).is_ok_and(|n| n.trim() == name);
        match self.class("infiniband_verbs").into_iter().find(|(_, path)| serves(path)) {
            None => missing(name, "the kernel offers programs no interface to it")
                .with_help("load that with `modprobe ib_uverbs`"),
            Some((node, _)) if !self.0.join("dev/infiniband").join(&node).exists() => {
                missing(name, &format!("/dev/infiniband/{node} does not exist")).with_help(
                    "start udev, or give the container the nodes with `--device /dev/infiniband`",
                )
            }
            Some(_) => missing(name, "libibverbs has no driver for it").with_help(
                "install ibverbs-providers (Debian, Ubuntu), a newer libibverbs (Fedora, RHEL) or \
                 the vendor's driver",
            ),
        }
    }
}

fn missing(name: &str, lack: &str) -> Error {
    Error::new(ErrorKind::DriverMissing, format!("cannot use RDMA device {name}: {lack}"))
}

fn no_library(name: &str, complaint: &str) -> Error {
    missing(name, &format!("rdma-core does not load: {complaint}")).with_help(
        "install libibverbs1, ibverbs-providers and librdmacm1 (Debian, Ubuntu), or libibverbs and \
         librdmacm (Fedora, RHEL)",
    )
}

fn unopened(name: &str, node: &str, cause: io::Error) -> Error {
    let attempt = format!("cannot open RDMA device {name} through /dev/infiniband/{node}");
    // Denied the node, libibverbs tries another name for it, and reports that this does not exist.
    if !matches!(cause.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound) {
        return limits::descriptor_error(&attempt, cause);
    }
    let denied = fs::File::options().read(true).write(true).open(format!("/dev/infiniband/{node}"));
    Error::os(attempt, denied.err().unwrap_or(cause)).with_kind(ErrorKind::DriverMissing).with_help(format!(
        "let this user read and write /dev/infiniband/{node}, as the udev rules of the rdma-core \
         package do"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    const CARD: (&str, &str) = ("sys/class/infiniband/mlx5_0/node_type", "1: CA\n");
    const INTERFACE: (&str, &str) = ("sys/class/infiniband_verbs/uverbs3/ibdev", "mlx5_0\n");
    const NODE: (&str, &str) = ("dev/infiniband/uverbs3", "");

    #[test]
    fn without_a_device_the_library_is_not_even_loaded() {
        let root = machine(&[]);
        let list = || Machine(root.path()).list(|| panic!("loaded")).unwrap();
        assert!(list().is_empty());
        fs::create_dir_all(root.path().join("sys/class/infiniband")).unwrap();
        assert!(list().is_empty());
    }

    #[test]
    fn a_device_that_cannot_be_driven_names_what_is_missing() {
        let other = ("sys/class/infiniband_verbs/uverbs0/ibdev", "mlx5_01\n");
        for (files, driven, remedy) in [
            (&[CARD, INTERFACE, NODE][..], Err("no such file".to_owned()), "libibverbs1"),
            (&[CARD], Ok(vec![]), "modprobe ib_uverbs"),
            (&[CARD, other], Ok(vec![]), "modprobe ib_uverbs"),
            (&[CARD, INTERFACE], Ok(vec![]), "/dev/infiniband/uverbs3 does not exist"),
            (&[CARD, INTERFACE, NODE], Ok(vec![]), "ibverbs-providers"),
        ] {
            let error = Machine(machine(files).path()).list(|| driven).unwrap_err();
            let text = format!("{error:#}");
            assert_eq!(error.kind(), ErrorKind::DriverMissing);
            assert!(text.contains("mlx5_0") && text.contains(remedy), "{text}");
        }
    }

    #[test]
    fn usable_devices_come_first() {
        let root = machine(&[CARD, ("sys/class/infiniband/rxe0/node_type", "")]);
        let names = Machine(root.path()).list(|| Ok(vec!["rxe0".into()])).unwrap();
        assert_eq!(names, ["rxe0", "mlx5_0"]);
    }

    #[test]
    fn an_unknown_name_is_told_the_known_ones() {
        let root = machine(&[CARD]);
        let error = Machine(root.path()).require("mlx5_1\n").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert!(error.to_string().ends_with(r#""mlx5_1\n": the kernel has mlx5_0"#), "{error}");
        assert!(Machine(root.path()).require("mlx5_0").is_ok());
    }
}
