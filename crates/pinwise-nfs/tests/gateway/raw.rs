//! A client's connection whose address and XIDs the test chooses.

use std::net::{IpAddr, SocketAddr};

use pinwise::{Connection, ConnectionConfig, Event, Operation, Pool, Request, Worker};
use pinwise_rpc::{Auth, CallHeader, Encode};
use pinwise_testing::{PATIENCE, soft};

use crate::NFS;

/// An RPC-over-RDMA header with no chunks.
const HEADER: usize = 28;

pub(crate) struct Raw {
    connection: Connection,
    worker: Worker,
    pool: Pool,
}

impl Raw {
    pub(crate) fn connect(host: impl Into<IpAddr>, gateway: SocketAddr) -> Self {
        let device = soft();
        let mut worker = Worker::new(&device).unwrap();
        let pool = Pool::new(device.domain()).unwrap();
        let config = ConnectionConfig::new().source(SocketAddr::new(host.into(), 0));
        let connection = worker.create(&config).unwrap();
        for _ in 0..8 {
            worker.receive(&connection, pool.take(1024).unwrap(), 0).unwrap();
        }
        worker.connect(&connection, gateway, &[]).unwrap();
        worker.wait_connected(&connection).unwrap();
        Self { connection, worker, pool }
    }

    /// Makes room for one more message than the first eight.
    pub(crate) fn post_receive(&mut self) {
        self.worker.receive(&self.connection, self.pool.take(1024).unwrap(), 0).unwrap();
    }

    pub(crate) fn call(&mut self, xid: u32, version: u32, procedure: u32, args: &[u8]) {
        let mut call = Vec::new();
        CallHeader::new(xid, NFS, version, procedure).emit(&Auth::None, &mut call);
        self.send(call.raw(args));
    }

    /// Calls with a Read chunk of `len` bytes. Nothing serves that while the test leaves this alone.
    pub(crate) fn call_with_unserved_chunk(&mut self, procedure: u32, len: u32) {
        let mut call = Vec::new();
        CallHeader::new(1, NFS, 3, procedure).emit(&Auth::None, &mut call);
        let mut reads = Vec::new();
        reads.u32(1).u32(call.len() as u32).u32(1).u32(len).u64(0);
        self.send_with_reads(&reads, &call);
    }

    /// Sends a whole RPC message.
    pub(crate) fn send(&mut self, message: &[u8]) {
        self.send_with_reads(&[], message);
    }

    fn send_with_reads(&mut self, reads: &[u8], message: &[u8]) {
        let mut bytes = Vec::new();
        bytes.raw(&message[..4]).u32(1).u32(8).u32(0).raw(reads).raw(&[0; 12]).raw(message);
        let mut buffer = self.pool.take(bytes.len()).unwrap();
        buffer.copy_from(&bytes).unwrap();
        self.worker.post(&self.connection, Request::send(buffer)).unwrap();
        self.worker.flush();
    }

    /// The next whole RPC message.
    pub(crate) fn receive(&mut self) -> Vec<u8> {
        loop {
            match self.worker.wait(PATIENCE).unwrap().expect("the gateway is silent") {
                Event::Completed(done) if done.operation() == Operation::Receive => {
                    let message = done.into_buffer().unwrap();
                    assert_eq!(message[..4], message[HEADER..HEADER + 4], "the two XIDs");
                    return message[HEADER..].to_vec();
                }
                Event::Closed(_, cause) => panic!("{cause}"),
                _ => {}
            }
        }
    }

    /// The next message, which must be the reply to `xid`: its results.
    pub(crate) fn results(&mut self, xid: u32) -> Vec<u8> {
        let reply = self.receive();
        assert_eq!(reply[..24], **Vec::new().u32(xid).u32(1).raw(&[0; 16]));
        reply[24..].to_vec()
    }
}
