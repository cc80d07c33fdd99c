//! Sends one message from a client thread to a server, on the software device.
use std::{thread, time::Duration};

use pinwise::{ConnectionConfig, Device, Pool, Request, Worker};

const TIMEOUT: Duration = Duration::from_secs(10);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open("soft")?;
    let pool = Pool::new(device.domain())?;
    let mut server = Worker::new(&device)?;
    let mut client = Worker::new(&device)?;
    let listener = server.listen("127.0.0.1:0".parse()?)?;
    let address = listener.local_addr();

    let mut message = pool.take(4096)?;
    message.copy_from(b"hello over RDMA")?;
    let sender = thread::spawn(move || {
        let connection = client.create(&ConnectionConfig::new())?;
        client.connect(&connection, address, &[])?;
        client.wait_connected(&connection)?;
        client.post(&connection, Request::send(message))?; // gives the buffer away
        client.wait_completion(&connection, TIMEOUT)?.into_buffer() // and gets it back
    });

    let connection = server.create(&ConnectionConfig::new())?;
    server.receive(&connection, pool.take(4096)?, 0)?;
    let incoming = server.wait_incoming(&listener, TIMEOUT)?;
    server.accept(incoming, &connection, &[])?;
    let received = server.wait_completion(&connection, TIMEOUT)?.into_buffer()?;
    println!("received {:?}", String::from_utf8_lossy(&received));
    assert_eq!(received[..], sender.join().expect("the client panicked")?[..]);
    Ok(())
}
