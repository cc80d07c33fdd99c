//! Bad input gets a clear error, and moves nothing.

use pinwise_testing::PATIENCE;
use pinwise_transfer::{Access, Batch, ErrorKind::*, Ranges, Ticket};

use crate::pair::{PAGE, Pair, config, contents, fails, start};

#[test]
fn bad_batches_move_nothing() {
    let pair = Pair::new(4 * PAGE);
    let before = contents(&pair.source);
    let lease = pair.lease(0..2 * PAGE);
    let pages = |indices: [u64; 2]| Ranges::pages(indices, PAGE);
    let overlapping = Ranges::new([PAGE, 1], [PAGE, PAGE]).unwrap();
    let foreign = pair.owner.register(vec![0; 2 * PAGE as usize]).unwrap();
    for (batch, text) in [
        (pair.write(&lease, pages([0, 4])), "page 4 (entry 1, of 4096 bytes) is out of bounds"),
        (pair.write(&lease, pages([0, u64::MAX])), "out of bounds: the region has 16384"),
        (pair.write(&lease, pages([0, 1])).at(pages([1, 2])), "out of bounds: the lease has 8192"),
        (pair.write(&lease, pages([0, 1])).at(pages([1, 1])), "overlap in the lease"),
        (pair.read(&lease, pages([3, 3])), "overlap in the region"),
        (pair.read(&lease, overlapping), "range 1 (4096 bytes at 1) and range 0"),
        (pair.write(&lease, 0..PAGE), "unequal length: 4096 bytes of the region, and 8192"),
        (pair.write(&lease, Ranges::pages([0], 0)), "at least 1 byte"),
        (pair.write(&lease, pages([0, 1])).notice(&[0; 129]), "the limit is 128"),
        (Batch::write(lease.ticket(), &foreign, pages([0, 1])), "another engine"),
    ] {
        fails(pair.initiator.submit(batch), InvalidInput, text);
    }
    fails(Ranges::new([1, 2], [3]), InvalidInput, "2 offsets and 1 lengths");
    let readable = pair.cache.lease(0..1, Access::READ, PATIENCE).unwrap();
    fails(pair.run(pair.write(&readable, 0..1)), InvalidInput, "only for reading");
    let writable = pair.cache.lease(0..1, Access::WRITE, PATIENCE).unwrap();
    fails(pair.run(pair.read(&writable, 0..1)), InvalidInput, "only for writing");
    assert_eq!(contents(&pair.source), before);
    assert_eq!(pair.owner.stats().accepted, 0);
}

#[test]
fn bad_leases_are_refused() {
    let pair = Pair::new(4 * PAGE);
    let lease = |ranges, access| pair.cache.lease(ranges, access, PATIENCE);
    fails(lease(Ranges::pages([4], PAGE), Access::READ), InvalidInput, "out of bounds");
    fails(lease(Ranges::pages([2, 0, 2], PAGE), Access::WRITE), InvalidInput, "overlap");
    fails(lease((0..1).into(), Access::empty()), InvalidInput, "must allow");
    fails(lease((0..1).into(), Access::ATOMIC), InvalidInput, "the region allows");
    drop(lease(Ranges::pages([2, 0, 2], PAGE), Access::READ).unwrap());
    fails(pair.owner.register(Vec::new()), InvalidInput, "length 0");
}

#[test]
fn a_ticket_with_any_damage_is_refused() {
    let pair = Pair::new(1);
    let lease = pair.lease(0..1);
    let bytes = lease.ticket().to_bytes();
    assert_eq!(Ticket::from_bytes(&bytes).unwrap(), *lease.ticket());
    for bit in 0..8 * bytes.len() {
        let mut damaged = bytes.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        fails(Ticket::from_bytes(&damaged), InvalidInput, "damaged");
        fails(Ticket::from_bytes(&bytes[..bit / 8]), InvalidInput, "damaged");
    }
    let text = lease.ticket().to_string();
    for damaged in ["", "pinwise:", "pinwisé", &text[1..], &text[..text.len() - 1]] {
        fails(damaged.parse::<Ticket>(), InvalidInput, "damaged");
    }
    assert!(!format!("{lease:?}").contains(&text[30..44]));
}

/// The ticket with one byte changed, and a checksum to match.
fn altered(ticket: &Ticket, at: usize) -> Ticket {
    let mut bytes = ticket.to_bytes();
    bytes.truncate(bytes.len() - 4);
    bytes[at] ^= 1;
    bytes.extend(crc_fast::crc32_iscsi(&bytes).to_be_bytes());
    Ticket::from_bytes(&bytes).unwrap()
}

#[test]
fn a_wrong_secret_gets_no_connection_and_a_wrong_length_moves_nothing() {
    let pair = Pair::new(PAGE);
    let lease = pair.lease(0..100);
    let write = |at, len| pair.initiator.write(&altered(lease.ticket(), at), &pair.source, 0..len);
    fails(write(25, 100), Stale, "revoked or has expired");
    assert_eq!(pair.owner.stats().accepted, 0);
    fails(write(33, 101), Protocol, "not as long as its ticket says");
    fails(write(25, 100), Stale, "revoked or has expired");
    assert!(contents(&pair.cache).iter().all(|&byte| byte == 0));
}

#[test]
fn a_restarted_peers_tickets_fail_by_name() {
    let pair = Pair::new(PAGE);
    let old = pair.lease(0..PAGE);
    pair.warm(&old);
    pair.owner.close();
    fails(old.completed(PATIENCE), Stale, "closed");
    fails(pair.cache.lease(0..1, Access::READ, PATIENCE), Cancelled, "closed");
    let address = pair.owner.addresses()[0];
    let mut restarted = None;
    // Another test may have been given the port for a moment.
    pinwise_testing::until("the port", || {
        let config = config().listen([address]);
        restarted = pinwise_transfer::Engine::start(pinwise_testing::device(), config).ok();
        restarted.is_some()
    });
    let cache = restarted.unwrap().register(vec![0; PAGE as usize]).unwrap();
    fails(pair.run(pair.write(&old, 0..PAGE)), Stale, "has restarted");
    let new = cache.lease(0..PAGE, Access::WRITE, PATIENCE).unwrap();
    pair.run(pair.write(&new, 0..PAGE)).unwrap();
    fails(pair.run(pair.write(&old, 0..PAGE)), Stale, "has restarted");
}

#[test]
fn a_closed_port_and_the_allow_list_fail_without_waiting_for_the_deadline() {
    let strict = start(config().allow(["192.0.2.0/24".parse().unwrap()]));
    let pair = Pair::of(strict, start(config()), 1);
    let lease = pair.lease(0..1);
    let error = fails(pair.run(pair.write(&lease, 0..1)), Rejected, "rejected");
    assert!(error.help().unwrap().contains("allow list"));

    let nowhere = std::net::SocketAddr::new(pinwise_testing::own_host(), 7000);
    let local = config().listen(["127.0.0.1:0".parse().unwrap()]);
    let on_soft = |config| crate::pair::start_on(&pinwise_testing::soft(), config);
    let pair = Pair::of(on_soft(local.clone().advertise([nowhere])), on_soft(local), 1);
    fails(pair.run(pair.write(&pair.lease(0..1), 0..1)), Unreachable, "refused");
}

#[test]
fn pages_of_another_size_than_the_leases_move_nothing() {
    for ranges in [Ranges::pages([3, 1], PAGE), Ranges::paged(0..4 * PAGE, PAGE)] {
        let pair = Pair::new(4 * PAGE);
        let lease = pair.lease(ranges);
        let ticket = Ticket::from_bytes(&lease.ticket().to_bytes()).unwrap();
        let page = Ranges::pages([0], 2 * PAGE);
        let write = Batch::write(&ticket, &pair.source, &page).timeout(PATIENCE);
        let text = "pages of 8192 bytes, and the lease's have 4096";
        fails(pair.initiator.submit(write.clone().at(&page)), InvalidInput, text);
        pair.run(write.at(0..2 * PAGE)).unwrap();
    }
}
