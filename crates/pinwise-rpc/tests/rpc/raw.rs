//! A peer that says exactly what a test tells it to.

use std::net::SocketAddr;

use pinwise::{
    Access, Buffer, Connection, ConnectionConfig, Error, Event, Listener, Loan, Operation, Pool,
    Remote, Request, Result, Worker,
};
use pinwise_rpc::{Auth, CallHeader, Encode};

use crate::harness::{PATIENCE, PROGRAM, any_port, device};

/// 4 KiB each way, with and without remote invalidation.
pub(crate) const PLAIN: [u8; 8] = [0xf6, 0xab, 0x0e, 0x18, 1, 0, 3, 3];
pub(crate) const INVALIDATING: [u8; 8] = [0xf6, 0xab, 0x0e, 0x18, 1, 1, 3, 3];

pub(crate) fn bytes(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

pub(crate) fn words(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().map(|&word| u32::from_be_bytes(word)).collect()
}

pub(crate) fn segment(memory: Remote) -> [u32; 4] {
    [memory.key(), memory.len() as u32, (memory.address() >> 32) as u32, memory.address() as u32]
}

pub(crate) fn rpc_call(xid: u32, procedure: u32) -> Vec<u8> {
    let mut call = Vec::new();
    CallHeader::new(xid, PROGRAM, 1, procedure).emit(&Auth::None, &mut call);
    call
}

/// A whole Send with no chunks.
pub(crate) fn inline_call(xid: u32, procedure: u32) -> Vec<u8> {
    let mut message = bytes(&[xid, 1, 128, 0, 0, 0, 0]);
    message.raw(&rpc_call(xid, procedure));
    message
}

pub(crate) struct Raw {
    connection: Connection,
    pub(crate) worker: Worker,
    pool: Pool,
    listener: Option<Listener>,
    /// The key that the last message invalidated.
    pub(crate) invalidated: Option<u32>,
}

impl Raw {
    fn new(receives: usize) -> Self {
        let device = device(256 << 20).0;
        let mut worker = Worker::new(&device).unwrap();
        let pool = Pool::new(device.domain()).unwrap();
        let connection =
            worker.create(&ConnectionConfig::new().send_depth(512).keepalive(false)).unwrap();
        for _ in 0..receives {
            worker.receive(&connection, pool.take(4096).unwrap(), 0).unwrap();
        }
        Self { connection, worker, pool, listener: None, invalidated: None }
    }

    pub(crate) fn connect(server: SocketAddr, data: &[u8]) -> Self {
        let mut raw = Self::new(32);
        raw.worker.connect(&raw.connection, server, data).unwrap();
        raw.worker.wait_connected(&raw.connection).unwrap();
        raw
    }

    pub(crate) fn listen() -> (Self, SocketAddr) {
        let mut raw = Self::new(32);
        let address = raw.listener.insert(raw.worker.listen(any_port()).unwrap()).local_addr();
        (raw, address)
    }

    /// Returns the client's private data.
    pub(crate) fn accept(&mut self, data: &[u8]) -> Vec<u8> {
        let incoming =
            self.worker.wait_incoming(self.listener.as_ref().unwrap(), PATIENCE).unwrap();
        let theirs = incoming.data()[..8].to_vec();
        self.worker.accept(incoming, &self.connection, data).unwrap();
        self.worker.wait_connected(&self.connection).unwrap();
        theirs
    }

    fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.pool.take(bytes.len()).unwrap();
        buffer.copy_from(bytes).unwrap();
        buffer
    }

    /// Queues a message, which goes at the next wait or flush.
    pub(crate) fn send(&mut self, message: &[u8]) {
        let request = Request::send(self.buffer(message));
        self.worker.post(&self.connection, request).unwrap();
    }

    pub(crate) fn write(&mut self, bytes: &[u8], to: Remote) {
        let request = Request::write(self.buffer(bytes), to);
        self.worker.post(&self.connection, request).unwrap();
    }

    pub(crate) fn lend(&mut self, bytes: &[u8], access: Access) -> Loan {
        let buffer = self.buffer(bytes);
        self.worker.lend(&self.connection, buffer, access).unwrap()
    }

    pub(crate) fn take_back(&mut self, loan: Loan) -> Vec<u8> {
        self.worker.revoke(loan, 0).unwrap();
        self.next(Operation::Revoke).unwrap()
    }

    fn next(&mut self, operation: Operation) -> Result<Vec<u8>> {
        loop {
            match self.worker.wait(PATIENCE)?.expect("the peer is silent") {
                Event::Completed(done)
                    if done.operation() == operation && done.result().is_ok() =>
                {
                    self.invalidated = done.invalidated();
                    return Ok(done.into_buffer()?.to_vec());
                }
                Event::Closed(_, cause) => return Err(cause),
                _ => {}
            }
        }
    }

    pub(crate) fn receive(&mut self) -> Vec<u32> {
        let message = self.next(Operation::Receive).unwrap();
        self.worker.receive(&self.connection, self.pool.take(4096).unwrap(), 0).unwrap();
        words(&message)
    }

    pub(crate) fn exchange(&mut self, message: &[u8]) -> Vec<u32> {
        self.send(message);
        self.receive()
    }

    pub(crate) fn closed(mut self) -> Error {
        std::iter::repeat_with(|| self.next(Operation::Receive)).find_map(Result::err).unwrap()
    }
}
