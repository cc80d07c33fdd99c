//! A server with a small program, and helpers to call it.

use std::{net::SocketAddr, sync::mpsc};

use pinwise::{Budget, Device, Frozen, Pool, Result};
use pinwise_rpc::{
    Auth, Call, Client, ClientConfig, Context, Encode, Pending, Refusal, Request, Response, Server,
    ServerConfig, Service,
};
use pinwise_runtime::block_on;
use pinwise_testing::pattern;
pub(crate) use pinwise_testing::{PATIENCE, any_port, until};

pub(crate) const PROGRAM: u32 = 0x2000_0002;

pub(crate) const NULL: u32 = 0;
/// Takes two opaque fields and a word, and returns them: the first as bulk data.
pub(crate) const ECHO: u32 = 1;
/// Returns as much bulk data as a word asks for.
pub(crate) const READ: u32 = 2;
/// Is left for the test to answer.
pub(crate) const HOLD: u32 = 3;
pub(crate) const WHO: u32 = 4;

/// With a budget of its own.
pub(crate) fn device(limit: usize) -> (Device, Budget) {
    let budget = Budget::new(limit);
    (pinwise_testing::device().charged_to(&budget.owner("test")), budget)
}

pub(crate) fn frozen(pool: &Pool, bytes: &[u8]) -> Result<Frozen> {
    let mut buffer = pool.take(bytes.len())?;
    buffer.copy_from(bytes)?;
    Ok(buffer.freeze())
}

pub(crate) struct Program {
    pub(crate) held: mpsc::Sender<Call>,
    pub(crate) callbacks: mpsc::Sender<Vec<u8>>,
}

impl Program {
    /// For a test that holds no call, and makes no callback.
    pub(crate) fn unheard() -> Self {
        Self { held: mpsc::channel().0, callbacks: mpsc::channel().0 }
    }
}

impl Service for Program {
    fn call(&mut self, _: &mut Context<'_>, call: Call) {
        let mut args = call.args();
        let mut results = call.results();
        let pool = call.peer().pool();
        let mut run = || -> Result<()> {
            match call.header().procedure {
                ECHO => {
                    let bulk = frozen(pool, args.opaque(usize::MAX)?)?;
                    results.bulk(bulk).opaque(args.opaque(usize::MAX)?).u32(args.u32()?);
                }
                READ => {
                    results.bulk(frozen(pool, &pattern(1, args.u32()? as usize))?);
                }
                WHO => match call.auth()? {
                    Auth::Sys(who) => {
                        results.opaque(format!("{who:?}").as_bytes());
                    }
                    other => {
                        results.opaque(format!("{other:?}").as_bytes());
                    }
                },
                _ => {}
            }
            Ok(())
        };
        match (call.header().program, call.header().procedure, run()) {
            (PROGRAM, HOLD, _) => {
                let _ = self.held.send(call);
            }
            (PROGRAM, ..=WHO, Ok(())) => {
                let _ = call.reply(results);
            }
            (PROGRAM, ..=WHO, Err(_)) => call.refuse(Refusal::Arguments),
            (PROGRAM, ..) => call.refuse(Refusal::Procedure),
            _ => call.refuse(Refusal::Program),
        }
    }

    fn called_back(&mut self, _: &mut Context<'_>, _: &pinwise_rpc::Peer, reply: &[u8]) {
        self.callbacks.send(reply.to_vec()).unwrap();
    }
}

pub(crate) struct Rig {
    pub(crate) server: Server,
    pub(crate) budget: Budget,
    pub(crate) held: mpsc::Receiver<Call>,
    pub(crate) callbacks: mpsc::Receiver<Vec<u8>>,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(ServerConfig::new(), 256 << 20)
    }

    pub(crate) fn with(config: ServerConfig, limit: usize) -> Self {
        Self::at(any_port(), config, limit)
    }

    pub(crate) fn at(address: SocketAddr, config: ServerConfig, limit: usize) -> Self {
        let (device, budget) = device(limit);
        let calls = mpsc::channel();
        let replies = mpsc::channel();
        let program = Program { held: calls.0, callbacks: replies.0 };
        let server = Server::start(&device, address, config, program).unwrap();
        Self { server, budget, held: calls.1, callbacks: replies.1 }
    }

    pub(crate) fn client(&self) -> Client {
        self.client_with(ClientConfig::new())
    }

    pub(crate) fn client_with(&self, config: ClientConfig) -> Client {
        Client::connect(&device(256 << 20).0, self.server.local_addr(), config).unwrap()
    }

    pub(crate) fn next_held(&self) -> Call {
        self.held.recv_timeout(PATIENCE).unwrap()
    }
}

pub(crate) fn submit(client: &Client, request: Request) -> Pending {
    client.submit(request).unwrap()
}

pub(crate) fn wait(mut pending: Pending) -> Result<Response> {
    block_on(PATIENCE, pending.wait_async())
}

pub(crate) fn ping(client: &Client) {
    assert_eq!(client.call(client.request(PROGRAM, 1, NULL)).unwrap().results().rest(), b"");
}

pub(crate) fn answer(call: Call) {
    let results = call.results();
    call.reply(results).unwrap();
}

/// An echo of `bulk` bytes of bulk data and `plain` others, in flight.
pub(crate) struct Echo(Pending, usize, usize);

impl Echo {
    pub(crate) fn start(client: &Client, bulk: usize, plain: usize) -> Self {
        let mut request = client.request(PROGRAM, 1, ECHO);
        let data = frozen(&client.pool(), &pattern(bulk, bulk)).unwrap();
        request
            .expect(plain + 16)
            .expect_bulk(bulk)
            .args()
            .bulk(data)
            .opaque(&pattern(7, plain))
            .u32(77);
        Self(submit(client, request), bulk, plain)
    }

    pub(crate) fn check(self) -> Response {
        let Self(pending, bulk, plain) = self;
        let response = wait(pending).unwrap_or_else(|error| panic!("{bulk} + {plain}: {error}"));
        let mut results = response.results();
        assert!(results.bulk(bulk).unwrap() == pattern(bulk, bulk), "{bulk} + {plain}");
        assert!(results.opaque(plain).unwrap() == pattern(7, plain), "{bulk} + {plain}");
        assert_eq!((results.u32().unwrap(), results.rest()), (77, &[][..]));
        response
    }
}
