//! Several cards at once. Each opening of the test's device stands for one, as it has keys of its own.

use std::{fs::File, io::Write, net::SocketAddr, thread};

use pinwise::{
    Acceptor, Access, Arena, Budget, Buffer, Cards, ConnectionConfig, Device, ErrorKind, Exposed,
    Features, Pool, RegionCache, RegionOptions, Remote, Request, Worker, page_size,
};
use pinwise_testing::faulty::Faults;

use crate::pair::{Pair, TIMEOUT, contents, device, lacks, local_ip, pattern};

const LEN: usize = 256 << 10;

/// What `a` reads at `remote`, or how that fails.
fn fetch(pair: &mut Pair, remote: Remote) -> pinwise::Result<Vec<u8>> {
    let sink = pair.exposed(&vec![0; remote.len()], Access::WRITE);
    pair.post(Request::read(&sink, remote));
    pair.a.ended(&mut pair.b).result().map(|()| contents(&sink))
}

#[test]
fn a_region_has_a_key_on_each_card_and_each_ends_by_itself() {
    let mut pairs = [Pair::new(), Pair::new()];
    let bytes = pattern(1, LEN);
    let memory = Buffer::from(bytes.clone()).share();
    assert!(memory.remote().is_empty());
    let rights = Access::READ | Access::WRITE;
    let [first, second] = [0, 1].map(|i| memory.expose(pairs[i].device.domain(), rights).unwrap());
    assert_eq!(fetch(&mut pairs[0], first.remote()).unwrap(), bytes);
    assert_eq!(fetch(&mut pairs[1], second.remote()).unwrap(), bytes);

    // What is posted on one card lands where the other's peers see it.
    let other = pairs[1].exposed(b"changed", Access::READ);
    pairs[1].post(Request::read(second.part(..7).unwrap(), other.remote()));
    pairs[1].done_at_a();
    assert_eq!(fetch(&mut pairs[0], first.remote().slice(..7).unwrap()).unwrap(), b"changed");

    let stale = first.remote();
    let clone = first.clone();
    let first = first.deregister().unwrap_err().value;
    drop(clone);
    first.deregister().unwrap();
    assert!(fetch(&mut pairs[0], stale).is_err());
    assert_eq!(fetch(&mut pairs[1], second.remote()).unwrap()[7..], bytes[7..]);

    let memory = memory.revoke().unwrap_err().value;
    second.revoke().unwrap_err().value.deregister().unwrap();
    assert_eq!(&memory.revoke().unwrap()[..7], b"changed");
}

#[test]
fn a_further_key_opens_only_its_slice_and_outlives_the_first() {
    let mut pair = Pair::new();
    let mut file = tempfile::tempfile().unwrap();
    let bytes = pattern(2, LEN);
    file.write_all(&bytes).unwrap();
    let elsewhere = device();
    let options = RegionOptions::new();
    let file =
        File::open(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file))).unwrap();
    let whole =
        Exposed::map_file(&file, 0, LEN, elsewhere.domain(), Access::READ, options).unwrap();
    let slice =
        whole.slice(5000..9000).unwrap().expose(pair.device.domain(), Access::READ).unwrap();
    assert!(slice.expose(pair.device.domain(), Access::WRITE).is_err(), "the file is read-only");
    whole.deregister().unwrap();

    let remote = slice.remote();
    assert_eq!(fetch(&mut pair, remote).unwrap(), bytes[5000..9000]);
    assert!(fetch(&mut pair, Remote::new(remote.address(), remote.key(), 4001)).is_err());
}

#[test]
fn a_dma_buf_is_exposed_again_after_its_descriptor_is_closed() {
    if lacks(Features::DMA_BUF) {
        return;
    }
    let mut pair = Pair::new();
    let mut file = tempfile::tempfile().unwrap();
    let bytes = pattern(3, LEN);
    file.write_all(&bytes).unwrap();
    let elsewhere = device();
    let options = RegionOptions::new();
    // SAFETY: nothing maps the file.
    let whole = unsafe {
        Exposed::from_dma_buf(file, 100, 50_000, elsewhere.domain(), Access::empty(), options)
    };
    let middle = whole.unwrap().slice(1000..).unwrap();
    let middle = middle.expose(elsewhere.domain(), Access::empty()).unwrap();
    let end = middle.slice(20..).unwrap().expose(pair.device.domain(), Access::READ).unwrap();
    assert_eq!(end.load_u8(0).unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(fetch(&mut pair, end.remote()).unwrap(), bytes[1120..50_100]);
}

#[test]
fn memory_is_charged_once_and_pinned_for_each_key() {
    let faults = Faults::default();
    faults.state().extra_features = Features::PINS_MEMORY;
    let budget = Budget::new(LEN + LEN / 2);
    let owner = budget.owner("region");
    let open = || Device::from_provider(faults.device(16)).unwrap().charged_to(&owner);
    let cards = [open(), open(), open()];
    for mapped in [false, true] {
        let buffer = match mapped {
            true => Arena::builder(LEN).owner(&owner).build().unwrap().take_zeroed(LEN).unwrap(),
            false => Buffer::from(vec![0; LEN]),
        };
        let memory = buffer.share();
        let expose = |card: &Device| memory.expose(card.domain(), Access::READ).unwrap();
        let mut keys: Vec<_> = cards.iter().map(expose).collect();
        let total = budget.ledger().total;
        assert_eq!(total.pinned, faults.state().registered());
        assert!(total.pinned >= 3 * LEN, "{total:?}");
        assert_eq!(memory.discard().unwrap_err().kind(), ErrorKind::Unsupported);

        // The charge does not go with the first key.
        keys.drain(..2);
        assert!((LEN..LEN + 4 * page_size()).contains(&(budget.limit() - owner.available())));
        drop(keys);
        assert_eq!(memory.discard().is_ok(), mapped);
        drop(memory);
        assert_eq!(owner.available(), budget.limit());
    }
}

#[test]
fn pooled_and_cached_buffers_are_posted_and_lent_on_each_card() {
    let mut pairs = [Pair::new(), Pair::new()];
    let [first, second] = [0, 1].map(|i| pairs[i].device.domain().clone());
    let pool = Pool::builder(&first).register(&second).build().unwrap();
    let cache = RegionCache::builder(first.owner()).build();
    let mut cached = cache.take(&first, 5000, RegionOptions::new()).unwrap();
    cached.register(&second).unwrap();
    let bytes = pattern(4, 5000);
    for mut buffer in [pool.take(5000).unwrap(), cached] {
        buffer.extend_from(&bytes).unwrap();
        for pair in &mut pairs {
            pair.receive(5000);
            pair.post(Request::send(buffer));
            buffer = pair.done_at_a().into_buffer().unwrap();
            assert_eq!(pair.done_at_b().into_buffer().unwrap()[..], bytes);

            let loan = pair.b.worker.lend(&pair.to_a, buffer, Access::READ).unwrap();
            // The binding is in force for whatever is posted after it.
            pair.a.worker.receive(&pair.to_b, pair.buffer(&[0]), 0).unwrap();
            pair.b.worker.post(&pair.to_a, Request::send(())).unwrap();
            pair.done_at_a();
            pair.done_at_b();
            assert_eq!(fetch(pair, loan.remote()).unwrap(), bytes);
            pair.b.worker.revoke(loan, 0).unwrap();
            buffer = pair.done_at_b().into_buffer().unwrap();
        }
    }
}

#[test]
fn frozen_bytes_are_registered_with_a_further_card_and_thaw_afterwards() {
    let [mut first, mut second] = [Pair::new(), Pair::new()];
    let bytes = pattern(5, 9000);
    let frozen = first.buffer(&bytes).freeze();
    let tail = frozen.slice(100..).unwrap().registered(second.device.domain()).unwrap();
    assert!(!frozen.is_registered(second.device.domain()));
    for pair in [&mut first, &mut second] {
        pair.receive(9000);
        pair.post(Request::send(&tail));
        pair.done_at_a();
        assert_eq!(pair.done_at_b().into_buffer().unwrap()[..], bytes[100..]);
    }
    let frozen = frozen.thaw().unwrap_err().value;
    tail.thaw().unwrap_err();
    assert_eq!(frozen.thaw().unwrap()[..], bytes);
}

/// Connects on a thread of its own, and returns the peer's private data with the outcome.
fn dial(address: SocketAddr) -> thread::JoinHandle<(pinwise::Result<()>, Vec<u8>)> {
    thread::spawn(move || {
        let mut worker = Worker::new(&device()).unwrap();
        let connection = worker.create(&ConnectionConfig::new().connect_timeout(TIMEOUT)).unwrap();
        worker.connect(&connection, address, &[]).unwrap();
        (worker.wait_connected(&connection), worker.info(&connection).unwrap().peer_data)
    })
}

#[test]
fn requests_outlive_their_acceptor_and_are_answered_on_any_thread() {
    let budget = Budget::new(64 << 20);
    let cards = Cards::named([device().name()], &budget.owner("server")).unwrap();
    let mut acceptor = Acceptor::bind(&cards, SocketAddr::new(local_ip(), 0)).unwrap();
    let address = acceptor.local_addr();
    let charged = budget.limit() - cards.owner().available();
    assert_eq!(charged, Acceptor::estimate(&cards.best().unwrap()));
    let [(a, accepted), (b, rejected), (c, dropped)] =
        [(); 3].map(|()| (dial(address), acceptor.wait(TIMEOUT).unwrap()));
    drop(acceptor);
    assert_eq!(*accepted.device(), cards.route(address, None).unwrap());

    rejected.reject(b"busy").unwrap();
    let (outcome, data) = b.join().unwrap();
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Rejected);
    assert!(data.starts_with(b"busy"));
    drop(dropped);
    assert_eq!(c.join().unwrap().0.unwrap_err().kind(), ErrorKind::Rejected);
    let serve = move || {
        let mut worker = Worker::new(accepted.device()).unwrap();
        let connection = worker.create(&ConnectionConfig::new()).unwrap();
        worker.accept(accepted, &connection, b"hello").unwrap();
        while !a.is_finished() {
            worker.poll().unwrap();
            thread::yield_now();
        }
        a.join().unwrap()
    };
    let (outcome, data) = thread::spawn(serve).join().unwrap();
    outcome.unwrap();
    assert!(data.starts_with(b"hello"));
    assert_eq!(cards.owner().available(), budget.limit());
}

#[test]
fn requests_beyond_the_prepaid_ones_need_room_in_the_budget() {
    let budget = Budget::new(Acceptor::estimate(&device()));
    let cards = Cards::from(device().charged_to(&budget.owner("server")));
    let mut acceptor = Acceptor::bind(&cards, SocketAddr::new(local_ip(), 0)).unwrap();
    let mut client = Worker::new(&device()).unwrap();
    let config = ConnectionConfig::new().connect_timeout(TIMEOUT).send_depth(1).receive_depth(1);
    let connections = [(); 17].map(|()| client.create(&config).unwrap());
    for connection in &connections {
        client.connect(connection, acceptor.local_addr(), &[]).unwrap();
    }
    let mut held = Vec::new();
    let mut refusal = None;
    pinwise_testing::until("a refusal", || {
        held.extend(acceptor.poll().unwrap());
        if let Some(pinwise::Event::Closed(_, cause)) = client.poll().unwrap() {
            refusal = Some(cause.kind());
        }
        refusal.is_some()
    });
    assert_eq!((held.len(), refusal), (16, Some(ErrorKind::Rejected)));
}
