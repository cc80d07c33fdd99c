//! Streams on a card that pins a lent buffer a second time, under a tight `ulimit -l`.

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
async fn a_write_waits_until_its_slot_can_be_pinned() {
    if !locked::limit(8 << 20) {
        return;
    }
    let card = locked::card(Features::UNBOUNDED_WINDOWS);
    let listener = Listener::bind(&card, "127.0.0.1:0", config()).await.unwrap();
    let connector = Connector::new(Device::open("soft").unwrap(), config()).unwrap();
    let mut client = connector.connect(listener.local_addr()).await.unwrap();
    let mut server = listener.accept().await.unwrap().0;

    // Some of these leave room for a slot, and none for its second MR.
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
