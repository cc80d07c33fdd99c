//! A device whose software is missing.

use rustix::{process::Uid, thread::set_thread_uid};

use super::*;

const MISSING: ErrorKind = ErrorKind::DriverMissing;

fn hide(library: &str) -> Change {
    let path = shell(&format!("realpath /usr/lib/*/{library}"));
    change(&format!("mount --bind /dev/null {path}"), &format!("umount {path}"))
}

#[test]
#[ignore = "needs the lab"]
fn the_library() {
    let _hidden = hide("libibverbs.so.1");
    assert_error(pinwise_ibverbs::list(), MISSING, &[&name(), "libibverbs.so.1", "install"]);
    assert_error(pinwise_ibverbs::open(&name()), MISSING, &["libibverbs1"]);
}

#[test]
#[ignore = "needs the lab"]
fn the_device_s_driver() {
    let _hidden = change("mount -t tmpfs none /etc/libibverbs.d", "umount /etc/libibverbs.d");
    assert_error(pinwise_ibverbs::list(), MISSING, &[&name(), "ibverbs-providers"]);
}

#[test]
#[ignore = "needs the lab"]
fn the_device_node() {
    let _hidden = change("mount -t tmpfs none /dev/infiniband", "umount /dev/infiniband");
    assert_error(pinwise_ibverbs::list(), MISSING, &[&name(), "/dev/infiniband/uverbs"]);
}

#[test]
#[ignore = "needs the lab"]
fn permission() {
    let _closed = change("chmod 600 /dev/infiniband/uverbs*", "chmod 666 /dev/infiniband/uverbs*");
    let as_nobody = std::thread::spawn(|| {
        set_thread_uid(Uid::from_raw(65534)).unwrap();
        pinwise_ibverbs::open(&name())
    });
    assert_error(
        as_nobody.join().unwrap(),
        MISSING,
        &["denied", "read and write /dev/infiniband/uverbs"],
    );
}

#[test]
#[ignore = "needs the lab"]
fn the_connection_manager_s_library_matters_only_when_it_is_used() {
    let _hidden = hide("librdmacm.so.1");
    let mut end = End::new(&*device());
    end.qp();
    assert_error(end.engine.listen(any_port()), MISSING, &["librdmacm1"]);
}

#[test]
#[ignore = "needs the lab"]
fn the_connection_manager_s_module() {
    let _unloaded = change("rmmod rdma_ucm", "modprobe rdma_ucm");
    let loader = "/proc/sys/kernel/modprobe";
    let _not_on_demand =
        change(&format!("echo >{loader}"), &format!("echo /sbin/modprobe >{loader}"));
    assert_error(End::new(&*device()).engine.listen(any_port()), MISSING, &["modprobe rdma_ucm"]);
}
