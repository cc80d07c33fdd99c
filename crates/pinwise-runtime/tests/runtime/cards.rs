//! A handler on several cards, of which one fails.

use std::net::SocketAddr;

use pinwise::{Cards, Completion, ConnectionId, Device, Error, Operation, Pool, Request, Result};
use pinwise_runtime::{
    ConnectionMap, Context, DeviceMap, Handle, Handler, Reply, Runtime, RuntimeConfig,
};
use pinwise_testing::faulty::{Breakdown, Faults};

use crate::server::*;

/// It has connections on several cards, and counts each one's answers.
#[derive(Default)]
struct Striper {
    pools: DeviceMap<Pool>,
    paths: ConnectionMap<Path>,
    closed: Vec<Error>,
    lost: Vec<Error>,
    survives: bool,
}

struct Path {
    id: ConnectionId,
    device: Device,
    is_up: bool,
    answers: u32,
}

type Errand = Box<dyn FnOnce(&mut Striper, &mut Context) + Send>;

impl Striper {
    fn dial(&mut self, cx: &mut Context, device: &Device, server: SocketAddr) -> Result<()> {
        let cx = &mut cx.on_device(device)?;
        let pool = self.pools.get_or_try_insert(cx, |cx| Pool::new(cx.device().domain()))?;
        let id = cx.create(&config(), None)?;
        for _ in 0..8 {
            cx.worker().receive(id, pool.take(12)?, 0)?;
        }
        cx.connect(id, server, &[]);
        self.paths.insert(id, Path { id, device: device.clone(), is_up: false, answers: 0 });
        Ok(())
    }

    fn send_on_all(&mut self, cx: &mut Context) {
        for path in self.paths.values() {
            let mut cx = cx.on_connection(path.id).unwrap();
            let mut buffer = self.pools.get(cx.device()).unwrap().take(20).unwrap();
            buffer.copy_from(&message(CHECK, 1, 20)).unwrap();
            cx.worker().post(path.id, Request::send(buffer)).unwrap();
        }
    }
}

impl Handler for Striper {
    type Command = Errand;

    fn handle_command(&mut self, cx: &mut Context, errand: Errand) -> Result<()> {
        errand(self, cx);
        Ok(())
    }

    fn handle_connected(&mut self, _: &mut Context, id: ConnectionId) -> Result<()> {
        self.paths.get_mut(id).unwrap().is_up = true;
        Ok(())
    }

    fn handle_completion(&mut self, cx: &mut Context, done: Completion) -> Result<()> {
        let path = self.paths.get_mut(done.connection()).unwrap();
        assert_eq!(cx.device(), &path.device);
        if done.operation() == Operation::Receive {
            path.answers += u32::from(word(&done.into_buffer()?, 0) == 1);
        }
        Ok(())
    }

    fn handle_closed(&mut self, _: &mut Context, id: ConnectionId, cause: Error) {
        self.paths.remove(id).unwrap();
        self.closed.push(cause);
    }

    fn handle_device_lost(&mut self, _: &mut Context, device: &Device, cause: Error) -> Result<()> {
        assert!(self.paths.values().all(|path| path.device != *device));
        self.pools.remove(device).unwrap();
        self.lost.push(cause.clone());
        if self.survives { Ok(()) } else { Err(cause) }
    }
}

fn ask<T: Send + 'static>(
    handle: &Handle<Errand>,
    job: impl FnOnce(&mut Striper, &mut Context) -> T + Send + 'static,
) -> T {
    let errand = |reply: Reply<T>| -> Errand { Box::new(|it, cx| reply.send(Ok(job(it, cx)))) };
    handle.call(PATIENCE, errand).unwrap()
}

/// Waits until `paths` connections are up, and has each send a message and get its answer.
fn exchange(handle: &Handle<Errand>, paths: usize) {
    let count = |has: fn(&Path) -> bool| {
        ask(handle, move |striper, _| striper.paths.values().filter(|path| has(path)).count())
    };
    until("all are up", || count(|path| path.is_up) == paths);
    ask(handle, |striper, cx| {
        striper.paths.values_mut().for_each(|path| path.answers = 0);
        striper.send_on_all(cx);
    });
    until("all have answers", || count(|path| path.answers == 1) == paths);
}

fn faulty() -> (Faults, Device) {
    let faults = Faults::default();
    let device = Device::from_provider(faults.device(4096)).unwrap();
    (faults, device)
}

fn dial(handle: &Handle<Errand>, device: &Device, server: &Server) {
    let device = device.clone();
    let address = server.address;
    ask(handle, move |striper, cx| striper.dial(cx, &device, address)).unwrap();
}

fn soft_server() -> Server {
    Server::on(&pinwise_testing::soft(), RuntimeConfig::new())
}

#[test]
fn a_handler_carries_on_with_its_other_cards_and_with_a_new_one() {
    for breakdown in [Breakdown::Announced, Breakdown::Silent] {
        let server = soft_server();
        let [(first_faults, first), (second_faults, second)] = [faulty(), faulty()];
        let cards = Cards::of([first.clone(), second.clone()]).unwrap();
        let mut runtime = Runtime::new(cards, RuntimeConfig::new());
        let handle = runtime.spawn(|_| Ok(Striper { survives: true, ..Striper::default() }));
        let handle = handle.unwrap();
        // The two workers number their connections alike.
        for device in [&first, &second, &first, &second, &second] {
            dial(&handle, device, &server);
        }
        exchange(&handle, 5);

        first_faults.state().breakdown = Some(breakdown);
        until("the loss is known", || ask(&handle, |striper, _| striper.lost.len()) == 1);
        exchange(&handle, 3);
        assert_eq!(ask(&handle, |striper, _| striper.closed.len()), 2);
        assert_eq!(ask(&handle, |_, cx| cx.device().clone()), second);
        let state = first_faults.state();
        assert_eq!((state.queues, state.regions.len()), (0, 0));
        drop(state);

        second_faults.state().breakdown = Some(breakdown);
        until("both are lost", || ask(&handle, |striper, _| striper.lost.len()) == 2);
        let (_, third) = faulty();
        dial(&handle, &third, &server);
        exchange(&handle, 1);
        assert_eq!(ask(&handle, |_, cx| cx.device().clone()), third);
        runtime.shutdown(PATIENCE).unwrap();
    }
}

#[test]
fn a_lost_card_ends_only_the_clients_that_cannot_do_without_it() {
    let server = soft_server();
    let (faults, failing) = faulty();
    let (_, steady) = faulty();
    let cards = Cards::of([failing.clone(), steady.clone()]).unwrap();
    let endpoint = pinwise_runtime::Endpoint::from(cards);
    let [(doomed, on_failing), (_spared, on_steady)] = [&failing, &steady].map(|device| {
        let mut runtime = Runtime::new(&endpoint, RuntimeConfig::new().workers(1));
        let handle = runtime.spawn_shared(device, |_| Ok(Striper::default())).unwrap();
        dial(&handle, device, &server);
        exchange(&handle, 1);
        (runtime, handle)
    });
    faults.state().breakdown = Some(Breakdown::Announced);
    // This has the loop poll the worker, as a real card's event would.
    let _ = on_failing.try_send(Box::new(|_, _| ()));
    assert!(doomed.join().unwrap_err().to_string().contains("has failed or was removed"));
    exchange(&on_steady, 1);
}
