//! Clients that share threads and workers, and loops that are tasks of tokio.

use std::{
    cell::RefCell,
    collections::{HashSet, VecDeque},
    net::SocketAddr,
    sync::mpsc,
    thread::{self, ThreadId},
    time::Duration,
};

use pinwise::{
    Access, Budget, Completion, ConnectionId, Device, Error, ErrorKind, Loan, Operation, Pool,
    Request, Result,
};
use pinwise_runtime::{
    Context, Endpoint, Handle, Handler, Reply, Runtime, RuntimeConfig, Stopper, block_on,
};

use crate::server::*;

/// A client of the test service, with one message in flight.
pub(crate) struct Caller {
    pool: Pool,
    connection: ConnectionId,
    is_up: bool,
    calls: VecDeque<Reply<u32>>,
    loans: Vec<Loan>,
}

type Errand = Box<dyn FnOnce(&mut Caller, &mut Context) -> Result<()> + Send>;

impl Caller {
    fn dial(cx: &mut Context, server: SocketAddr) -> Result<Self> {
        let connection = cx.create(&config(), None)?;
        let pool = Pool::new(cx.device().domain())?;
        // One is for an answer, and the others for news of credits.
        for _ in 0..4 {
            cx.worker().receive(connection, pool.take(12)?, 0)?;
        }
        cx.connect(connection, server, &[]);
        Ok(Self { pool, connection, is_up: false, calls: VecDeque::new(), loans: Vec::new() })
    }
}

impl Handler for Caller {
    type Command = Errand;

    fn wants_commands(&self) -> bool {
        self.is_up && self.calls.is_empty()
    }

    fn handle_connected(&mut self, _: &mut Context, id: ConnectionId) -> Result<()> {
        assert_eq!(id, self.connection);
        self.is_up = true;
        Ok(())
    }

    fn handle_command(&mut self, cx: &mut Context, errand: Errand) -> Result<()> {
        errand(self, cx)
    }

    fn handle_completion(&mut self, cx: &mut Context, done: Completion) -> Result<()> {
        assert_eq!(done.connection(), self.connection);
        if done.operation() == Operation::Receive {
            let answer = done.into_buffer()?;
            if word(&answer, 0) != u32::MAX {
                self.calls.pop_front().unwrap().send(Ok(word(&answer, 0)));
            }
            cx.worker().receive(self.connection, answer, 0)?;
        }
        Ok(())
    }
}

pub(crate) struct Client {
    pub(crate) runtime: Runtime,
    handle: Handle<Errand>,
}

impl Client {
    pub(crate) fn new(endpoint: impl Into<Endpoint>, threads: usize, server: SocketAddr) -> Self {
        let mut runtime = Runtime::new(endpoint, RuntimeConfig::new().workers(threads));
        let device = runtime.endpoint().route(None, server).unwrap();
        let handle = runtime.spawn_shared(&device, move |cx| Caller::dial(cx, server)).unwrap();
        Self { runtime, handle }
    }

    async fn echo_async(&self, seed: u32) -> Result<u32> {
        let errand = |reply| -> Errand {
            Box::new(move |caller, cx| {
                let mut buffer = caller.pool.take(20)?;
                buffer.copy_from(&message(CHECK, seed, 20))?;
                caller.calls.push_back(reply);
                Ok(cx.worker().post(caller.connection, Request::send(buffer))?)
            })
        };
        self.handle.submit_async(errand).await?.await
    }

    pub(crate) fn check(&self, seed: u32) {
        assert_eq!(block_on(PATIENCE, self.echo_async(seed)).unwrap(), seed);
    }

    async fn ask_async<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Caller, &mut Context) -> T + Send + 'static,
    ) -> Result<T> {
        let errand = |reply: Reply<T>| -> Errand {
            Box::new(|caller, cx| {
                reply.send(Ok(job(caller, cx)));
                Ok(())
            })
        };
        self.handle.call_async(errand).await
    }

    fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Caller, &mut Context) -> T + Send + 'static,
    ) -> Result<T> {
        block_on(PATIENCE, self.ask_async(job))
    }

    fn thread(&self) -> ThreadId {
        self.ask(|_, _| thread::current().id()).unwrap()
    }
}

fn charged(budget: &Budget) -> Device {
    device().charged_to(&budget.owner("clients"))
}

#[test]
fn many_clients_share_a_few_threads_and_the_last_ends_them() {
    let server = Server::plain(RuntimeConfig::new());
    let budget = Budget::new(256 << 20);
    let device = charged(&budget);
    let clients: Vec<_> = (0..60).map(|_| Client::new(&device, 3, server.address)).collect();
    thread::scope(|scope| {
        for (share, clients) in clients.chunks(15).enumerate() {
            scope.spawn(move || {
                for (seed, client) in clients.iter().cycle().take(150).enumerate() {
                    client.check((1000 * share + seed) as u32);
                }
            });
        }
    });
    assert_eq!(clients.iter().map(Client::thread).collect::<HashSet<_>>().len(), 3);
    let workers = clients.iter().map(|it| it.ask(|_, cx| &raw const *cx.worker() as usize));
    assert_eq!(workers.map(Result::unwrap).collect::<HashSet<_>>().len(), 3);

    /// Says when its thread exits.
    struct Exit(#[expect(dead_code)] mpsc::Sender<()>);
    thread_local!(static EXIT: RefCell<Option<Exit>> = const { RefCell::new(None) });
    let (alive, exits) = mpsc::channel();
    for client in &clients {
        let alive = alive.clone();
        client.ask(|_, _| EXIT.set(Some(Exit(alive)))).unwrap();
    }
    drop((alive, clients));
    assert_eq!(exits.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    assert_eq!(budget.ledger().total, Default::default());
    until("the server has seen all go", || server.ask(|service, _| service.closed.len()) == 60);
}

#[test]
fn each_owner_pays_for_its_own_worker_and_an_idle_one_still_hears() {
    let server = Server::plain(RuntimeConfig::new());
    let device = device();
    let budgets = [(); 3].map(|()| Budget::new(16 << 20));
    let on = |budget: &Budget| device.charged_to(&budget.owner("client"));
    let mut clients =
        Vec::from(budgets.each_ref().map(|it| Client::new(on(it), 1, server.address)));
    assert_eq!(clients.iter().map(Client::thread).collect::<HashSet<_>>().len(), 1);
    for client in &clients {
        // Long enough for the other workers to be parked.
        thread::sleep(Duration::from_millis(20));
        client.check(1);
    }
    drop(clients.remove(0));
    assert_eq!(budgets[0].ledger().total, Default::default());

    // The server's goodbye comes to a worker that nothing on this side wakes.
    let (closed, heard) = mpsc::channel();
    struct Listener(mpsc::Sender<()>);
    impl Handler for Listener {
        type Command = ();

        fn handle_closed(&mut self, _: &mut Context, _: ConnectionId, _: Error) {
            self.0.send(()).unwrap();
        }
    }
    let other = Server::plain(RuntimeConfig::new());
    let address = other.address;
    let mut runtime = Runtime::new(on(&budgets[0]), RuntimeConfig::new().workers(1));
    let start = move |cx: &mut Context| {
        let connection = cx.create(&config(), None)?;
        cx.connect(connection, address, &[]);
        Ok(Listener(closed))
    };
    runtime.spawn_shared(&on(&budgets[0]), start).unwrap();
    for seed in 0..30 {
        clients[0].check(seed);
        thread::sleep(Duration::from_millis(1));
    }
    drop(other);
    heard.recv_timeout(PATIENCE).unwrap();
}

#[test]
fn a_client_that_fails_or_panics_ends_alone() {
    let server = Server::plain(RuntimeConfig::new());
    let budget = Budget::new(64 << 20);
    let device = charged(&budget);
    let [steady, failing, panicking] = [(); 3].map(|()| Client::new(&device, 1, server.address));
    let pool = failing.ask(|caller, _| caller.pool.clone()).unwrap();

    let fail: Errand = Box::new(|_, _| Err(Error::new(ErrorKind::System, "no luck")));
    assert!(failing.handle.try_send(fail).is_ok());
    assert_eq!(failing.runtime.join().unwrap_err().to_string(), "no luck");
    // Its receives were with the device, on a worker that lives on.
    pool.check_returned().unwrap();
    panicking.ask::<()>(|_, _| panic!("on purpose")).unwrap_err();
    assert!(panicking.runtime.join().unwrap_err().to_string().contains("on purpose"));

    let mut stillborn = Runtime::new(&device, RuntimeConfig::new().workers(1));
    let refuse = |_: &mut Context| Err::<Service, _>(Error::invalid_input("no start"));
    let handle = stillborn.spawn_shared(&device, refuse).unwrap();
    assert_eq!(try_ask(&handle, |_, _| ()).unwrap_err().to_string(), "no start");

    steady.check(1);
    until("the two have gone", || server.ask(|service, _| service.closed.len()) == 2);
}

#[test]
fn a_shutdown_reports_only_its_own_loans() {
    let server = Server::plain(RuntimeConfig::new());
    let device = device();
    let [lender, other, idle] = [(); 3].map(|()| Client::new(&device, 1, server.address));
    let lend = |caller: &mut Caller, cx: &mut Context| {
        let buffer = caller.pool.take_zeroed(100).unwrap();
        caller.loans.push(cx.worker().lend(caller.connection, buffer, Access::READ).unwrap());
        caller.loans[0].remote()
    };
    let remote = lender.ask(lend).unwrap();
    other.ask(lend).unwrap();
    assert!(idle.runtime.shutdown(Duration::MAX).unwrap().is_empty());
    let unreturned = lender.runtime.shutdown(Duration::from_millis(20)).unwrap();
    assert_eq!(unreturned.iter().map(|loan| loan.remote).collect::<Vec<_>>(), [remote]);
    other.check(1);
}

#[test]
fn a_shared_thread_never_blocks() {
    let server = Server::plain(RuntimeConfig::new());
    let budget = Budget::new(64 << 20);
    let device = charged(&budget);
    let [first, second] = [(); 2].map(|()| Client::new(&device, 1, server.address));
    let refusal = first.ask(move |_, _| {
        let refusal = block_on(PATIENCE, second.echo_async(1)).unwrap_err();
        // This waits for nothing either.
        drop(second);
        refusal
    });
    assert!(refusal.unwrap().to_string().starts_with("cannot block the thread of an event loop"));
    first.check(2);

    // A client's last reference may be in its own hands.
    let Client { runtime, handle } = first;
    let end: Errand = Box::new(|_, _| runtime.shutdown(Duration::ZERO).map(drop));
    assert!(handle.try_send(end).is_ok());
    until("all is free", || budget.ledger().total == Default::default());
}

#[test]
fn a_thread_of_its_own_may_block_on_another_but_not_on_itself() {
    let server = Server::plain(RuntimeConfig::new());
    let other = Server::plain(RuntimeConfig::new());
    let client = Client::new(device(), 1, other.address);
    server.ask(move |_, _| client.check(7));
    let handle = server.handle.clone();
    let refusal = server.ask(move |_, _| try_ask(&handle, |_, _| ()).unwrap_err());
    assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_client_may_live_in_a_thread_local_variable() {
    thread_local!(static CLIENT: RefCell<Option<Client>> = const { RefCell::new(None) });
    let server = Server::plain(RuntimeConfig::new());
    let budget = Budget::new(64 << 20);
    let client = Client::new(charged(&budget), 1, server.address);
    let user = thread::spawn(|| CLIENT.with_borrow_mut(|slot| slot.insert(client).check(1)));
    user.join().unwrap();
    assert_eq!(budget.ledger().total, Default::default());
}

fn tokio_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

#[test]
fn loops_run_as_tasks_of_tokio_on_its_own_thread() {
    let budget = Budget::new(64 << 20);
    tokio_runtime().block_on(async {
        let endpoint = Endpoint::from(charged(&budget)).on_tokio();
        let mut server = Runtime::new(&endpoint, RuntimeConfig::new().workers(2));
        let workers = server.serve(any_port(), |cx| {
            let domain = cx.device().domain().clone();
            let receives = pinwise_runtime::ReceiveConfig::new(&domain, &Pool::new(&domain)?, 64);
            let receives = Some(cx.create_receives(&receives.credits(1))?);
            Ok(Service { receives, credits: true, ..Service::default() })
        });
        let workers = workers.unwrap();
        let clients = [(); 3].map(|()| Client::new(&endpoint, 2, workers.local_addrs()[0]));
        for (seed, client) in clients.iter().cycle().take(300).enumerate() {
            assert_eq!(client.echo_async(seed as u32).await.unwrap(), seed as u32);
        }
        let thread = clients[0].ask_async(|_, _| thread::current().id()).await.unwrap();
        assert_eq!(thread, thread::current().id());

        // Only tokio's timer can bring this turn.
        let set: Job = Box::new(|_, cx| _ = cx.set_timer(cx.now() + Duration::from_millis(5), 9));
        assert!(workers.first().try_send(set).is_ok());
        let fired = |reply: Reply<bool>| -> Job {
            Box::new(|service, _| reply.send(Ok(service.seen == [Seen::Timer(9)])))
        };
        while !workers.first().call_async(fired).await.unwrap() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }

        for client in clients {
            client.runtime.shutdown_async(PATIENCE).await.unwrap();
        }
        server.shutdown_async(PATIENCE).await.unwrap();
    });
    assert_eq!(budget.ledger().total, Default::default());
}

#[test]
fn a_blocking_call_fails_only_where_it_would_stop_its_own_task() {
    let server = Server::plain(RuntimeConfig::new());
    let address = server.address;
    let task = move || async move {
        let client = Client::new(Endpoint::from(device()).on_tokio(), 1, address);
        // The loop may not have had its first turn yet.
        let early = block_on(PATIENCE, client.echo_async(1)).unwrap_err();
        assert_eq!(client.echo_async(2).await.unwrap(), 2);
        let late = block_on(PATIENCE, client.echo_async(3)).unwrap_err();

        let threaded = Client::new(Endpoint::from(device()).on_tokio().on_threads(), 1, address);
        assert_eq!(block_on(PATIENCE, threaded.echo_async(4)).unwrap(), 4);
        let aside = tokio::task::spawn_blocking(move || {
            assert_eq!(block_on(PATIENCE, client.echo_async(5)).unwrap(), 5);
            client
        });
        let joining = block_on(PATIENCE, aside.await.unwrap().runtime.join_async()).unwrap_err();
        for refusal in [early, late, joining] {
            assert_eq!(refusal.kind(), ErrorKind::InvalidInput, "{refusal}");
            assert!(refusal.help().unwrap().contains("`_async`"));
        }
    };
    tokio_runtime().block_on(task());
    let threads = tokio::runtime::Builder::new_multi_thread().enable_all().build().unwrap();
    threads.block_on(threads.spawn(task())).unwrap();
}

#[test]
fn the_end_of_a_tokio_runtime_ends_its_loops() {
    let server = Server::plain(RuntimeConfig::new());
    let budget = Budget::new(64 << 20);
    let tokio = tokio_runtime();
    let [used, unused] = tokio.block_on(async {
        let endpoint = Endpoint::from(charged(&budget)).on_tokio();
        let used = Client::new(&endpoint, 1, server.address);
        used.echo_async(1).await.unwrap();
        [used, Client::new(&endpoint, 1, server.address)]
    });
    drop(tokio);
    for client in [used, unused] {
        let refusal = block_on(PATIENCE, client.echo_async(2)).unwrap_err();
        assert_eq!(refusal.to_string(), "the worker's loop has gone");
        assert!(client.handle.try_send(Box::new(|_, _| Ok(()))).is_err());
        client.runtime.join().unwrap_err();
    }
    assert_eq!(budget.ledger().total, Default::default());
}

/// It ends in the very turn in which it revokes a loan of its closed connection.
struct Leaver {
    caller: Caller,
    stopper: Stopper,
}

impl Handler for Leaver {
    type Command = ();

    fn handle_command(&mut self, _: &mut Context, (): ()) -> Result<()> {
        Ok(())
    }

    fn handle_connected(&mut self, cx: &mut Context, id: ConnectionId) -> Result<()> {
        let buffer = self.caller.pool.take_zeroed(100)?;
        self.caller.loans.push(cx.worker().lend(id, buffer, Access::READ)?);
        cx.close(id, Error::new(ErrorKind::Disconnected, "it leaves"));
        Ok(())
    }

    fn handle_closed(&mut self, cx: &mut Context, _: ConnectionId, _: Error) {
        cx.worker().revoke(self.caller.loans.pop().unwrap(), 7).unwrap();
        self.stopper.stop(Duration::ZERO);
    }
}

#[test]
fn the_last_completions_of_a_client_that_has_ended_reach_no_other() {
    let server = Server::plain(RuntimeConfig::new());
    let device = device();
    let staying = Client::new(&device, 1, server.address);
    staying.check(1);

    let mut runtime = Runtime::new(&device, RuntimeConfig::new().workers(1));
    let stopper = runtime.stopper().clone();
    let address = server.address;
    let start = move |cx: &mut Context| Ok(Leaver { caller: Caller::dial(cx, address)?, stopper });
    let _handle = runtime.spawn_shared(&device, start).unwrap();
    runtime.join().unwrap();
    staying.check(2);
}
