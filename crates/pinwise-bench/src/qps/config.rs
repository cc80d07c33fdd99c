//! Turns a test's settings into one queue pair's configuration. It makes no call to the device.

use pinwise::{ConnectionConfig, Features, Inline, ServiceType};

use crate::{Bench, Kind, bench::TestPort, handshake::Handshake};

/// The settings of the queue pair with this index.
pub(super) fn config(
    bench: &Bench,
    leads: bool,
    handshake: &Handshake,
    index: usize,
) -> ConnectionConfig {
    let settings = &bench.settings;
    let managed = bench.settings.connection_manager;
    let TestPort { port, gid } = bench.port_of(index);
    let send_depth = match settings.test.kind {
        _ if !bench.sends(leads) => 1,
        // A validated write is followed by a read. iWARP adds two fences and a credit.
        Kind::Bandwidth => {
            let per_message = 1 + u32::from(settings.reads_back());
            settings.tx_depth * per_message + 3 * u32::from(bench.is_iwarp())
        }
        Kind::Latency => settings.tx_depth,
    };
    let inline = match settings.inline {
        // perftest turns inline data off on a card that it does not know.
        Some(bytes) if settings.options.like_perftest => Inline::UpTo(bytes),
        Some(bytes) => Inline::Require(bytes),
        None => Inline::UpTo(settings.default_inline()),
    };
    let mut config = ConnectionConfig::new()
        .domain(&bench.domain)
        .port(port.number)
        .service(settings.service)
        .send_depth(send_depth)
        .receive_depth(if bench.receives(leads) { settings.rx_depth } else { 0 })
        .inline(inline)
        .initiator_depth(bench.read_depth())
        .responder_depth(bench.read_depth())
        .crc(settings.crc)
        .old_post_send(settings.old_post_send)
        .prefer_ipv6(settings.prefer_ipv6)
        .connect_timeout(settings.connect_timeout())
        .peer_timeout(settings.peer_timeout())
        // The control connection watches the peer, and a stock queue pair may refuse the probe.
        .keepalive(false);

    // On a card the connection manager takes the MTU from the route, so none can be set.
    let soft = bench.device.supports(Features::HOST_PROGRESS);
    let routed = managed && !soft;
    if !routed && (settings.mtu.is_some() || (!managed && handshake.mtu < port.mtu)) {
        config = config.mtu(handshake.mtu);
    }
    // Zero is what these are anyway, also where they cannot be set.
    if let Some(level) = settings.service_level.filter(|&level| level > 0) {
        config = config.service_level(level);
    }
    if let Some(tos) = settings.tos.filter(|&tos| tos > 0) {
        config = config.tos(tos);
    }
    if let Some(index) = settings.pkey_index.filter(|&index| index > 0) {
        config = config.pkey_index(index);
    }
    if let Some(&label) = settings.flow_labels.iter().cycle().nth(index) {
        config = config.flow_label(label);
    }
    if settings.service == ServiceType::Reliable {
        if let Some(code) = settings.ack_timeout {
            config = config.ack_timeout(code);
        }
        if let Some(count) = settings.retries {
            config = config.retries(count);
        }
    }
    match (managed, bench.source(), gid) {
        (true, Some(ip), _) => config.source((ip, 0).into()),
        (false, _, Some(entry)) => config.gid_index(entry.index),
        _ => config,
    }
}
