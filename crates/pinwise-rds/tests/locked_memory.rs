//! A node on a card that pins the target of a read a second time, under a tight `ulimit -l`.

use std::sync::Mutex;

use pinwise::{Access, Buffer, Device, Features};
use pinwise_rds::{LendOptions, Node, NodeConfig, Rdma, Socket};
use pinwise_testing::{PATIENCE, faulty::Faults, locked, pattern};

/// The limit is the process's.
static TURNS: Mutex<()> = Mutex::new(());

fn socket_on(device: Device) -> Socket {
    let node = Node::start(device, NodeConfig::new()).unwrap();
    node.bind((pinwise_testing::own_host(), 0)).unwrap()
}

#[test]
fn reads_take_turns_at_what_can_be_pinned() {
    const LEN: usize = 256 << 10;
    let _turn = TURNS.lock();
    if !locked::limit(8 << 20) {
        return;
    }
    let card = locked::card(Features::READS_NEED_REMOTE_WRITE);
    let [lender, user] = [Device::open("soft").unwrap(), card.clone()].map(socket_on);
    lender.set_read_timeout(Some(PATIENCE));
    let bytes = pattern(1, LEN);
    let region = lender.lend(Buffer::from(bytes.clone()), LendOptions::new(Access::READ)).unwrap();
    let to = lender.local_addr();
    user.send_to(b"hello", to).unwrap();
    lender.recv().unwrap();

    let targets = [(); 8].map(|()| user.node().pool().take_zeroed(LEN).unwrap());
    let _taken = locked::leave(&card, 2 * LEN);
    let reads = targets.map(|it| user.send_rdma(Rdma::read(region.cookie(), 0, it), b"", to));
    for read in reads {
        assert!(*read.unwrap().wait(PATIENCE).unwrap().into_buffer().unwrap() == bytes);
    }
}

/// Its receives are then the connection's own, so even an idle one pins memory.
#[test]
fn a_node_without_shared_receives_admits_a_peer() {
    let _turn = TURNS.lock();
    if !locked::limit(8 << 20) {
        return;
    }
    let faults = Faults::default();
    faults.state().missing_features = Features::SHARED_RECEIVES | Features::RNR_RETRY;
    let sender = socket_on(Device::from_provider(faults.device(4096)).unwrap());
    faults.state().extra_features = Features::PINS_MEMORY | Features::READS_NEED_REMOTE_WRITE;
    let receiver = socket_on(Device::from_provider(faults.device(4096)).unwrap());
    receiver.set_read_timeout(Some(PATIENCE));
    sender.send_to(b"hello", receiver.local_addr()).unwrap();
    receiver.recv().unwrap();
}
