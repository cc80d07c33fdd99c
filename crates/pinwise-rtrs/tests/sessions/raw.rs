//! A client with one connection that sends whatever it is told to, and shares no code with the real one.

use std::net::SocketAddr;

use pinwise::{
    Buffer, Connection, ConnectionConfig, Operation, Pool, Remote, Request, Result, Worker,
};

use crate::rig::{PATIENCE, soft};

/// With a depth of 16.
pub(crate) const CHUNK_SHIFT: u32 = 24;

pub(crate) struct Raw {
    worker: Worker,
    connection: Connection,
    pool: Pool,
    /// The first descriptor of the server's list.
    pub(crate) keys: Remote,
}

pub(crate) fn join(session: u8, path: u8) -> Vec<u8> {
    [&b"\0\0\xbd\x1b\0\x02\0\0\x01\0\x01\0"[..], &[path; 16], &[session; 16], &[1], &[0; 11]]
        .concat()
}

impl Raw {
    /// Connects, or gives the errno of the rejection.
    pub(crate) fn dial(server: SocketAddr, data: &[u8]) -> Result<Self, i16> {
        let device = soft();
        let mut worker = Worker::new(&device).unwrap();
        let pool = Pool::new(device.domain()).unwrap();
        let connection = worker.create(&ConnectionConfig::new()).unwrap();
        for _ in 0..60 {
            worker.receive(&connection, pool.take(512).unwrap(), 0).unwrap();
        }
        worker.connect(&connection, server, data).unwrap();
        if worker.wait_connected(&connection).is_err() {
            return Err(i16::from_le_bytes(
                worker.info(&connection).unwrap().peer_data[4..6].try_into().unwrap(),
            ));
        }
        Ok(Self { worker, connection, pool, keys: Remote::default() })
    }

    pub(crate) fn open(server: SocketAddr, session: u8, path: u8) -> Self {
        let mut raw = Self::dial(server, &join(session, path)).unwrap();
        raw.worker.post(&raw.connection, Request::send(raw.buffer(&[0; 272]))).unwrap();
        let (_, list) = raw.next().unwrap();
        let number = |range: std::ops::Range<usize>| {
            list[range].iter().rfold(0, |n, &byte| n << 8 | u64::from(byte))
        };
        raw.keys = Remote::new(number(8..16), number(16..20) as u32, number(20..24) as usize);
        raw
    }

    fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.pool.take(bytes.len().max(1)).unwrap();
        buffer.extend_from(bytes).unwrap();
        buffer
    }

    pub(crate) fn write(&mut self, bytes: &[u8], to: Remote, immediate: Option<u32>) {
        let request = match immediate {
            Some(immediate) => Request::write_with_immediate(self.buffer(bytes), to, immediate),
            None => Request::write(self.buffer(bytes), to),
        };
        self.worker.post(&self.connection, request).unwrap();
        self.worker.flush();
    }

    /// A write of `data` in chunk 0.
    pub(crate) fn request(&mut self, data: &[u8], message: &[u8]) {
        let bytes = [data, message, &[2, 0, message.len() as u8, 0]].concat();
        self.write(&bytes, self.keys, Some((data.len() + message.len()) as u32));
    }

    /// The immediate data and the bytes of the next message that is no heartbeat, or the end.
    pub(crate) fn next(&mut self) -> Result<(Option<u32>, Vec<u8>)> {
        loop {
            let done = self.worker.wait_completion(&self.connection, PATIENCE)?;
            let is_receive =
                matches!(done.operation(), Operation::Receive | Operation::ReceiveWrite);
            if is_receive && done.immediate() != Some(8 << 28) {
                return Ok((done.immediate(), done.into_buffer()?.to_vec()));
            }
        }
    }

    pub(crate) fn assert_served(&mut self) {
        self.request(b"data", b"keep");
        assert_eq!(self.next().unwrap().0, Some(1 << 28));
    }

    pub(crate) fn assert_closed(&mut self) {
        let error = self.next().unwrap_err();
        assert_ne!(error.kind(), pinwise::ErrorKind::TimedOut, "{error}");
    }
}
