use pinwise::{Access, Buffer, Connection, Domain, Worker};

fn across_a_receive(worker: &mut Worker, from: &Connection, buffer: Buffer) -> u8 {
    let bytes = &buffer[..];
    worker.receive(from, buffer, 0).unwrap();
    bytes[0]
}

fn across_exposing(domain: &Domain, buffer: Buffer) -> u8 {
    let bytes = &buffer[..];
    let _exposed = buffer.expose(domain, Access::WRITE);
    bytes[0]
}

fn main() {}
