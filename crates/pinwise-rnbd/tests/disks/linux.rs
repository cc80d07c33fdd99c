//! The client against Linux's server.

use std::{env, fs::File, net::SocketAddr, os::unix::fs::FileExt};

use pinwise::Device;
use pinwise_rnbd::{Disk, Mode};
use pinwise_rtrs::{Client, ClientConfig};

use crate::rig::{block, errno};

#[test]
#[ignore = "needs the kernel's server: `lab/run block-kernel` runs it"]
fn every_operation_reaches_a_loop_devices_file() {
    let [device, address, name, file] = ["DEVICE", "ADDRESS", "DISK", "FILE"]
        .map(|name| env::var(format!("PINWISE_TEST_{name}")).unwrap());
    let device = Device::open(&device).unwrap();
    let file = File::open(file).unwrap();
    let server = SocketAddr::new(address.parse().unwrap(), pinwise_rtrs::PORT);
    let open =
        |mode| Disk::open(Client::connect(&device, server, ClientConfig::new())?, &name, mode);
    let disk = open(Mode::ReadWrite).unwrap();
    let info = disk.info();
    assert!(info.write_back && info.size == file.metadata().unwrap().len(), "{info:?}");

    disk.write_at(0, &[1; 4 * 4096]).unwrap();
    disk.write_durably(4096, &block(&disk, u64::MAX, 4096)).unwrap();
    disk.write_zeroes(2 * 4096, 4096).unwrap();
    // A loop device punches a hole.
    disk.discard(3 * 4096, 4096).unwrap();
    disk.flush().unwrap();
    let mut found = [9; 4 * 4096];
    file.read_exact_at(&mut found, 0).unwrap();
    assert!(found[..] == [[1; 4096], [0xff; 4096], [0; 4096], [0; 4096]].concat());
    assert_eq!(errno(disk.read(info.size, 512)), libc::EIO);
    assert_eq!(errno(disk.write_at(info.size, &[0; 512])), libc::EIO);

    assert_eq!(errno(open(Mode::ReadWrite)), libc::EPERM);
    let second = open(Mode::Migration).unwrap();
    assert_eq!(errno(open(Mode::Migration)), libc::EPERM);
    second.close().and(disk.close()).unwrap();
}
