//! The two ends of a test: the server that waits for a client, and the client that dials it.
//!
//! This is the top of the crate. It places the thread, makes the control connection and hands it to
//! the session.

use std::net::{IpAddr, SocketAddr};

use pinwise::{ErrorKind, Result};

use crate::{
    Bench, Observer,
    control::{self, Control, ControlListener},
    handshake::{self, Handshake},
    placement::{self, AffinityGuard, Placement},
    session,
};

/// A peer that has been through the handshake, and the test on the card that leads to it.
type Meeting = (Bench, Control, Handshake);

impl Bench {
    pub(crate) fn place(&self) -> Result<(Placement, AffinityGuard)> {
        let placement = Placement::choose(&self.settings, self.device.name())?;
        let guard = placement::confine(&placement.cores)?;
        Ok((placement, guard))
    }

    /// Runs the test with the peer that `meet` finds, on the cores of that peer's card. Once the user
    /// has stopped it, only wrong bytes are a failure.
    fn run_with(
        &self,
        out: &mut dyn Observer,
        meet: impl FnOnce(&mut dyn Observer) -> Result<Meeting>,
    ) -> Result<()> {
        // Cores that cannot be had must fail before the wait for a peer.
        let waiting = self.place()?;
        let outcome = meet(out).and_then(|(bench, mut control, handshake)| {
            drop(waiting);
            let (placement, _placed) = bench.place()?;
            session::run(&bench, &mut control, handshake, placement, out)
                .map_err(|error| control.blame(self.settings.test, error))
        });
        self.monitor.end();
        outcome.or_else(|error| {
            if self.monitor.is_stopped() && error.kind() != ErrorKind::Protocol {
                Ok(())
            } else {
                Err(error)
            }
        })
    }

    /// Listens on `address`, or else on all of this machine's, and runs the test with one client.
    ///
    /// It waits for that client without limit. A connection that does not open as perftest's
    /// protocol does is dropped, and the wait goes on.
    pub fn serve(&self, address: Option<IpAddr>, port: u16, out: &mut dyn Observer) -> Result<()> {
        self.run_with(out, |out| {
            let mut listener = ControlListener::open(self, address, port)?;
            out.listening(listener.address()?);
            loop {
                let (bench, mut control) = listener.next(self, out)?;
                match handshake::exchange(&bench, &mut control) {
                    // The listener goes: later clients are refused, and with -R the queue pairs need
                    // the port.
                    Ok(handshake) => return Ok((bench, control, handshake)),
                    Err(error) if self.monitor.is_stopped() => {
                        return Err(error.with_kind(ErrorKind::Disconnected));
                    }
                    Err(error) => out.turned_away(&control::dropped(control.peer, error)),
                }
            }
        })
    }

    /// Runs the test with the server at the first of `addresses` that answers. The server may start
    /// up to 3 s later.
    pub fn connect(&self, addresses: &[SocketAddr], out: &mut dyn Observer) -> Result<()> {
        self.run_with(out, |_| {
            let (bench, mut control) = control::dial(self, addresses)?;
            let handshake = handshake::exchange(&bench, &mut control)
                .map_err(|error| control.blame(self.settings.test, error))?;
            Ok((bench, control, handshake))
        })
    }
}
