//! An echo service on a pool of shared receives, and an async client for it under tokio.

use std::{collections::VecDeque, net::SocketAddr, time::Duration};

use pinwise::{
    Buffer, ConnectionConfig, ConnectionId, Device, Error, Incoming, Pool, Request, Result,
};
use pinwise_runtime::{
    Context, Handler, Message, ReceiveConfig, Receives, Reply, Runtime, RuntimeConfig,
};

struct Server(Receives);

impl Handler for Server {
    type Command = ();

    fn handle_incoming(&mut self, cx: &mut Context, incoming: Incoming) -> Result<()> {
        // If the budget or the device is full, `?` rejects this peer and the service goes on.
        let connection = cx.create(&ConnectionConfig::new(), Some(&self.0))?;
        cx.accept(incoming, connection, &[]);
        Ok(())
    }

    fn handle_message(&mut self, cx: &mut Context, message: &mut Message) -> Result<()> {
        // A peer that never reads fills its send queue, and `?` closes that connection alone.
        let buffer = cx.detach(message)?;
        Ok(cx.worker().post(message.connection(), Request::send(buffer))?)
    }
}

struct Client {
    connection: ConnectionId,
    connected: bool,
    calls: VecDeque<Reply<Vec<u8>>>,
}

impl Handler for Client {
    type Command = (Buffer, Reply<Vec<u8>>);

    fn wants_commands(&self) -> bool {
        self.connected && self.calls.len() < 16
    }

    fn handle_connected(&mut self, _: &mut Context, _: ConnectionId) -> Result<()> {
        self.connected = true;
        Ok(())
    }

    fn handle_command(&mut self, cx: &mut Context, call: Self::Command) -> Result<()> {
        match cx.worker().post(self.connection, Request::send(call.0)) {
            Ok(()) => self.calls.push_back(call.1),
            Err(refused) => call.1.send(Err(refused.error)),
        }
        Ok(())
    }

    fn handle_message(&mut self, _: &mut Context, message: &mut Message) -> Result<()> {
        if let Some(call) = self.calls.pop_front() {
            call.send(Ok(message.to_vec()));
        }
        Ok(())
    }

    fn handle_closed(&mut self, cx: &mut Context, _: ConnectionId, cause: Error) {
        for call in self.calls.drain(..) {
            call.send(Err(cause.clone()));
        }
        cx.stopper().stop(Duration::ZERO);
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let device = Device::open("soft")?;
    let pool = Pool::new(device.domain())?;
    let receives = ReceiveConfig::new(device.domain(), &pool, 4096);
    let mut runtime = Runtime::new(&device, RuntimeConfig::new());

    let mut address = SocketAddr::from(([127, 0, 0, 1], 0));
    runtime.spawn(|cx| {
        address = cx.listen(address)?;
        Ok(Server(cx.create_receives(&receives)?))
    })?;
    let client = runtime.spawn(|cx| {
        let receives = cx.create_receives(&receives)?;
        let connection = cx.create(&ConnectionConfig::new(), Some(&receives))?;
        cx.connect(connection, address, &[]);
        Ok(Client { connection, connected: false, calls: VecDeque::new() })
    })?;

    let echo = async |text: &str| {
        let mut buffer = pool.take(text.len())?;
        buffer.copy_from(text.as_bytes())?;
        client.call_async(|reply| (buffer, reply)).await
    };
    let (first, second) = tokio::try_join!(echo("hello"), echo("world"))?;
    assert_eq!([first, second], [b"hello", b"world"]);
    println!("both came back from {address} on {}", device.name());
    runtime.shutdown(Duration::from_secs(5)).map(drop)
}
