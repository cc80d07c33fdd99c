//! Lent regions, and RDMA Reads and Writes through their cookies.

use std::thread;

use pinwise::{Access, Buffer, ErrorKind};
use pinwise_rds::{Cookie, LendOptions, NodeConfig, Rdma, SendOptions, Socket};

use crate::{MOMENT, PATIENCE, beside, lone, own_host, pair, pattern, until};

fn read_and_write(lender: &Socket, user: &Socket) {
    let terms = LendOptions::new(Access::READ | Access::WRITE).on_demand(true);
    let region = lender.lend(Buffer::from(pattern(1, 2_000_000)), terms).unwrap();
    lender
        .send_with(b"take", user.local_addr(), SendOptions::new().cookie(region.cookie()))
        .unwrap();
    let cookie = user.recv().unwrap().cookie().unwrap();
    let to = lender.local_addr();
    lender.flush().unwrap();
    // A cookie outlives connections.
    user.node().reset(None);

    let read = Rdma::read(cookie, 100, Buffer::from(vec![0; 1_999_900]));
    let read =
        user.send_rdma(read, b"read", to).unwrap().wait(PATIENCE).unwrap().into_buffer().unwrap();
    assert!(*read == pattern(1, 2_000_000)[100..]);
    let mut buffer = user.node().pool().take(5).unwrap();
    buffer.copy_from(b"hello").unwrap();
    drop(user.send_rdma(Rdma::write(cookie, 7, buffer), b"written", to).unwrap());
    assert_eq!([(); 2].map(|()| lender.recv().unwrap().len()), [4, 7]);
    let mut bytes = [0; 7];
    region.read_at(6, &mut bytes).unwrap();
    assert_eq!(bytes[..], [&pattern(1, 7)[6..], b"hello", &pattern(1, 13)[12..]].concat());
    assert_eq!(region.revoke().unwrap().len(), 2_000_000);
}

#[test]
fn a_region_is_read_and_written_from_another_node_and_from_its_own() {
    let [lender, user] = pair();
    read_and_write(&lender, &user);
    read_and_write(&lender, &beside(&lender));
}

#[test]
fn a_key_opens_only_what_was_lent_for_as_long_as_it_was() {
    let [lender, remote] = pair();
    for user in [remote, beside(&lender)] {
        let to = lender.local_addr();
        let run = |rdma| user.send_rdma(rdma, b"note", to).unwrap().wait(PATIENCE).unwrap();
        let bytes = |len| Buffer::from(vec![9; len]);
        let region = lender
            .lend(Buffer::from(vec![1; 100]), LendOptions::new(Access::READ).once(true))
            .unwrap();
        let cookie = region.cookie();
        for wrong in [
            Rdma::write(cookie, 0, bytes(1)),
            Rdma::read(cookie, 1, bytes(100)),
            Rdma::read(Cookie(cookie.0 ^ 1), 0, bytes(1)),
        ] {
            let notification = run(wrong);
            assert!(notification.result.is_err() && notification.buffer.is_some());
        }
        assert_eq!(*run(Rdma::read(cookie, 0, bytes(100))).into_buffer().unwrap(), [1; 100]);
        assert_eq!((&*lender.recv().unwrap(), region.is_open()), (&b"note"[..], false));
        assert!(run(Rdma::read(cookie, 0, bytes(1))).result.is_err());
        assert_eq!(*region.revoke().unwrap(), [1; 100]);

        // No note of a transfer that failed was delivered, and other messages go on.
        user.send_to(b"after", to).unwrap();
        assert_eq!(&*lender.recv().unwrap(), b"after");
    }
}

#[test]
fn a_transfer_that_is_refused_or_cancelled_gives_its_buffer_back() {
    let socket = lone(NodeConfig::new());
    let absent = (own_host(), 4000).into();
    let rdma = || Rdma::write(Cookie(1), 0, Buffer::from(vec![5; 10]));
    let mut transfer = socket.send_rdma(rdma(), &[], absent).unwrap();
    assert_eq!(transfer.wait(MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
    socket.set_send_buffer(1);
    socket.set_write_timeout(Some(MOMENT));
    let refused = socket.send_rdma(rdma(), &[], absent).unwrap_err();
    assert_eq!((refused.error.kind(), refused.value.len()), (ErrorKind::TimedOut, 10));
    assert_eq!(socket.cancel(absent), 1);
    let notification = transfer.wait(PATIENCE).unwrap();
    assert!(notification.result.unwrap_err().to_string().contains("cancelled"));
    assert_eq!(*notification.buffer.unwrap(), [5; 10]);
}

#[test]
fn a_shutdown_waits_for_regions_that_are_still_lent() {
    let [lender, user] = pair();
    let region =
        lender.lend(Buffer::from(vec![0; 4]), LendOptions::new(Access::WRITE).once(true)).unwrap();
    lender.send_with(&[], user.local_addr(), SendOptions::new().cookie(region.cookie())).unwrap();
    let cookie = user.recv().unwrap().cookie().unwrap();
    thread::scope(|scope| {
        let shutdown = scope.spawn(|| lender.node().shutdown(PATIENCE).unwrap());
        until("the shutdown", || lender.node().info().is_err());
        thread::sleep(MOMENT);
        let write = Rdma::write(cookie, 0, Buffer::from(b"late".to_vec()));
        user.send_rdma(write, &[], lender.local_addr())
            .unwrap()
            .wait(PATIENCE)
            .unwrap()
            .result
            .unwrap();
        assert_eq!(shutdown.join().unwrap().regions, 0);
    });
    assert_eq!(&*region.revoke().unwrap(), b"late");

    let region = user.lend(Buffer::from(vec![3; 4]), LendOptions::new(Access::READ)).unwrap();
    assert_eq!((user.node().shutdown(MOMENT).unwrap().regions, region.is_open()), (1, false));
    assert_eq!(*region.revoke().unwrap(), [3; 4]);
}
