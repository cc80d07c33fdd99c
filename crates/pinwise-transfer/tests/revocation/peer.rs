//! The other process, and the test's handle on it. Orders and answers are lines over TCP.

use std::{
    env,
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    thread::{self, JoinHandle},
    time::Duration,
};

use pinwise::{Budget, Device, ErrorKind};
use pinwise_testing::{PATIENCE, any_port, device};
use pinwise_transfer::{Access, Batch, Config, Engine, Lease, Region, Ticket};
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};

use crate::{
    link::{Link, Side, Trouble},
    rig::{FILLS, SECRET, SLOT, contents, is_torn, slot},
};

pub(crate) struct Peer {
    /// None on another host.
    child: Option<Child>,
    orders: BufReader<TcpStream>,
}

impl Peer {
    pub(crate) fn child(device: &Device) -> Self {
        let mut child = Command::new(env::current_exe().unwrap())
            .args(["peer::serve", "--exact", "--ignored", "--nocapture"])
            .env("PINWISE_TEST_DEVICE", device.name())
            .env("PINWISE_TEST_LISTEN", "127.0.0.1:0")
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let address = BufReader::new(child.stdout.as_mut().unwrap())
            .lines()
            .find_map(|line| Some(line.unwrap().split_once("orders at ")?.1.to_owned()))
            .expect("the peer listens");
        Self::at(&address, Some(child))
    }

    pub(crate) fn remote() -> Option<Self> {
        Some(Self::at(&env::var("PINWISE_TEST_PEER").ok()?, None))
    }

    fn at(address: &str, child: Option<Child>) -> Self {
        let socket = TcpStream::connect(address.parse::<SocketAddr>().unwrap()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { child, orders: BufReader::new(socket) }
    }

    pub(crate) fn ask(&mut self, order: &str) -> String {
        self.orders.get_mut().write_all(format!("{order}\n").as_bytes()).unwrap();
        let mut answer = String::new();
        self.orders.read_line(&mut answer).expect("the peer answers");
        assert!(!answer.is_empty(), "the peer has failed at {order:?}");
        answer.trim().into()
    }

    fn pid(&self) -> Pid {
        Pid::from_child(self.child.as_ref().expect("only a child is signalled"))
    }

    /// Returns once every thread of the child has stopped.
    pub(crate) fn stop(&self) {
        process::kill_process(self.pid(), Signal::STOP).unwrap();
        let (_, status) =
            process::waitpid(Some(self.pid()), WaitOptions::UNTRACED).unwrap().unwrap();
        assert!(status.stopped(), "the peer has ended");
    }

    pub(crate) fn resume(&self) {
        process::kill_process(self.pid(), Signal::CONT).unwrap();
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

pub(crate) fn allow_many_files() {
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}

/// The peer's memory has a slot for each of `FILLS`, and then one to read into.
const LANDING: usize = FILLS.len();

struct Session {
    device: Device,
    link: Link,
    engine: Engine,
    region: Region,
    /// Transfers one after another, and then the kind of the error that ended them.
    load: Option<JoinHandle<ErrorKind>>,
    leases: Vec<Lease>,
    crowd: Vec<(Engine, Region)>,
}

impl Session {
    fn new() -> Self {
        let device = device();
        let (link, engine) = Link::with_engine(&device, any_port(), Side::Peer);
        let bytes = [vec![FILLS[0]; SLOT], vec![FILLS[1]; SLOT], vec![0; SLOT]].concat();
        let region = engine.register(bytes).unwrap();
        Self { device, link, engine, region, load: None, leases: Vec::new(), crowd: Vec::new() }
    }

    /// Transfers the whole lease again and again, so that it is busy whenever it ends.
    fn start_load(&mut self, ticket: Ticket, writes: bool) {
        let engine = self.engine.clone();
        let region = self.region.clone();
        self.load = Some(thread::spawn(move || {
            let zeros = vec![0; SLOT];
            let mut fill = 0;
            loop {
                let batch = if writes {
                    Batch::write(&ticket, &region, slot(fill))
                } else {
                    region.write_at(LANDING * SLOT, &zeros).unwrap();
                    Batch::read(&ticket, &region, slot(LANDING))
                };
                let transfer = engine.submit(batch.silent().timeout(PATIENCE));
                if let Err(error) = transfer.and_then(|transfer| transfer.wait()) {
                    return error.kind();
                }
                fill = 1 - fill;
            }
        }));
    }

    /// Starts one more engine, which writes `number` to that word of the lease and then idles.
    fn join_crowd(&mut self, ticket: &Ticket, number: u64) {
        let device = self.device.charged_to(&Budget::new(16 << 20).owner("one of a crowd"));
        let config = Config::new().listen([any_port()]).idle_timeout(Duration::from_secs(3600));
        let engine = Engine::start(&device, config).unwrap();
        let region = engine.register((!number).to_le_bytes().to_vec()).unwrap();
        let batch = Batch::write(ticket, &region, 0..8).at(number * 8..number * 8 + 8);
        engine.submit(batch.timeout(PATIENCE)).unwrap().wait().unwrap();
        self.crowd.push((engine, region));
    }

    fn obey(&mut self, order: &str) -> String {
        match order.split(' ').collect::<Vec<_>>()[..] {
            [verb @ ("write" | "read"), ticket] => {
                self.start_load(ticket.parse().unwrap(), verb == "write");
            }
            ["outcome"] => return format!("{:?}", self.load.take().unwrap().join().unwrap()),
            ["landed"] => {
                let landed = contents(&self.region, LANDING);
                let state = if landed.contains(&SECRET) {
                    "secret"
                } else if is_torn(&landed) {
                    "torn"
                } else if landed[0] == 0 {
                    "nothing"
                } else {
                    "whole"
                };
                return state.into();
            }
            ["lease", index] => {
                let pages = crate::rig::shuffled(index.parse().unwrap());
                let lease = self.region.lease(pages, Access::READ, Duration::MAX).unwrap();
                let ticket = lease.ticket().to_string();
                self.leases.push(lease);
                return ticket;
            }
            ["suffer", name] => {
                let trouble = Trouble::ALL.into_iter().find(|it| format!("{it:?}") == name);
                self.link.suffer(trouble.unwrap());
            }
            ["join", ticket, number] => {
                self.join_crowd(&ticket.parse().unwrap(), number.parse().unwrap());
            }
            _ => panic!("{order:?} is no order"),
        }
        "done".into()
    }
}

#[test]
#[ignore = "the other tests start it as their peer"]
fn serve() {
    let Ok(address) = env::var("PINWISE_TEST_LISTEN") else { return };
    allow_many_files();
    let listener = TcpListener::bind(&address).unwrap();
    println!("orders at {}", listener.local_addr().unwrap());
    for socket in listener.incoming() {
        let mut socket = socket.unwrap();
        let mut session = Session::new();
        for order in BufReader::new(socket.try_clone().unwrap()).lines().map_while(Result::ok) {
            socket.write_all(format!("{}\n", session.obey(&order)).as_bytes()).unwrap();
        }
        // A child has one test to serve, and must not outlive it.
        if address.ends_with(":0") {
            return;
        }
    }
}
