//! Streams on a card that pins the target of a read a second time, under a tight `ulimit -l`.

#[allow(dead_code)]
#[path = "streams/harness.rs"]
mod harness;

use std::time::Duration;

use pinwise::{Device, Features};
use pinwise_stream::{Connector, Listener};
use pinwise_testing::{locked, pattern};
use tokio::time::sleep;

use crate::harness::{config, pass};

#[tokio::test]
async fn a_read_waits_until_its_target_can_be_pinned() {
    if !locked::limit(8 << 20) {
        return;
    }
    let card = locked::card(Features::READS_NEED_REMOTE_WRITE);
    let listener = Listener::bind(&card, "127.0.0.1:0", config()).await.unwrap();
    let connector = Connector::new(Device::open("soft").unwrap(), config()).unwrap();
    let mut client = connector.connect(listener.local_addr()).await.unwrap();
    let mut server = listener.accept().await.unwrap().0;

    // Some of these leave room for a target, and none for its second MR.
    for room in (0..1 << 20).step_by(128 << 10) {
        let taken = locked::leave(&card, room);
        let release = async {
            sleep(Duration::from_millis(50)).await;
            drop(taken);
        };
        let bytes = pattern(room, 1 << 20);
        tokio::join!(pass(&mut client, &mut server, &bytes), release);
    }
}
