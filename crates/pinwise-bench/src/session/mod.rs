//! perftest's sequence of steps, from the handshake to the end of a test.
//!
//! The number and order of the exchanges are the protocol: a stock peer waits for every one of
//! them.

mod connect;
mod gid_reason;
mod measure;

use connect::Session;
use pinwise::{Error, ErrorKind, Result};

use crate::{
    Bench, Key, Observer, Role, control::Control, handshake::Handshake, placement::Placement,
    qps::TestQps,
};

/// Runs the test with a peer that has been through the handshake.
pub(crate) fn run(
    bench: &Bench,
    control: &mut Control,
    handshake: Handshake,
    placement: Placement,
    out: &mut dyn Observer,
) -> Result<()> {
    let is_stock = !handshake.peer.pinwise;
    let bench = &handshake.settle(bench, control)?;
    control.peer_timeout = Some(bench.settings.peer_timeout());
    let leads = (control.role == Role::Client) != bench.settings.reversed;
    let qps = TestQps::new(bench, leads, &handshake)?;
    let barrier_key = Key::default();
    let mut session = Session { bench, control, handshake, qps, leads, barrier_key };
    let setup = session.connect(placement)?;
    out.connected(&setup);
    for note in &bench.settings.notes {
        out.note(note);
    }
    measure::measure(&mut session, out).map_err(|error| {
        // A queue pair that failed first is the likelier cause of the control connection's failure.
        match session.qps.workers.iter_mut().find_map(|group| group.failure.take()) {
            Some(first) if error.kind() != ErrorKind::Protocol => {
                let both = Error::new(first.kind(), format!("{first}; then {error}"));
                match first.help().or(error.help()) {
                    Some(help) => both.with_help(help),
                    None => both,
                }
            }
            _ => error,
        }
    })?;
    drop(session);
    // Stock perftest fails if its last record does, and siw may fail a send whose connection closes
    // as soon as it has arrived. The other queue pairs have gone, as perftest waits for that.
    if is_stock && bench.settings.managed_control {
        control.linger();
    }
    Ok(())
}
