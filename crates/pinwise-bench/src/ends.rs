//! The two ends of a test: the server that waits for a client, and the client that dials it.
//!
//! This is the top of the crate. It places the thread, makes the control connection and hands it to
//! the session.

use std::net::{IpAddr, SocketAddr};

use pinwise::{ErrorKind, Result};

use crate::{
    Bench, Observer,
    control::{self, ControlListener},
    handshake,
    placement::{self, Placement},
    session,
};

impl Bench {
    /// Runs `test` on the chosen cores. Once the user has stopped it, only wrong bytes are a failure.
    fn placed(&self, test: impl FnOnce(Placement) -> Result<()>) -> Result<()> {
        let placement = Placement::choose(&self.settings, self.device.name())?;
        let _placed = placement::confine(&placement.cores)?;
        let outcome = test(placement);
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
        self.placed(|placement| {
            let mut listener = ControlListener::open(self, address, port)?;
            out.listening(listener.address()?);
            loop {
                let mut control = listener.next(self, out)?;
                match handshake::exchange(self, &mut control) {
                    Ok(handshake) => {
                        // Later clients are refused at once, and with -R the queue pairs need the port.
                        drop(listener);
                        return session::run(self, control, handshake, placement, out);
                    }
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
        self.placed(|placement| {
            let mut control = control::dial(self, addresses)?;
            let handshake = handshake::exchange(self, &mut control)
                .map_err(|error| control.blame(self.settings.test, error))?;
            session::run(self, control, handshake, placement, out)
        })
    }
}
