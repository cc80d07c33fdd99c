//! The rule for copies, on loop devices. Only root can make those.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::FileExt,
    process::Command,
};

use pinwise_files::{Source, Target};
use tempfile::NamedTempFile;

/// More than one direct read, and no multiple of it.
const SIZE: usize = (2 << 20) + 512;

struct Loop {
    path: String,
    backing: NamedTempFile,
}

/// Its standard output, if it has succeeded.
fn run(line: &[&str]) -> Option<String> {
    let output = Command::new(line[0]).args(&line[1..]).output().ok();
    let Some(output) = output.filter(|output| output.status.success()) else {
        eprintln!("skipped: {line:?} does not work here");
        return None;
    };
    Some(String::from_utf8_lossy(&output.stdout).trim().into())
}

impl Loop {
    fn new() -> Option<Self> {
        let backing = NamedTempFile::new().unwrap();
        fs::write(&backing, vec![1; SIZE]).unwrap();
        let path = run(&["losetup", "--find", "--show", backing.path().to_str().unwrap()])?;
        Some(Self { path, backing })
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        run(&["losetup", "--detach", &self.path]);
    }
}

#[test]
fn a_device_is_read_past_its_page_cache() {
    let Some(device) = Loop::new() else { return };
    // The cache lasts while the device is open.
    let mut cached = File::open(&device.path).unwrap();
    cached.read_to_end(&mut Vec::new()).unwrap();
    let expected: Vec<u8> = (0..251).cycle().take(SIZE).collect();
    device.backing.as_file().write_all_at(&expected, 0).unwrap();
    let mut found = Vec::new();
    Source::open(&device.path).unwrap().read_to_end(&mut found).unwrap();
    assert!(found == expected);

    let mut source = Source::open(&device.path).unwrap();
    source.read_exact(&mut [0; 7]).unwrap();
    device.backing.as_file().write_all_at(b"new", 1).unwrap();
    let error = source.read_to_end(&mut found).unwrap_err();
    assert!(error.to_string().contains("changed during the copy"), "{error}");
}

#[test]
fn readers_share_a_device_and_a_writer_does_not() {
    let Some(device) = Loop::new() else { return };
    let _first = Source::open(&device.path).unwrap();
    let _second = Source::open(&device.path).unwrap();
    let _writer = Target::create(&device.path, 0).unwrap();
    let error = Source::open(&device.path).unwrap_err();
    assert!(error.to_string().contains("has claimed it"), "{error}");
}

#[test]
fn a_device_can_be_read_while_it_is_mounted_read_only() {
    let Some(device) = Loop::new() else { return };
    let folder = tempfile::tempdir().unwrap();
    let mount_point = folder.path().to_str().unwrap();
    if run(&["mkfs.ext4", "-qF", &device.path]).is_none() {
        return;
    }
    for (option, is_readable) in [("ro", true), ("rw", false)] {
        if run(&["mount", "-o", option, &device.path, mount_point]).is_none() {
            return;
        }
        let opened = Source::open(&device.path).is_ok();
        run(&["umount", mount_point]);
        assert_eq!(opened, is_readable, "{option}");
    }
}

#[test]
fn a_locked_device_is_not_written() {
    let Some(device) = Loop::new() else { return };
    let holder = File::open(&device.path).unwrap();
    holder.lock_shared().unwrap();
    let error = Target::create(&device.path, 0).unwrap_err();
    assert!(error.to_string().contains("has locked it"), "{error}");
}

#[test]
fn zeros_replace_what_a_device_held() {
    let Some(device) = Loop::new() else { return };
    let mut target = Target::create(&device.path, 0).unwrap();
    // Whole blocks, which it can free, and then a range that it cannot.
    target.write(&[2; 512]).unwrap();
    target.write_zeros(1 << 20).unwrap();
    target.write(&[3]).unwrap();
    target.write_zeros((1 << 20) - 2).unwrap();
    target.finish().unwrap();
    let expected = [vec![2; 512], vec![0; 1 << 20], vec![3], vec![0; (1 << 20) - 2], vec![1]];
    assert!(fs::read(&device.backing).unwrap() == expected.concat());
}
