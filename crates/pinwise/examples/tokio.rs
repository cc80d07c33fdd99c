//! Awaits a worker's events under tokio. One worker holds both ends of a connection.
use pinwise::{ConnectionConfig, Device, Event, Operation, Pool, Request, Worker};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open("soft")?;
    let mut worker = Worker::new(&device)?;
    let config = ConnectionConfig::new();
    let listener = worker.listen("127.0.0.1:0".parse()?)?;
    let client = worker.create(&config)?;
    let server = worker.create(&config)?;
    worker.receive(&server, Pool::new(device.domain())?.take(4096)?, 0)?;
    worker.connect(&client, listener.local_addr(), &[])?;
    loop {
        match worker.wait_tokio().await? {
            Event::Incoming(incoming) => worker.accept(incoming, &server, &[])?,
            Event::Connected(id) if id == client.id() => worker.post(id, Request::send(b"hi"))?,
            Event::Completed(done) if done.operation() == Operation::Receive => {
                println!("received {:?}", String::from_utf8_lossy(&done.into_buffer()?));
                return Ok(());
            }
            Event::Closed(_, error) => return Err(error.into()),
            _ => {}
        }
    }
}
