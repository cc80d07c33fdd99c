//! Every byte arrives, in order, however it is written and read.

use std::{io::IoSlice, time::Duration};

use fastrand::Rng;
use pinwise_stream::Stream;
use pinwise_testing::{PATIENCE, pattern};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, split},
    time::{sleep, timeout},
};

use crate::harness::{Rig, config, fill, pass};

/// Mostly small, and now and then beyond a message, the window or a chunk.
fn some_size(rng: &mut Rng) -> usize {
    let largest = 1 << rng.u32(..21);
    rng.usize(1..=largest)
}

/// Writes one pattern and reads another at the same time, in pieces of every size.
async fn exchange(stream: Stream, ours: usize, theirs: usize, len: usize) {
    let (mut reader, mut writer) = split(stream);
    let writing = tokio::spawn(async move {
        let rng = &mut Rng::with_seed(ours as u64);
        let bytes = pattern(ours, len);
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let piece = &rest[..some_size(rng).min(rest.len())];
            let (first, second) = piece.split_at(rng.usize(..=piece.len()));
            let slices = [IoSlice::new(first), IoSlice::new(&[]), IoSlice::new(second)];
            rest = &rest[writer.write_vectored(&slices).await.unwrap()..];
            if rng.u8(..8) == 0 {
                writer.flush().await.unwrap();
            }
        }
        writer.shutdown().await.unwrap();
    });
    let rng = &mut Rng::with_seed(theirs as u64);
    let mut arrived = Vec::new();
    let mut piece = vec![0; 1 << 20];
    loop {
        match reader.read(&mut piece[..some_size(rng)]).await.unwrap() {
            0 => break,
            read => arrived.extend_from_slice(&piece[..read]),
        }
    }
    assert!(arrived == pattern(theirs, len));
    writing.await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn pieces_of_any_size_arrive_in_order_both_ways() {
    for buffer in [64 << 10, 100_000, 1 << 20] {
        let rig = Rig::with(64 << 20, config().buffer(buffer)).await;
        let mut ends = Vec::new();
        for seed in 0..3 {
            let (client, server) = rig.pair().await;
            ends.push(tokio::spawn(exchange(client, seed, seed + 10, 2 << 20)));
            ends.push(tokio::spawn(exchange(server, seed + 10, seed, 2 << 20)));
        }
        for end in ends {
            end.await.unwrap();
        }
    }
}

#[tokio::test]
async fn either_end_may_speak_first_at_the_edges_of_each_size() {
    let rig = Rig::new().await;
    let (mut client, mut server) = rig.pair().await;
    assert_eq!(client.local_addr(), server.peer_addr());
    assert_eq!(client.peer_addr(), rig.listener.local_addr());
    for edge in [1, 8160, 32 << 10, 64 << 10, 254 << 10, 256 << 10, 1 << 20] {
        for len in [edge - 1, edge, edge + 1] {
            pass(&mut server, &mut client, &pattern(len, len)).await;
            pass(&mut client, &mut server, &pattern(len + 1, len)).await;
        }
    }
}

#[tokio::test]
async fn a_reader_that_pauses_holds_up_its_writer_and_nothing_else() {
    let rig = Rig::new().await;
    let bytes = pattern(1, 5 << 20);
    for piece in [100, 1 << 20] {
        let (mut client, mut server) = rig.pair().await;
        let written = fill(&mut client, &bytes, piece).await;
        pass(&mut server, &mut client, &bytes).await;
        let mut arrived = vec![0; written];
        server.read_exact(&mut arrived).await.unwrap();
        assert!(arrived == bytes[..written]);
    }
}

#[tokio::test]
async fn flushes_need_no_reader_until_its_buffer_is_full() {
    let rig = Rig::new().await;
    let (mut client, mut server) = rig.pair().await;
    let bytes = pattern(2, 30 * 40_000);
    for (index, piece) in bytes.chunks(40_000).enumerate() {
        client.write_all(piece).await.unwrap();
        timeout(PATIENCE, client.flush()).await.expect("it waits for the reader").unwrap();
        // A writer that has been idle begins again with one slot.
        if index < 2 {
            sleep(Duration::from_millis(50)).await;
        }
    }
    let mut arrived = vec![0; bytes.len()];
    server.read_exact(&mut arrived).await.unwrap();
    assert!(arrived == bytes);
}
