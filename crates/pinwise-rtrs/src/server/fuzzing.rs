//! A session's rules under any order of joins, requests, fences and losses, for the fuzz target.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use pinwise::{Error, ErrorKind, Result};

use super::session::{Action, Layout, Post, Route, Session};
use crate::{
    heartbeat::HeartbeatConfig,
    wire::{ConnectRequest, Header, Immediate},
};

const DEPTH: u8 = 4;

/// What the driver and the service would know.
struct World {
    session: Session,
    now: Instant,
    /// Each path's label, until it retires.
    labels: BTreeMap<usize, Option<u32>>,
    open: Vec<Route>,
    /// The requests that each path has sent and not had answered.
    asked: BTreeSet<(usize, u16)>,
    /// With the service, and those among them that each waiting path must outlast.
    running: BTreeSet<u16>,
    awaited: BTreeMap<usize, BTreeSet<u16>>,
    shutting: Vec<(Route, u16, u32)>,
}

impl World {
    fn join(&mut self, byte: u8) {
        let [path, dials, connection, extra] = [0, 2, 4, 6].map(|shift| byte >> shift & 3);
        let join = ConnectRequest {
            session: [0; 16],
            path: [path; 16],
            dials: u16::from(dials) * 0x5555,
            connection: (connection % (extra + 1)).into(),
            connections: (extra + 1).into(),
            may_start: true,
            label: Some((byte & 15).into()).filter(|_| path > 0),
        };
        assert_eq!(ConnectRequest::parse(&join.emit()).unwrap(), join);
        if let Ok(route) = self.session.handle_connect_request(&join) {
            assert!(!self.open.contains(&route), "two connections have one place");
            self.labels.entry(route.path).or_insert(join.label);
            self.open.push(route);
        }
    }

    /// Something has come on a connection.
    fn receive(&mut self, route: Route, kind: u8, byte: u8) -> Result<()> {
        if kind == 0 {
            self.awaited.entry(route.path).or_insert_with(|| self.running.clone());
            return self.session.handle_info_request(route.path, self.now);
        }
        if !self.session.handle_traffic(route.path, self.now)? {
            return Ok(());
        }
        if kind == 1 {
            let signals = [
                Immediate::Heartbeat,
                Immediate::HeartbeatAck,
                Immediate::Fence((byte >> 4).into()),
            ];
            return self.session.handle_immediate(
                route.path,
                signals[usize::from(byte % 3)],
                self.now,
            );
        }
        let chunk = u16::from(byte % DEPTH);
        let header = Header { is_write: byte & 4 != 0, message: 1, target: None };
        self.session.handle_request(route, chunk, Layout::new(&header, 513, &[byte >> 7]), None)?;
        assert!(self.asked.insert((route.path, chunk)), "a path has two requests in one chunk");
        Ok(())
    }

    fn close(&mut self, index: usize) {
        let route = self.open.remove(index);
        self.shutting.retain(|(by, ..)| *by != route);
        self.session.handle_closed(
            route.path,
            Error::new(ErrorKind::Disconnected, "lost"),
            self.now,
        );
    }

    fn respond(&mut self, chunk: u16) {
        self.running.remove(&chunk);
        for chunks in self.awaited.values_mut() {
            chunks.remove(&chunk);
        }
        self.session.handle_response(chunk, 0, self.now);
    }

    fn act(&mut self) {
        while let Some(action) = self.session.poll_action() {
            match action {
                Action::Run { chunk, .. } => {
                    assert!(self.running.insert(chunk), "a chunk runs twice")
                }
                Action::Post(route, Post::Answer { chunk, .. }) => {
                    assert!(self.asked.remove(&(route.path, chunk)), "an answer to no request");
                }
                Action::Post(route, Post::Invalidate { chunk, serial }) => {
                    self.shutting.push((route, chunk, serial))
                }
                Action::Post(route, Post::Keys) => {
                    assert!(self.awaited[&route.path].is_empty(), "keys while an old request runs");
                }
                Action::Post(_, Post::Immediate(Immediate::FenceAck(label))) => {
                    assert!(self.labels.values().all(|&it| it != Some(label)), "a fence is early");
                }
                Action::Retire { path } => {
                    assert!(self.open.iter().all(|route| route.path != path));
                    self.labels.remove(&path).expect("a path retires once");
                    self.awaited.remove(&path);
                    self.asked.retain(|&(by, _)| by != path);
                }
                Action::Post(route, _) => assert!(self.labels.contains_key(&route.path)),
                Action::Close { path, .. } => assert!(self.labels.contains_key(&path)),
            }
        }
    }
}

/// A request runs once however it is repeated, keys and fences wait for the requests before them, and
/// nothing is left in the end.
pub fn session(bytes: &[u8]) {
    let (labels, open, asked, running, awaited, shutting) = Default::default();
    let session = Session::new(DEPTH.into(), bytes.len() % 2 == 1);
    let mut world =
        World { session, now: Instant::now(), labels, open, asked, running, awaited, shutting };
    for &[step, byte] in bytes.as_chunks().0 {
        let index = usize::from(step >> 4) % world.open.len().max(1);
        match (step & 15, world.open.get(index).copied()) {
            (0..3, _) => world.join(byte),
            (kind @ 3..9, Some(route)) => {
                if let Err(cause) = world.receive(route, kind - 3, byte) {
                    world.session.close(route.path, cause);
                }
            }
            (9, Some(_)) => world.close(index),
            (10..13, _) if world.running.contains(&(byte % DEPTH).into()) => {
                world.respond((byte % DEPTH).into())
            }
            (13 | 14, _) if !world.shutting.is_empty() => {
                let (_, chunk, serial) =
                    world.shutting.remove(usize::from(byte) % world.shutting.len());
                world.session.handle_invalidated(chunk, serial);
            }
            (15, _) => {
                world.now += Duration::from_secs((byte % 32).into());
                world.session.handle_tick(world.now, HeartbeatConfig::LINUX);
            }
            _ => {}
        }
        world.act();
    }
    while !world.open.is_empty() || !world.running.is_empty() {
        match world.running.first() {
            Some(&chunk) => world.respond(chunk),
            None => world.close(0),
        }
        world.act();
    }
    assert!(world.session.paths() == 0 && world.session.is_idle());
}
