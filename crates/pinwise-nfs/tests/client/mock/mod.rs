//! An NFS server on `soft` that can be made to misbehave. The lab has the real one.

#![allow(dead_code, reason = "the library's tests and the program's each use a part")]

mod acl;
mod mount;
mod tree;
mod v3;
mod v4;

use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard},
};

use pinwise::{Budget, Error, ErrorKind};
use pinwise_rpc::{
    Auth, Call, Context, Credentials, Encode, Refusal, Server, ServerConfig, Service,
};

use self::tree::Outcome;
#[allow(unused_imports)]
pub(crate) use self::tree::{DIRECTORY, FILE, LINK, Tree};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    /// Answers with this status, and does nothing.
    Status(u32),
    /// Loses what was not committed, and then does it.
    LoseData,
    /// Does it, and closes the connection in place of a reply.
    DropReply,
    /// As `DropReply`, and restarts.
    Crash,
    /// Closes the connection and restarts, without having done it.
    CrashBefore,
    /// Does it and replies. It serves to run [`State::meanwhile`].
    Nothing,
    /// Does it, and never replies.
    Silence,
    /// Does it, and replies with only this many bytes.
    Truncate(usize),
}

type Interference = Box<dyn FnOnce(&mut Tree) + Send>;

pub(crate) struct State {
    pub tree: Tree,
    pub exports: Vec<&'static str>,
    pub mounted: Vec<String>,
    /// The most that it reads or writes at once, whatever it has announced.
    pub short: usize,
    /// What it announces.
    pub largest: u32,
    pub slots: u32,
    /// The most that it grants for one compound.
    pub operations: u32,
    /// It gives no attributes with a listing, a lookup or a new file.
    pub terse: bool,
    /// Each READ changes every file.
    pub is_restless: bool,
    /// Every page of a listing leads to the first.
    pub circular: bool,
    /// How often each operation has been run, by its name in version 3. `calls` counts the RPCs.
    pub counts: HashMap<&'static str, usize>,
    pub sessions: v4::Sessions,
    pub has_acls: bool,
    /// The connections that calls have come from.
    pub peers: HashSet<SocketAddr>,
    /// Who the latest call was from.
    pub caller: Option<Credentials>,
    /// What another client does just after the next fault.
    meanwhile: Option<Interference>,
    verifier: u64,
    faults: Vec<(&'static str, std::ops::Range<usize>, Fault)>,
    struck: Option<Fault>,
    silenced: Vec<Call>,
}

impl State {
    /// Has `fault` strike the `when`th next runs of `operation`, counting from 0.
    pub(crate) fn on(
        &mut self,
        operation: &'static str,
        when: std::ops::Range<usize>,
        fault: Fault,
    ) {
        let done = self.count(operation);
        self.faults.push((operation, done + when.start..done + when.end, fault));
    }

    /// Has `fault` strike the next run of `operation`, and another client then do `action`.
    pub(crate) fn interfere(
        &mut self,
        operation: &'static str,
        fault: Fault,
        action: impl FnOnce(&mut Tree) + Send + 'static,
    ) {
        self.on(operation, 0..1, fault);
        self.meanwhile = Some(Box::new(action));
    }

    pub(crate) fn count(&self, operation: &str) -> usize {
        self.counts.get(operation).copied().unwrap_or(0)
    }

    fn begin(&mut self, operation: &'static str) -> Outcome<()> {
        let number = self.count(operation);
        self.counts.insert(operation, number + 1);
        if self.is_restless && operation == "READ" {
            self.tree.0.iter_mut().for_each(|file| file.changes += 1);
        }
        let fault = self.faults.iter().find(|f| f.0 == operation && f.1.contains(&number));
        match fault.map(|fault| fault.2) {
            Some(Fault::Status(status)) => return Err(status),
            Some(Fault::LoseData) => self.lose_data(),
            Some(Fault::CrashBefore) => {
                self.struck = Some(Fault::Crash);
                return Err(5);
            }
            fault => self.struck = self.struck.or(fault),
        }
        Ok(())
    }

    fn lose_data(&mut self) {
        for file in &mut self.tree.0 {
            file.data = file.durable.clone();
        }
        self.verifier += 1;
    }

    pub(crate) fn restart(&mut self) {
        self.lose_data();
        self.sessions.forget();
    }
}

/// Results, with the data of a READ and what follows that.
#[derive(Clone, Default)]
pub(crate) struct Results {
    head: Vec<u8>,
    data: Option<Vec<u8>>,
    tail: Vec<u8>,
}

fn handle(index: usize) -> [u8; 8] {
    (index as u64).to_be_bytes()
}

fn index(args: &mut pinwise_rpc::Decoder<'_>) -> usize {
    u64::from_be_bytes(args.opaque(8).unwrap().try_into().unwrap()) as usize
}

struct Nfs(Arc<Mutex<State>>);

impl Service for Nfs {
    fn call(&mut self, _: &mut Context<'_>, call: Call) {
        let mut state = self.0.lock().unwrap();
        *state.counts.entry("calls").or_default() += 1;
        state.peers.insert(call.peer().address());
        if let Ok(Auth::Sys(credentials)) = call.auth() {
            state.caller = Some(credentials);
        }
        let mut results = match call.header().version {
            3 if call.header().program == acl::NFSACL && !state.has_acls => {
                return call.refuse(Refusal::Program);
            }
            3 if call.header().program == acl::NFSACL => {
                acl::serve(&mut state, call.header().procedure, &mut call.args())
            }
            3 => v3::serve(&mut state, call.header().procedure, &mut call.args()),
            _ => v4::serve(&mut state, &mut call.args()),
        };
        if state.struck.is_some()
            && let Some(action) = state.meanwhile.take()
        {
            action(&mut state.tree);
        }
        match state.struck.take() {
            Some(fault @ (Fault::DropReply | Fault::Crash)) => {
                if fault == Fault::Crash {
                    state.restart();
                }
                call.peer().close(Error::new(ErrorKind::Disconnected, "a fault"));
                return state.silenced.push(call);
            }
            Some(Fault::Silence) => return state.silenced.push(call),
            Some(Fault::Truncate(len)) => {
                results.head.truncate(len);
                results.data = None;
                results.tail.clear();
            }
            _ => {}
        }
        let mut encoder = call.results();
        encoder.fixed(&results.head);
        if let Some(data) = results.data {
            let mut buffer = call.peer().pool().take(data.len()).unwrap();
            buffer.extend_from(&data).unwrap();
            encoder.bulk(buffer.freeze()).raw(&results.tail);
        }
        call.reply(encoder).unwrap();
    }
}

pub(crate) struct Mock {
    pub address: SocketAddr,
    pub mount_port: u16,
    state: Arc<Mutex<State>>,
    _server: Server,
}

impl Mock {
    /// It exports its root, which is empty.
    pub(crate) fn start() -> Self {
        let state = Arc::new(Mutex::new(State {
            tree: Tree::new(),
            exports: vec!["/"],
            mounted: Vec::new(),
            short: usize::MAX,
            largest: 64 << 10,
            slots: 16,
            operations: 16,
            terse: false,
            is_restless: false,
            circular: false,
            counts: HashMap::new(),
            sessions: v4::Sessions::default(),
            has_acls: true,
            caller: None,
            peers: HashSet::new(),
            meanwhile: None,
            verifier: 1,
            faults: Vec::new(),
            struck: None,
            silenced: Vec::new(),
        }));
        let device = pinwise_testing::device().charged_to(&Budget::new(1 << 30).owner("mock"));
        let service = Nfs(state.clone());
        let any_port = pinwise_testing::any_port();
        let server = Server::start(&device, any_port, ServerConfig::new(), service).unwrap();
        let mount_port = mount::start(Arc::downgrade(&state));
        Self { address: server.local_addr(), mount_port, state, _server: server }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(crate) fn add(&self, directory: &str, name: impl AsRef<[u8]>, kind: u32, data: &[u8]) {
        self.state().tree.add(directory, name, kind, data);
    }

    /// What a restart would leave of a file.
    pub(crate) fn durable(&self, path: &str) -> Vec<u8> {
        self.state().tree.at(path).durable.clone()
    }

    pub(crate) fn names(&self, directory: &str) -> Vec<String> {
        self.state().tree.names(directory)
    }
}
