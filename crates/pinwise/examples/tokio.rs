//! Awaits a worker's events under tokio. One worker holds both ends of a connection.
use std::{io, os::fd::AsFd, time::Duration, time::Instant};

use pinwise::{Arena, ConnectionConfig, Device, Event, Operation, Request, Wake, Worker};
use tokio::{net::unix::pipe::Receiver, time::timeout};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open("soft")?;
    let (mut worker, config) = (Worker::new(&device)?, ConnectionConfig::new());
    let listener = worker.listen("127.0.0.1:0".parse()?)?;
    let (client, server) = (worker.create(&config)?, worker.create(&config)?);
    worker.receive(&server, Arena::new(device.domain(), 4096)?.take(4096)?, 0)?;
    worker.connect(&client, listener.local_addr(), &[])?;

    // A pipe's reading end is tokio's safe way to watch a descriptor for readability.
    let bell = Receiver::from_owned_fd_unchecked(worker.as_fd().try_clone_to_owned()?)?;
    loop {
        match worker.poll()? {
            Some(Event::Incoming(incoming)) => worker.accept(incoming, &server, &[])?,
            Some(Event::Connected(c)) if c == client.id() => {
                worker.post(c, Request::send(b"hi"))?
            }
            Some(Event::Completed(done)) if done.operation() == Operation::Receive => {
                println!("received {:?}", String::from_utf8_lossy(&done.into_buffer()?));
                return Ok(());
            }
            Some(Event::Closed(_, error)) => return Err(error.into()),
            Some(_) => {}
            None => {
                let nap = worker.arm(Wake::Any)?.map_or(Duration::MAX, |due| due - Instant::now());
                timeout(nap, bell.readable()).await.unwrap_or(Ok(()))?;
                _ = bell.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into())); // resets it
            }
        }
    }
}
