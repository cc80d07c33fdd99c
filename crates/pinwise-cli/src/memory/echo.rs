//! The two processes of the rows with many connections: a server that echoes, and its client.

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    time::{Duration, Instant},
};

use pinwise::{
    Buffer, Completion, Connection, ConnectionConfig, Device, Error, ErrorKind, Event, Operation,
    Pool, Request, Result, SharedReceives, Worker,
};
use pinwise_base::system::loopback;
use serde::{Deserialize, Serialize};

use super::child::answer;

/// Messages in flight, over all connections.
const WINDOW: usize = 16;
/// Connections that are being made at once.
const DIALLING: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// Make this many more connections.
    Connect(SocketAddr, usize),
    /// Have a message echoed on each connection, this many times over.
    Echo(usize),
    /// Keep the first connection busy for this long, and answer with its echoes a second.
    Saturate(Duration),
}

/// A worker whose connections have the default settings and share an SRQ.
struct End {
    worker: Worker,
    receives: SharedReceives,
    config: ConnectionConfig,
    pool: Pool,
    size: usize,
}

impl End {
    fn new(device: &Device, size: usize) -> Result<Self> {
        let mut worker = Worker::new(device)?;
        let receives = worker.create_shared_receives(device.domain(), 2 * WINDOW as u32, 1)?;
        let config = ConnectionConfig::new().shared_receives(&receives);
        let mut end = Self { worker, receives, config, pool: Pool::new(device.domain())?, size };
        for _ in 0..2 * WINDOW {
            end.repost(end.message()?)?;
        }
        Ok(end)
    }

    /// Filled, so that its pages are resident before anything is measured.
    fn message(&self) -> Result<Buffer> {
        let mut buffer = self.pool.take_zeroed(self.size)?;
        buffer.fill(0x5a);
        Ok(buffer)
    }

    fn repost(&mut self, buffer: Buffer) -> Result<()> {
        Ok(self.worker.receive_shared(&self.receives, buffer, 0)?)
    }

    fn next(&mut self) -> Result<Event> {
        match self.worker.wait(TIMEOUT)? {
            Some(Event::Closed(_, why)) => Err(why),
            Some(event) => Ok(event),
            None => Err(Error::new(ErrorKind::TimedOut, format!("no answer within {TIMEOUT:?}"))),
        }
    }
}

/// Answers with its address, and echoes until it is ended.
pub(super) fn serve(device: &Device, size: usize) -> Result<()> {
    let mut end = End::new(device, size)?;
    let listener = end.worker.listen(SocketAddr::new(loopback(), 0))?;
    answer(listener.local_addr());
    let mut connections = HashMap::new();
    loop {
        match end.worker.wait(TIMEOUT)? {
            Some(Event::Incoming(incoming)) => {
                let connection = end.worker.create(&end.config)?;
                end.worker.accept(incoming, &connection, &[])?;
                connections.insert(connection.id(), connection);
            }
            Some(Event::Completed(done)) if done.operation() == Operation::Receive => {
                end.worker.post(done.connection(), Request::send(done.into_buffer()?))?;
            }
            Some(Event::Completed(done)) => end.repost(done.into_buffer()?)?,
            Some(Event::Closed(id, _)) => {
                connections.remove(&id);
            }
            _ => {}
        }
    }
}

struct Client {
    end: End,
    connections: Vec<Connection>,
    /// Messages that are not being sent.
    spare: Vec<Buffer>,
}

impl Client {
    fn connect(&mut self, server: SocketAddr, count: usize) -> Result<()> {
        let mut begun = 0;
        let mut made = 0;
        while made < count {
            while begun < count.min(made + DIALLING) {
                let connection = self.end.worker.create(&self.end.config)?;
                self.end.worker.connect(&connection, server, &[])?;
                self.connections.push(connection);
                begun += 1;
            }
            made += usize::from(matches!(self.end.next()?, Event::Connected(_)));
        }
        Ok(())
    }

    /// Sends a message on each connection that `pick` names, and returns how many were echoed.
    fn echo(&mut self, mut pick: impl FnMut(usize) -> Option<usize>) -> Result<usize> {
        let mut sent = 0;
        let mut echoed = 0;
        loop {
            while sent < echoed + WINDOW
                && let Some(index) = pick(sent)
                && let Some(message) = self.spare.pop()
            {
                self.end.worker.post(&self.connections[index], Request::send(message))?;
                sent += 1;
            }
            if echoed == sent && self.spare.len() == WINDOW {
                return Ok(echoed);
            }
            if let Event::Completed(done) = self.end.next()? {
                echoed += usize::from(self.put_back(done)?);
            }
        }
    }

    /// Says whether it was an echo.
    fn put_back(&mut self, done: Completion) -> Result<bool> {
        let is_echo = done.operation() == Operation::Receive;
        let buffer = done.into_buffer()?;
        if buffer.len() != self.end.size {
            let message = format!("{} bytes came back of {}", buffer.len(), self.end.size);
            return Err(Error::protocol(message));
        }
        if is_echo {
            self.end.repost(buffer)?
        } else {
            self.spare.push(buffer)
        }
        Ok(is_echo)
    }
}

/// Carries out the orders on standard input.
pub(super) fn run_client(device: &Device, size: usize) -> Result<()> {
    let end = End::new(device, size)?;
    let spare = (0..WINDOW).map(|_| end.message()).collect::<Result<_>>()?;
    let mut client = Client { end, connections: Vec::new(), spare };
    for order in serde_json::Deserializer::from_reader(io::stdin().lock()).into_iter() {
        let began = Instant::now();
        let all = client.connections.len();
        let done = match order.map_err(|cause| Error::os("cannot read an order", cause))? {
            Order::Connect(server, count) => client.connect(server, count).map(|()| count)?,
            Order::Echo(times) => client.echo(|sent| (sent < times * all).then(|| sent % all))?,
            Order::Saturate(span) => {
                client.echo(|_| (all > 0 && began.elapsed() < span).then_some(0))?
            }
        };
        answer(done as f64 / began.elapsed().as_secs_f64());
    }
    Ok(())
}
