//! The keys that peers get on a card, through the real libmlx5 over a fake kernel.

use pinwise::Device;
use pinwise_fake_cards::{Card, Release, on, state};
use pinwise_testing::{PATIENCE, pattern};
use pinwise_transfer::{Access, ErrorKind, Memory};

use crate::pair::{PAGE, Pair, config, contents, fails, start_on};

/// `IBV_ACCESS_REMOTE_WRITE` and `IBV_ACCESS_REMOTE_READ`.
const REMOTE_WRITE: u32 = 2;
const REMOTE_READ: u32 = 4;

fn remote_rights() -> u32 {
    state().regions.iter().fold(0, |all, region| all | region.access) & (REMOTE_WRITE | REMOTE_READ)
}

#[test]
fn writable_memory_is_reached_only_through_windows() {
    on(Card::Mlx5, Release::System, |setup| {
        let config = config().listen(["127.0.0.1:0".parse().unwrap()]);
        let start = || start_on(&Device::open(setup.device()).unwrap(), config.clone());
        let pair = Pair::of(start(), start(), 64 * PAGE);
        let leases: Vec<_> =
            (0..64).map(|page| pair.lease(page * PAGE..(page + 1) * PAGE)).collect();
        for (page, lease) in (0..).zip(&leases) {
            pair.run(pair.write(lease, page * PAGE..(page + 1) * PAGE)).unwrap();
        }
        assert!(state().windows >= 1 && remote_rights() == 0);
        // Together, so that their invalidations have to wait for room in the send queue.
        leases.iter().for_each(|lease| lease.start_revoking());
        leases[0].revoke();
        fails(pair.run(pair.write(&leases[0], 0..PAGE)), ErrorKind::Stale, "revoked");
        assert!(state().registrations < 32, "a lease must register nothing");
        assert!(contents(&pair.cache) == pattern(1, 64 * PAGE as usize));

        // No window binds to read-only memory, so that has a standing key, for reading alone.
        static BYTES: [u8; 100] = [7; 100];
        // SAFETY: it is static, and never changes.
        let memory = unsafe { Memory::from_raw_read_only(BYTES.as_ptr() as u64, 100, ()) };
        let constant = pair.owner.register(memory.unwrap()).unwrap();
        let lease = constant.lease(10..20, Access::READ, PATIENCE).unwrap();
        pair.run(pair.read(&lease, 0..10)).unwrap();
        assert_eq!(contents(&pair.source)[..10], [7; 10]);
        assert_eq!(remote_rights(), REMOTE_READ);
        constant.unregister();
        assert_eq!(remote_rights(), 0);
    });
}
