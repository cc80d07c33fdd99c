//! The peer: calls from many tasks, multiplexed on one tokio TCP socket.
//!
//! Each end sends all that is ready in one system call, and reads as much as has come. A reply's data is
//! handed over without a copy. The messages are shorter than RPC's: two words each, and the data.
//!
//! Tokio runs a woken task next, so a writer would find few calls ready. This one first lets the other
//! callers run, while it is busy.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use slab::Slab;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::{mpsc, oneshot},
};

/// A call's number, and the length of its reply's data.
const HEADER: usize = 8;
const READ_SIZE: usize = 256 << 10;

pub(crate) async fn serve(listener: TcpListener, data: Vec<u8>) -> io::Result<()> {
    loop {
        let (stream, _) = listener.accept().await?;
        tokio::spawn(answer(stream, data.clone()));
    }
}

async fn answer(mut stream: TcpStream, data: Vec<u8>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut calls = BytesMut::with_capacity(READ_SIZE);
    let mut replies = Vec::new();
    while stream.read_buf(&mut calls).await? > 0 {
        while calls.len() >= HEADER {
            replies.put_u32(calls.get_u32());
            let len = calls.get_u32();
            replies.put_u32(len);
            replies.put_slice(&data[..len as usize]);
        }
        stream.write_all(&replies).await?;
        replies.clear();
    }
    Ok(())
}

type Callers = Arc<Mutex<Slab<oneshot::Sender<Bytes>>>>;
type Call = (u32, oneshot::Sender<Bytes>);

#[derive(Clone)]
pub(crate) struct Client(mpsc::UnboundedSender<Call>);

impl Client {
    pub(crate) async fn connect(server: SocketAddr) -> io::Result<Self> {
        let stream = TcpStream::connect(server).await?;
        stream.set_nodelay(true)?;
        let (reader, writer) = stream.into_split();
        let (sender, calls) = mpsc::unbounded_channel();
        let callers = Callers::default();
        tokio::spawn(write_calls(writer, calls, callers.clone()));
        tokio::spawn(read_replies(reader, callers));
        Ok(Self(sender))
    }

    pub(crate) async fn call(&self, len: usize) -> Bytes {
        let (caller, reply) = oneshot::channel();
        self.0.send((len as u32, caller)).expect("the writer runs");
        reply.await.expect("the server answers")
    }
}

async fn write_calls(
    mut writer: OwnedWriteHalf,
    mut calls: mpsc::UnboundedReceiver<Call>,
    callers: Callers,
) -> io::Result<()> {
    let mut batch = Vec::new();
    let mut out = Vec::new();
    while calls.recv_many(&mut batch, 1024).await > 0 {
        let is_busy = out.len() > HEADER || !callers.lock().unwrap().is_empty();
        if is_busy {
            tokio::task::yield_now().await;
            batch.extend(std::iter::from_fn(|| calls.try_recv().ok()));
        }
        out.clear();
        {
            let mut callers = callers.lock().unwrap();
            for (len, caller) in batch.drain(..) {
                out.put_u32(callers.insert(caller) as u32);
                out.put_u32(len);
            }
        }
        writer.write_all(&out).await?;
    }
    Ok(())
}

async fn read_replies(mut reader: OwnedReadHalf, callers: Callers) -> io::Result<()> {
    let mut replies = BytesMut::new();
    loop {
        if replies.capacity() - replies.len() < READ_SIZE / 4 {
            replies.reserve(READ_SIZE);
        }
        if reader.read_buf(&mut replies).await? == 0 {
            return Ok(());
        }
        let mut callers = callers.lock().unwrap();
        while let Some(mut header) = replies.get(..HEADER) {
            let number = header.get_u32() as usize;
            let len = header.get_u32() as usize;
            if replies.len() < HEADER + len {
                break;
            }
            replies.advance(HEADER);
            let _ = callers.remove(number).send(replies.split_to(len).freeze());
        }
    }
}
