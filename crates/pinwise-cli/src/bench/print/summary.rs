//! The settings as perftest names them, for its table and its JSON file.

use pinwise::{LinkLayer, Transport, gpu::Vendor};
use pinwise_bench::{Kind, Settings, Setup, Verb};
use serde_json::{Value, json};

pub(super) struct Entry {
    /// In the table.
    pub label: &'static str,
    /// In the file, if perftest has it there.
    pub key: Option<&'static str>,
    pub value: Value,
}

/// The words of a title such as `RDMA_Write BW Test`.
pub(super) fn title(settings: &Settings) -> Vec<&'static str> {
    let verb = match (settings.test.verb, settings.immediate) {
        (Verb::Write, false) => "RDMA_Write",
        (Verb::Write, true) => "RDMA_Write_imm",
        (Verb::Send, false) => "Send",
        (Verb::Send, true) => "Send_imm",
        (Verb::Read, _) => "RDMA_Read",
        (Verb::Atomic, _) => "Atomic",
    };
    let atomic = if settings.compare_swap { "CMP_AND_SWAP" } else { "FETCH_AND_ADD" };
    let words = [
        (true, verb),
        (settings.test.verb == Verb::Atomic, atomic),
        (settings.bidirectional, "Bidirectional"),
        (settings.post_list > 1, "Post"),
        (settings.post_list > 1, "List"),
        (true, if settings.test.kind == Kind::Bandwidth { "BW" } else { "Latency" }),
        (true, "Test"),
    ];
    words.into_iter().filter_map(|(shown, word)| shown.then_some(word)).collect()
}

/// The number of the GPU that holds the buffers, if it is this vendor's.
pub(super) fn ordinal(setup: &Setup, vendor: Vendor) -> Option<u32> {
    setup.gpu.filter(|(gpu, _)| gpu.vendor() == vendor).map(|(gpu, _)| gpu.ordinal())
}

/// In the table's order. The first six always apply.
pub(super) fn entries(setup: &Setup) -> Vec<Entry> {
    let s = &setup.settings;
    let on = |on: bool| json!(if on { "ON" } else { "OFF" });
    let transport = match setup.transport {
        Transport::InfiniBand => "IB",
        Transport::Iwarp => "IW",
        _ => "Unknown",
    };
    let link = if setup.link == LinkLayer::InfiniBand { "IB" } else { "Ethernet" };
    let method = if s.managed_control { "rdma_cm" } else { "Ethernet" };
    let sends = setup.leads || s.bidirectional;
    let receives = !setup.leads || s.bidirectional;
    let fetches = s.test.verb.fetches();
    let bandwidth = s.test.kind == Kind::Bandwidth;
    let gid = setup.gid.as_ref().map(|gid| gid.index);
    let second_gid = setup.second_gid.as_ref().map(|gid| gid.index);
    let all = [
        (true, "Dual-port", Some("Dual_port"), on(s.dual_port)),
        (true, "Device", Some("Device"), json!(setup.device)),
        (true, "Number of qps", Some("Number_of_qps"), json!(s.queue_pairs)),
        (true, "Transport type", Some("Transport_type"), json!(transport)),
        (true, "Connection type", Some("Connection_type"), json!(s.service_name())),
        (true, "Using SRQ", Some("Using_SRQ"), on(s.shared_receives)),
        (true, "PCIe relax order", Some("PCIe_relax_order"), on(s.relaxed_ordering())),
        (true, "ibv_wr* API", Some("ibv_wr_API"), on(setup.uses_wr_api)),
        (sends, "TX depth", Some("TX_depth"), json!(s.tx_depth)),
        (s.post_list > 1, "Post List", Some("Post_List"), json!(s.post_list)),
        (s.receive_list > 1, "Recv Post List", Some("Recv_Post_List"), json!(s.receive_list)),
        (receives && s.rx_depth > 0, "RX depth", Some("RX_depth"), json!(s.rx_depth)),
        (bandwidth, "CQ Moderation", Some("CQ_Moderation"), json!(s.signal_every)),
        (bandwidth, "CQE Poll Batch", None, json!(s.poll_batch)),
        (true, "Mtu", Some("Mtu"), json!(setup.mtu.bytes())),
        (true, "Link type", Some("Link_type"), json!(link)),
        (true, "GID index", Some("GID_index"), json!(gid)),
        (true, "GID index2", Some("GID_index2"), json!(second_gid)),
        (!fetches, "Max inline data", Some("Max_inline_data"), json!(setup.inline)),
        (fetches, "Outstand reads", Some("Outstand_reads"), json!(setup.reads)),
        (true, "rdma_cm QPs", Some("rdma_cm_QPs"), on(s.connection_manager)),
        (ordinal(setup, Vendor::Rocm).is_some(), "Use ROCm memory", None, on(true)),
        (true, "GPU memory by", None, json!(setup.gpu.map(|(_, path)| path.to_string()))),
        (s.crc, "CRC32C", None, on(true)),
        (s.validate, "Data validation", None, on(true)),
        (s.threads > 1, "Threads", None, json!(s.threads)),
        (true, "Data ex. method", Some("Data_ex_method"), json!(method)),
        (s.connection_manager, "TOS", Some("TOS"), json!(s.tos)),
        (true, "NUMA node", None, json!(setup.numa_node)),
    ];
    let shown = all.into_iter().filter(|(applies, .., value)| *applies && !value.is_null());
    shown.map(|(_, label, key, value)| Entry { label, key, value }).collect()
}
