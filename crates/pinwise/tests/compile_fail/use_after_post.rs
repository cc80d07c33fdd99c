use pinwise::{Buffer, Connection, Remote, Request, Worker};

fn write_while_sending(worker: &mut Worker, to: &Connection, mut buffer: Buffer) {
    worker.post(to, Request::send(buffer)).unwrap();
    buffer[0] = 1;
}

fn read_while_receiving(worker: &mut Worker, from: &Connection, buffer: Buffer) -> u8 {
    worker.receive(from, buffer, 0).unwrap();
    buffer[0]
}

fn free_while_reading(worker: &mut Worker, from: &Connection, buffer: Buffer, at: Remote) {
    worker.post(from, Request::read(buffer, at)).unwrap();
    drop(buffer);
}

fn main() {}
