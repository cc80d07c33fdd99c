//! The clients. An error makes one connect again, and a wrong byte makes it panic.

use std::{
    io::{BufRead, BufReader, Write},
    net::{IpAddr, SocketAddr, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use futures_util::future::try_join_all;
use pinwise::{Device, Error, ErrorKind, Result};
use pinwise_bench::{Bench, Observer, Options, Row, Settings, Setup};
use pinwise_fabric::{Hosts, Plan, Stage};
use pinwise_rds::{Node, NodeConfig};
use pinwise_rnbd::{Disk, Mode};
use pinwise_rpc::{Client, ClientConfig, Encode, Request};
use pinwise_runtime::block_on;
use pinwise_testing::pattern;
use pinwise_transfer::Engine;
use serde_json::{Value, json};

use super::{
    relay::Relay,
    upstream::{NFS, READ, WRITE},
};

/// Printed for each exchange whose bytes were right.
pub(super) const CHECKED: &str = "+";
pub(super) const LONGEST: usize = 1 << 20;
pub(super) const ECHO_PORT: u16 = 4000;
const TIMEOUT: Duration = Duration::from_secs(20);
/// Requests in flight together.
const DEPTH: usize = 4;

pub(super) type Work = fn(&Device, &Part) -> Result<()>;

pub(super) struct Part {
    slot: String,
    own: IpAddr,
    server: SocketAddr,
    is_ending: Arc<AtomicBool>,
}

impl Part {
    pub(super) fn parse(text: &str) -> Self {
        let [slot, own, server] = Vec::from_iter(text.split(' '))[..] else { panic!("{text}") };
        let is_ending = Arc::<AtomicBool>::default();
        signal_hook::flag::register(signal_hook::consts::SIGTERM, is_ending.clone()).unwrap();
        Self {
            slot: slot.into(),
            own: own.parse().unwrap(),
            server: server.parse().unwrap(),
            is_ending,
        }
    }

    /// Gives `exchange` the seeds and lengths of some patterns, until it fails or the client is to end.
    fn repeat(
        &self,
        mut exchange: impl FnMut([(usize, usize); DEPTH]) -> Result<()>,
    ) -> Result<()> {
        while !self.is_ending.load(Relaxed) {
            let len = || fastrand::usize(..=LONGEST >> fastrand::usize(..10));
            exchange([(); DEPTH].map(|()| (fastrand::u16(..).into(), len())))?;
            println!("{CHECKED}");
            thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }
}

pub(super) fn run(work: Work, device: &str, part: &Part) {
    let device = Device::open(device).unwrap();
    while let Err(error) = work(&device, part) {
        eprintln!("{error}");
        thread::sleep(Duration::from_millis(50));
    }
}

fn with_bulk(client: &Client, mut request: Request, bytes: &[u8]) -> Result<Request> {
    let mut buffer = client.pool().take(bytes.len())?;
    buffer.copy_from(bytes)?;
    request.args().bulk(buffer.freeze());
    Ok(request)
}

pub(super) fn rpc(device: &Device, part: &Part) -> Result<()> {
    let client = Client::connect(device, part.server, ClientConfig::new())?;
    let echo = async |(seed, len)| {
        let mut request = client.request(0x2070_7769, 1, 3);
        let bytes = pattern(seed, len);
        request.expect_bulk(len);
        let response = client.call_async(with_bulk(&client, request, &bytes)?).await?;
        assert!(response.results().bulk(len).unwrap() == bytes, "a wrong echo");
        Ok(())
    };
    part.repeat(|patterns| block_on(TIMEOUT, try_join_all(patterns.map(&echo))).map(drop))
}

pub(super) fn nfs(device: &Device, part: &Part) -> Result<()> {
    let client = Client::connect(device, part.server, ClientConfig::new())?;
    let write_and_read = async |(seed, len)| {
        let [mut write, mut read] = [WRITE, READ].map(|it| client.request(NFS, 3, it));
        let bytes = pattern(seed, len);
        write.args().u32(seed as u32);
        let response = client.call_async(with_bulk(&client, write, &bytes)?).await?;
        assert!(response.results().bool().unwrap(), "a wrong write");
        read.expect_bulk(len).args().u32(seed as u32).u32(len as u32);
        let response = client.call_async(read).await?;
        let mut results = response.results();
        results.fixed(16).unwrap();
        assert!(results.bulk(len).unwrap() == bytes, "a wrong read");
        Ok(())
    };
    part.repeat(|patterns| block_on(TIMEOUT, try_join_all(patterns.map(&write_and_read))).map(drop))
}

pub(super) fn block(device: &Device, part: &Part) -> Result<()> {
    let config = pinwise_rtrs::ClientConfig::new().timeout(TIMEOUT);
    let session = pinwise_rtrs::Client::connect(device, part.server, config)?;
    let disk = Disk::open(session, &part.slot, Mode::ReadWrite)?;
    part.repeat(|[(seed, len), ..]| {
        let bytes = pattern(seed, len.next_multiple_of(512));
        let mut back = vec![0; bytes.len()];
        disk.write_at(0, &bytes)?;
        disk.read_at(0, &mut back)?;
        assert!(back == bytes, "a wrong read");
        Ok(())
    })
}

struct Unwatched;

impl Observer for Unwatched {
    fn listening(&mut self, _: SocketAddr) {}

    fn turned_away(&mut self, _: &Error) {}

    fn connected(&mut self, _: &Setup) {}

    fn measured(&mut self, _: &Row) {}
}

/// Only the control connection goes through the relay.
pub(super) fn bench(device: &Device, part: &Part) -> Result<()> {
    part.repeat(|[(seed, len), ..]| {
        let test = ["write-bw", "read-bw", "send-bw", "send-lat"][seed % 4].parse()?;
        let mut options = Options::default();
        options.size = Some(len as u64 / 32 + 1);
        options.iterations = Some(5);
        options.validate = true;
        options.events = true;
        // Without -R, a garbled key would have the server dial some other test's port.
        options.connection_manager = part.slot != "0" || seed % 3 == 0;
        let bench = Bench::new(device.clone(), Settings::new(test, &options)?)?;
        bench.connect(&[part.server], &mut Unwatched).inspect_err(|error| {
            let is_wrong = error.to_string().contains("data validation failed");
            assert!(!is_wrong || error.kind() != ErrorKind::Protocol, "{error}");
        })
    })
}

impl pinwise_fabric::Observer for Unwatched {
    fn progress(&self, _: Stage) {}

    fn tick(&self) -> bool {
        true
    }
}

/// Leads tests in which the server is both hosts. A relay gives it its second name.
pub(super) fn fabric(_: &Device, part: &Part) -> Result<()> {
    let relay = Relay::start(part.own, part.server);
    let names = [part.server, relay.address].map(|address| address.to_string());
    let plan = Plan {
        devices: vec![Device::SOFT.into()],
        gpus: None,
        gid_index: None,
        tos: None,
        duration: Duration::from_millis(2),
        window_bytes: None,
        timeout: TIMEOUT,
    };
    let settings = Default::default();
    let config = pinwise_fabric::Config { plan, settings, wait: TIMEOUT, allow: Vec::new() };
    part.repeat(|_| {
        let hosts = Hosts::Servers { names: &names, port: 0 };
        let report = pinwise_fabric::lead(hosts, &config, &Unwatched)?;
        // It would otherwise keep the sockets of every test.
        relay.cut();
        let mut text = Vec::new();
        pinwise_fabric::output::write_json(&report, &mut text).unwrap();
        let report: Value = serde_json::from_slice(&text).unwrap();
        assert!(!report.to_string().contains("wrong_bytes"), "{report}");
        if crate::fabric::directions_passed(&report) < 2 {
            return Err(Error::new(ErrorKind::Rejected, report["suspects"].to_string()));
        }
        Ok(())
    })
}

/// Sends a line of `transfer bench`'s, if there is one, and waits for the server's next.
fn ask(control: &mut BufReader<TcpStream>, request: Option<Value>) -> Result<String> {
    let lost = |cause| Error::os("the control connection has failed", cause);
    if let Some(request) = request {
        control.get_mut().write_all(format!("{request}\n").as_bytes()).map_err(lost)?;
    }
    let mut line = String::new();
    control.read_line(&mut line).map_err(lost)?;
    assert!(!line.contains("wrong bytes"), "{line}");
    let answer = serde_json::from_str(&line).unwrap_or(Err(line));
    answer.map_err(|text: String| Error::new(ErrorKind::Rejected, text))
}

/// Only the control connection goes through the relay. Each exchange has a lease of its own.
pub(super) fn transfer(device: &Device, part: &Part) -> Result<()> {
    const PAGES: usize = 4;
    let engine = Engine::start(device, pinwise_transfer::Config::new())?;
    part.repeat(|[(seed, len), ..]| {
        let page_bytes = (len / 16 + 1).next_multiple_of(8);
        let words = 1..=(PAGES * page_bytes / 8) as u64;
        let word = |at: u64| at.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(seed as u64);
        let bytes = Vec::from_iter(words.map(word).flat_map(u64::to_le_bytes));
        let is_write = seed % 2 == 0;
        let region =
            engine.register(if is_write { bytes.clone() } else { vec![0; bytes.len()] })?;

        let socket = TcpStream::connect(part.server).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        let control = &mut BufReader::new(socket);
        ask(control, None)?;
        let shape = json!({ "pages": PAGES, "page_bytes": page_bytes, "depth": 1 });
        let op = if is_write { "write" } else { "read" };
        let ticket =
            ask(control, Some(json!({ "lease": { "shape": shape, "op": op } })))?.parse()?;
        let all = 0..bytes.len() as u64;
        if is_write {
            engine.write(&ticket, &region, all)?;
            return ask(control, Some(json!({ "check": seed }))).map(drop);
        }
        ask(control, Some(json!({ "fill": seed })))?;
        engine.read(&ticket, &region, all)?;
        let mut back = vec![0; bytes.len()];
        region.read_at(0, &mut back)?;
        assert!(back == bytes, "a wrong read");
        Ok(())
    })
}

/// The server may give up echoes that were held up for long, but none may come twice or out of order.
pub(super) fn rds(device: &Device, part: &Part) -> Result<()> {
    let node = Node::start(device, NodeConfig::new().port(part.server.port()))?;
    let socket = node.bind((part.own, 0))?;
    let to = (part.server.ip(), ECHO_PORT);
    socket.set_read_timeout(Some(TIMEOUT));
    socket.set_write_timeout(Some(TIMEOUT));
    part.repeat(|patterns| {
        // An earlier process may have had this port.
        let mark = fastrand::u64(..).to_be_bytes();
        let messages = patterns.map(|(seed, len)| [&mark[..], &pattern(seed, len / 4)].concat());
        messages.iter().try_for_each(|message| socket.send_to(message, to).map(drop))?;
        let mut due = messages.iter();
        while due.len() > 0 {
            let echo = socket.recv()?;
            assert!(
                !echo.starts_with(&mark) || due.any(|message| **message == *echo),
                "a wrong echo"
            );
        }
        Ok(())
    })?;
    node.shutdown(TIMEOUT).map(drop)
}
