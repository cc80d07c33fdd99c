//! Running whatever perftest runs. perftest overlooks many options where they cannot act, and lowers
//! others. With [`Options::like_perftest`] the same is done here, and each time a note says so.

use std::path::PathBuf;

use pinwise::{Device, Features, LinkLayer, Mtu, Port, ServiceType, Transport};

use super::{Options, Settings};
use crate::{Kind, Test, Verb};

const BY_ROUTE: &str = "the connection manager follows the route";

/// Notes of what was overlooked.
struct Notes<'a>(&'a mut Vec<String>);

impl Notes<'_> {
    /// Gives `value` its default `when` that holds.
    fn clear<T: Default + PartialEq>(&mut self, when: bool, value: &mut T, flag: &str, why: &str) {
        if when && std::mem::take(value) != T::default() {
            self.0.push(format!("{flag} has no effect, as in perftest: {why}"));
        }
    }
}

impl Options {
    /// Clears what perftest overlooks on any device, and returns the notes.
    pub(super) fn overlook(&mut self, test: Test) -> Vec<String> {
        let mut texts = Vec::new();
        let mut notes = Notes(&mut texts);
        let latency = test.kind == Kind::Latency;
        let managed = self.connection_manager;
        let mapped = self.map_file.is_some();

        notes.clear(managed, &mut self.gid_index, "-x", BY_ROUTE);
        notes.clear(managed, &mut self.peer_lid, "--dlid", BY_ROUTE);
        notes.clear(managed, &mut self.flow_labels, "--flow_label", BY_ROUTE);
        notes.clear(managed, &mut self.pkey_index, "--pkey_index", BY_ROUTE);
        let other_port = self.dual_port && self.device_port != Some(1);
        notes.clear(other_port, &mut self.device_port, "-i", "-O takes ports 1 and 2");
        notes.clear(self.tos.is_some(), &mut self.traffic_class, "--tclass", "-T is given");
        let is_mtu = |bytes: u64| bytes.try_into().ok().and_then(Mtu::new).is_some();
        let why = "it is not 256, 512, 1024, 2048 or 4096";
        notes.clear(!self.mtu.is_some_and(is_mtu), &mut self.mtu, "-m", why);

        notes.clear(self.endless, &mut self.all_sizes, "-a", "--run_infinitely is given");
        notes.clear(latency, &mut self.rate_limit, "--rate_limit", "this is a latency test");
        notes.clear(!mapped, &mut self.map_offset, "--mmap-offset", "there is no --mmap");
        notes.clear(mapped, &mut self.huge_pages, "--use_hugepages", "--mmap is given");
        let is_one_list = self.iterations.is_some() && self.iterations == self.post_list;
        let why = "-n holds only one list";
        notes.clear(
            test.verb == Verb::Send && is_one_list,
            &mut self.warm_up,
            "--perform_warm_up",
            why,
        );

        // perftest runs these at an end that has no use for the queue, and hangs at any other.
        let why = "the list is longer than its queue";
        let pairs = self.queue_pairs.unwrap_or(1).max(1);
        let pairs = pairs.saturating_mul(1 + u64::from(self.dual_port));
        let sharers = if self.shared_receives { pairs } else { 1 };
        let receives = self.rx_depth.map(|depth| depth / sharers);
        let overflows = |list: Option<u64>, depth: Option<u64>| {
            list.zip(depth).is_some_and(|(list, depth)| list > depth)
        };
        let is_long = overflows(self.receive_list, receives);
        notes.clear(is_long, &mut self.receive_list, "--recv_post_list", why);
        let is_long = overflows(self.post_list, self.tx_depth);
        notes.clear(is_long, &mut self.post_list, "-l", why);

        // For these, 0 is how perftest spells the default.
        for value in [&mut self.reads, &mut self.peer_lid, &mut self.burst, &mut self.latency_gap] {
            value.take_if(|value| *value == 0);
        }
        texts
    }
}

impl Settings {
    /// Clears or lowers what perftest does on this port of this device.
    pub(crate) fn overlook_on(&mut self, device: &Device, port: &Port) {
        let mut notes = Notes(&mut self.notes);
        let in_software = device.supports(Features::HOST_PROGRESS);
        let iwarp = !in_software && device.info().transport == Transport::Iwarp;
        let by_tcp = "on iWARP that is left to TCP";
        notes.clear(iwarp, &mut self.mtu, "-m", by_tcp);
        // It still cuts the size of a datagram.
        let routed =
            self.connection_manager && !in_software && self.service != ServiceType::Datagram;
        notes.clear(routed, &mut self.mtu, "-m", BY_ROUTE);
        notes.clear(iwarp, &mut self.service_level, "-S", by_tcp);
        notes.clear(iwarp, &mut self.ack_timeout, "-u", by_tcp);
        notes.clear(iwarp, &mut self.retries, "--retry_count", by_tcp);
        notes.clear(in_software, &mut self.old_post_send, "--use_old_post_send", "this is no card");

        let has_header = port.needs_gid
            || self.gid_index.is_some()
            || self.link == Some(LinkLayer::Ethernet)
            || self.connection_manager
            || in_software;
        let why = "without -x, packets on InfiniBand have no route header";
        notes.clear(!has_header, &mut self.tos, "--tclass", why);
        notes.clear(!has_header, &mut self.flow_labels, "--flow_label", why);

        // RoCE has only the default partition.
        let keys = PathBuf::from(format!(
            "/sys/class/infiniband/{}/ports/{}/pkeys",
            device.name(),
            port.number
        ));
        let is_absent = self.pkey_index.is_some_and(|index| {
            let is_unlisted = keys.exists() && !keys.join(index.to_string()).exists();
            index > 0 && (port.link == LinkLayer::Ethernet || is_unlisted)
        });
        notes.clear(is_absent, &mut self.pkey_index, "--pkey_index", "the port has no such key");

        if let Some(asked) = self.mtu.take_if(|asked| *asked > port.mtu) {
            let asked = asked.bytes();
            let most = port.mtu.bytes();
            self.notes.push(format!("-m {asked} is lowered to the port's {most}, as in perftest"));
        }
    }
}
