//! Reads a peer's standing region. The server's program takes no part in the read.
use std::{thread, time::Duration};

use pinwise::{Access, Buffer, ConnectionConfig, Device, Event, Pool, Remote, Request, Worker};

const TIMEOUT: Duration = Duration::from_secs(10);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::open("soft")?;
    let mut server = Worker::new(&device)?;
    let mut client = Worker::new(&device)?;
    let listener = server.listen("127.0.0.1:0".parse()?)?;
    let address = listener.local_addr();

    let table = Buffer::from(b"alpha bravo charlie".to_vec());
    let table = table.expose(device.domain(), Access::READ)?;
    let serving = thread::spawn(move || -> pinwise::Result<()> {
        let connection = server.create(&ConnectionConfig::new())?;
        let incoming = server.wait_incoming(&listener, TIMEOUT)?;
        server.accept(incoming, &connection, &table.remote().to_bytes())?;
        // `soft` serves reads only while it is polled, so wait until the client leaves.
        while !matches!(server.wait(TIMEOUT)?, None | Some(Event::Closed(..))) {}
        Ok(())
    });

    let connection = client.create(&ConnectionConfig::new())?;
    client.connect(&connection, address, &[])?;
    client.wait_connected(&connection)?;
    let remote = Remote::from_bytes(&client.info(&connection)?.peer_data)?;
    let word = Pool::new(device.domain())?.take_zeroed(5)?;
    client.post(&connection, Request::read(word, remote.slice(6..)?))?;
    let word = client.wait_completion(&connection, TIMEOUT)?.into_buffer()?;
    println!("read {:?}", String::from_utf8_lossy(&word));
    drop(client);
    Ok(serving.join().expect("the server panicked")?)
}
