//! What lies between two engines, and can delay or cut off their traffic.

use std::{
    env,
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    process::Command,
    sync::{Arc, Condvar, Mutex},
    thread,
};

use pinwise::Device;
use pinwise_transfer::{Config, Engine};

/// What happens to the peer in mid-transfer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Trouble {
    None,
    /// Its process gets SIGSTOP. A card goes on with what was posted.
    Stopped,
    /// What it sends arrives late, but it still hears.
    Delayed,
    /// Nothing of it gets through until it is resumed.
    CutOff,
}

impl Trouble {
    pub(crate) const ALL: [Self; 4] = [Self::Stopped, Self::Delayed, Self::CutOff, Self::None];
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Test,
    Peer,
}

/// The way to one engine: a relay on `soft`, or else the link that `PINWISE_TEST_LINK` names, if any.
#[derive(Clone)]
pub(crate) struct Link(Arc<(Mutex<Trouble>, Condvar)>);

impl Link {
    /// Starts an engine on `side`, whose tickets lead through the link.
    pub(crate) fn with_engine(device: &Device, address: SocketAddr, side: Side) -> (Self, Engine) {
        let link = Self(Arc::new((Mutex::new(Trouble::None), Condvar::new())));
        let config = Config::new().listen([address]);
        if device.name() != "soft" {
            return (link, Engine::start(device, config).unwrap());
        }
        let relay = TcpListener::bind(address).unwrap();
        let config = config.advertise([relay.local_addr().unwrap()]);
        let engine = Engine::start(device, config).unwrap();
        let target = engine.local_addrs()[0];
        let relaying = link.clone();
        thread::spawn(move || relaying.relay(&relay, target, side));
        (link, engine)
    }

    fn relay(&self, listener: &TcpListener, target: SocketAddr, side: Side) {
        for dialler in listener.incoming() {
            let dialler = dialler.unwrap();
            let Ok(owner) = TcpStream::connect(target) else { return };
            for (from, to, is_from_peer) in
                [(&dialler, &owner, side == Side::Test), (&owner, &dialler, side == Side::Peer)]
            {
                let from = from.try_clone().unwrap();
                let to = to.try_clone().unwrap();
                let link = self.clone();
                thread::spawn(move || link.forward(from, to, is_from_peer));
            }
        }
    }

    /// Holds bytes, and also their end, for as long as the trouble lasts.
    fn forward(&self, mut from: TcpStream, mut to: TcpStream, is_from_peer: bool) {
        let (trouble, changed) = &*self.0;
        let holds = |trouble: &mut Trouble| {
            *trouble == Trouble::CutOff || (*trouble == Trouble::Delayed && is_from_peer)
        };
        let _ = to.set_nodelay(true);
        let mut bytes = vec![0; 32 << 10];
        loop {
            let len = from.read(&mut bytes).unwrap_or(0);
            drop(changed.wait_while(trouble.lock().unwrap(), holds).unwrap());
            if len == 0 || to.write_all(&bytes[..len]).is_err() {
                let _ = to.shutdown(Shutdown::Write);
                return;
            }
        }
    }

    pub(crate) fn suffer(&self, trouble: Trouble) {
        *self.0.0.lock().unwrap() = trouble;
        self.0.1.notify_all();
        let Ok(name) = env::var("PINWISE_TEST_LINK") else { return };
        // Packets that are in the queue keep their delay when it changes.
        let rule = match trouble {
            Trouble::Delayed => "delay 150ms loss 0%",
            Trouble::CutOff => "delay 0ms loss 100%",
            Trouble::None | Trouble::Stopped => "delay 0ms loss 0%",
        };
        let words = format!("qdisc replace dev {name} root netem {rule}");
        assert!(Command::new("tc").args(words.split(' ')).status().unwrap().success());
    }
}
