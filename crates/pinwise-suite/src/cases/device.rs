//! What a device says of itself.

use std::{collections::HashSet, os::fd::AsFd, process::Command};

use super::regions;
use crate::harness::*;

cases! {
    states_its_identity_and_limits,
    lists_its_ports_and_gids,
    what_it_lacks_is_unsupported,
}

fn states_its_identity_and_limits() {
    let info = device().info();
    let limits = capabilities();
    assert!(!info.name.is_empty());
    assert_ne!(info.transport, Transport::Other);
    assert!(info.ports >= 1);
    for limit in [
        limits.max_queue_pairs,
        limits.max_queue_depth,
        limits.max_segments,
        limits.max_receive_segments,
        limits.max_read_segments,
        limits.max_completion_queues,
        limits.max_completion_entries,
        limits.completion_vectors,
        limits.max_regions,
        limits.max_domains,
        limits.max_message_bytes,
        limits.max_initiator_depth.into(),
        limits.max_responder_depth.into(),
        limits.max_request_data.into(),
        limits.max_accept_data.into(),
        limits.max_reject_data.into(),
    ] {
        assert!(limit >= 1, "{limits:#?}");
    }
    assert!(limits.max_region_bytes >= 16 * MIB as u64);
    if has(Features::SHARED_RECEIVES) {
        assert!(limits.max_shared_receives >= 1 && limits.max_shared_segments >= 1);
    }
    if has(Features::WINDOWS_TYPE_1) || has(Features::WINDOWS_TYPE_2) {
        assert!(limits.max_windows >= 1);
    }
}

fn lists_its_ports_and_gids() {
    let ports = device().info().ports;
    for number in 1..=ports {
        assert_eq!(device().port(number).unwrap().number, number);
    }
    for number in [0, ports + 1] {
        assert_kind(&device().port(number).unwrap_err(), ErrorKind::NotFound);
        assert_kind(&device().gids(number).unwrap_err(), ErrorKind::NotFound);
    }

    let port = port();
    let gids = gids();
    assert_eq!(port.state, PortState::Active);
    assert!(!gids.is_empty() && gids.iter().all(|entry| entry.gid != Gid::default()), "{gids:?}");
    assert_eq!(gids.iter().map(|entry| entry.index).collect::<HashSet<_>>().len(), gids.len());
    if port.link == LinkLayer::Ethernet {
        assert_eq!(port.lid, 0);
        assert!(port.needs_gid || !is_infiniband());
    }
    if port.link == LinkLayer::Ethernet && has(Features::DIRECT_CONNECT) {
        for ip in [ipv4(), ipv6()] {
            assert!(gids.iter().any(|entry| entry.gid.ip() == ip), "{ip} is not in {gids:?}");
        }
    }
}

/// Each feature is there exactly if asking for it succeeds, so a device cannot hide one either.
fn what_it_lacks_is_unsupported() {
    let check = |feature: Features, result: Result<()>| match result {
        Ok(()) => assert!(has(feature), "{feature:?} is denied, but was accepted"),
        Err(error) => {
            assert!(!has(feature), "{feature:?} is claimed, but: {error}");
            assert_kind(&error, ErrorKind::Unsupported);
        }
    };
    let mut rig = Rig::new();
    let spec = rig[A].spec.clone();
    let qp = rig[A].qp.id;
    let engine = &mut rig[A].engine;
    let domain = &spec.domain;
    let register = |options| Memory::new(&**domain, &[0; 64], &options).map(drop);
    let plain = RegionOptions::default();

    check(Features::SHARED_RECEIVES, engine.create_srq(domain, 4, 1).map(drop));
    check(Features::WINDOWS_TYPE_1, domain.create_window(WindowKind::Type1).map(drop));
    check(Features::WINDOWS_TYPE_2, domain.create_window(WindowKind::Type2).map(drop));
    check(Features::ON_DEMAND_PAGING, register(RegionOptions { on_demand: true, ..plain }));
    check(Features::CHOSEN_ADDRESS, register(RegionOptions { address: Some(1 << 32), ..plain }));
    let buffer = regions::dma_buf();
    let region = Memory::of_dma_buf(&**domain, buffer.as_fd(), 64 * KIB, 64, &plain);
    check(Features::DMA_BUF, region.map(drop));
    for (feature, kind) in [
        (Features::UNRELIABLE_CONNECTED, QpKind::Unreliable),
        (Features::UNRELIABLE_DATAGRAM, QpKind::Datagram),
    ] {
        check(feature, engine.create_qp(&QpSpec { kind, ..spec.clone() }).map(drop));
    }
    let path = Path { peer: Some(ipv4()), ..Path::default() };
    check(Features::DIRECT_CONNECT, engine.local_address(qp, &path).map(drop));

    for (feature, options) in [
        (Features::OPTIONAL_CRC, ConnectOptions { crc: true, ..options() }),
        (Features::RNR_RETRY, ConnectOptions { rnr_retries: Some(3), ..options() }),
    ] {
        check(feature, Rig::new().connect_with(&options, &options));
    }
}

/// A case apart from the others: it takes the network interface `link` of port 1 down and up, which
/// ends every connection of the device.
pub fn every_engine_hears_of_the_link(link: &str) {
    let mut rig = Rig::new();
    rig.sleep_in_waits();
    for (word, event, state) in [
        ("down", DeviceEvent::PortDown(1), PortState::Down),
        ("up", DeviceEvent::PortActive(1), PortState::Active),
    ] {
        assert!(Command::new("ip").args(["link", "set", link, word]).status().unwrap().success());
        for side in [A, B] {
            rig.until(&format!("{event:?}"), |rig| {
                rig[side].take(|seen| matches!(seen, Event::Device(e) if *e == event).then_some(()))
            });
        }
        assert_eq!(port().state, state);
    }
}
