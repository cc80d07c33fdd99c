//! The initiator's memory, once its read has been cancelled.

use pinwise::{Device, ErrorKind};
use pinwise_testing::{PATIENCE, device};
use pinwise_transfer::{Batch, Ticket};

use crate::rig::{Rig, in_every_trouble, revocations, shuffled};

/// Enough reads that some are under way by the time the peer is in trouble.
const READS: usize = 16;

pub(crate) fn cancel_reads(device: &Device, wanted: usize) {
    in_every_trouble(device, wanted, |trouble| {
        let mut tickets: Option<[Ticket; 2]> = None;
        move |rig: &mut Rig| {
            let tickets = tickets.get_or_insert_with(|| {
                ["lease 0", "lease 1"].map(|order| rig.peer.ask(order).parse().unwrap())
            });
            let submit = |ticket| {
                let batch = Batch::read(ticket, &rig.region, shuffled(rig.slot));
                rig.engine.submit(batch.timeout(PATIENCE)).unwrap()
            };
            let reads: Vec<_> = tickets.iter().cycle().take(READS).map(submit).collect();
            rig.await_bytes(|| false);
            rig.disturb(trouble);
            for read in &reads {
                read.start_cancelling();
            }
            let errors: Vec<_> = reads.iter().filter_map(|read| read.wait().err()).collect();
            assert!(errors.iter().all(|error| error.kind() == ErrorKind::Cancelled), "{errors:?}");
            let was_torn = rig.guard();
            rig.resume();

            // The peer answers this after whatever it still owed.
            let probe = rig.engine.register(vec![0; 8]).unwrap();
            let batch = Batch::read(&tickets[0], &probe, 0..8).at(0..8).timeout(PATIENCE);
            rig.engine.submit(batch).unwrap().wait().unwrap();
            was_torn && !errors.is_empty()
        }
    });
}

#[test]
fn no_byte_lands_after_a_read_is_cancelled() {
    cancel_reads(&device(), revocations(40));
}
