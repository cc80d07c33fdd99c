//! A machine with fake cards, and the commands that run on it.

use std::{
    env,
    ffi::{OsStr, OsString},
    fmt, fs, io,
    net::SocketAddr,
    os::unix::{fs::PermissionsExt, net::UnixStream},
    process::Command,
    sync::{Arc, Mutex, PoisonError},
    thread::{self, JoinHandle},
};

use tempfile::TempDir;

use crate::{
    Adapter, Card, Incident, Release,
    control::{self, Control},
    kernel, protocol, sysfs,
};

const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libfake_preload.so"));
const PRELOAD_NAME: &str = "libfake_preload.so";
const MAX_CARDS: usize = 16;

/// What a machine has.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    /// Its cards, which are all on one fabric.
    pub adapters: Vec<Adapter>,
    /// The rdma-core that its programs load.
    pub release: Release,
    /// Whether its kernel says that it copies pinned pages at a `fork`, as Linux does from 5.12.
    pub copy_on_fork: bool,
    /// Whether its ports have a second P_Key, which the connection manager's paths then use.
    pub partitioned: bool,
    /// How its programs are paced, if their instructions are being counted.
    pub meter: Option<Meter>,
}

/// Paces the programs of a machine so that none spins, and marks a part of their run.
///
/// A post returns only once the send queue is empty, so a sender never waits for a slow receiver.
#[derive(Clone, Copy, Debug)]
pub struct Meter {
    /// At these two of its doorbells, counted from 1, a process calls `fake_card_mark`.
    pub marks: [u64; 2],
    /// For a ping-pong: a post also waits until another process has posted.
    pub takes_turns: bool,
}

impl Setup {
    /// A machine with these cards, in this order.
    pub fn new(cards: &[Card], release: Release) -> Self {
        let adapters = cards.iter().enumerate().map(|(index, &card)| Adapter::new(card, index));
        Self {
            adapters: adapters.collect(),
            release,
            copy_on_fork: true,
            partitioned: false,
            meter: None,
        }
    }

    /// The kind of its first card.
    pub fn card(&self) -> Card {
        self.adapters[0].card
    }

    /// The name of its first card.
    pub fn device(&self) -> &str {
        &self.adapters[0].name
    }

    /// The P_Key table of each port. The connection manager uses the last entry.
    pub(crate) fn pkeys(&self) -> &'static [u16] {
        if self.partitioned { &[0xffff, 0x8001] } else { &[0xffff] }
    }

    fn check(&self) -> Result<(), String> {
        let release = self.release;
        if !(1..=MAX_CARDS).contains(&self.adapters.len()) {
            return Err(format!("a machine has from 1 to {MAX_CARDS} cards"));
        }
        if let Some(Adapter { card, .. }) =
            self.adapters.iter().find(|adapter| !adapter.card.releases().contains(&release))
        {
            return Err(format!("the {release} rdma-core cannot drive {card}"));
        }
        match release.missing() {
            Some(remedy) => Err(format!("the {release} rdma-core is not installed: {remedy}")),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.adapters.iter().map(|adapter| &*adapter.name).collect();
        write!(f, "{} with the {} rdma-core", names.join(" and "), self.release)
    }
}

/// A running fake kernel. It is a thread of this process, and ends when this is dropped.
#[derive(Debug)]
pub struct Machine {
    setup: Setup,
    faults: Arc<Mutex<Vec<String>>>,
    /// The kernel ends when this is shut down.
    lifeline: UnixStream,
    thread: Option<JoinHandle<()>>,
    root: TempDir,
}

impl Machine {
    /// Starts a machine.
    pub fn start(setup: Setup) -> io::Result<Self> {
        setup.check().map_err(io::Error::other)?;
        let root = tempfile::Builder::new().prefix("fake-card-").tempdir()?;
        // A test may run a program as another user.
        fs::set_permissions(root.path(), fs::Permissions::from_mode(0o755))?;
        fs::write(root.path().join(PRELOAD_NAME), PRELOAD)?;
        sysfs::create(root.path(), &setup)?;

        let listener = kernel::listen(&root.path().join(protocol::SOCKET))?;
        let (lifeline, watched) = UnixStream::pair()?;
        let faults = Arc::default();
        let thread = thread::Builder::new().name("fake kernel".into()).spawn({
            let setup = setup.clone();
            let faults = Arc::clone(&faults);
            move || kernel::serve(setup, faults, &listener, &watched).expect("the fake kernel")
        })?;
        Ok(Self { setup, faults, lifeline, thread: Some(thread), root })
    }

    /// What it has.
    pub fn setup(&self) -> &Setup {
        &self.setup
    }

    /// A command that runs on this machine, as do the programs that it starts.
    ///
    /// `PINWISE_TEST_DEVICE` names the first card, and `PINWISE_FAKE_RELEASE` the release.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env(protocol::ROOT_VARIABLE, self.root.path());
        command.env("PINWISE_TEST_DEVICE", self.setup.device());
        command.env("PINWISE_FAKE_RELEASE", self.setup.release.to_string());
        command.env("LD_PRELOAD", prepended(self.root.path().join(PRELOAD_NAME), "LD_PRELOAD"));
        if let Some(prefix) = self.setup.release.prefix() {
            command.env("LD_LIBRARY_PATH", prepended(prefix.join("lib"), "LD_LIBRARY_PATH"));
            // rdma-core's own programs run only with the release that they are part of.
            command.env("PATH", prepended(prefix.join("bin"), "PATH"));
        }
        command
    }

    /// The addresses that its programs listen on through the connection manager.
    pub fn listeners(&self) -> io::Result<Vec<SocketAddr>> {
        Ok(serde_json::from_slice(&control::exchange(self.root.path(), &Control::Listeners)?)?)
    }

    /// Makes something happen to one of its cards.
    pub fn inject(&self, incident: Incident) -> io::Result<()> {
        control::exchange(self.root.path(), &Control::Inject(incident)).map(drop)
    }

    /// What programs have done since the last call that would corrupt memory or stop a real card,
    /// such as overrunning a CQ or unmapping a ring that is in use.
    pub fn take_faults(&self) -> Vec<String> {
        std::mem::take(&mut self.faults.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// A list of paths in the environment, with one more in front.
fn prepended(first: impl Into<OsString>, variable: &str) -> OsString {
    let mut list = first.into();
    if let Some(rest) = env::var_os(variable).filter(|rest| !rest.is_empty()) {
        list.push(":");
        list.push(rest);
    }
    list
}

impl Drop for Machine {
    fn drop(&mut self) {
        let _ = self.lifeline.shutdown(std::net::Shutdown::Both);
        let has_panicked = self.thread.take().is_some_and(|thread| thread.join().is_err());
        assert!(!has_panicked || thread::panicking(), "the fake kernel has panicked");
    }
}
