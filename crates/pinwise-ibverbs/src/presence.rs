//! Notices that a device has been removed.
//!
//! A card's driver takes the device from its users, and tells them. rxe and siw cannot: their removal
//! waits until every user has closed the device, and tells only those with a CM id on it. But the
//! device's verbs node leaves sysfs first.

use std::{fs, sync::Mutex};

use pinwise_base::sync::lock;

use crate::cm;

/// The names of the devices that can be opened, at the last look.
static SEEN: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// The names of the devices that are not being removed. librdmacm is made to let go of the others.
pub fn present_devices() -> Vec<String> {
    let nodes = fs::read_dir("/sys/class/infiniband_verbs").into_iter().flatten().flatten();
    let names = nodes.filter_map(|node| fs::read_to_string(node.path().join("ibdev")).ok());
    let present: Vec<_> = names.map(|name| name.trim().to_owned()).collect();
    let earlier = std::mem::replace(&mut *lock(&SEEN), present.clone());
    if earlier.iter().any(|name| !present.contains(name)) {
        cm::release_removed_devices();
    }
    present
}
