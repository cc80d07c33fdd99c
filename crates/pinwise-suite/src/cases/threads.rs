//! What may cross threads.

use std::thread;

use crate::harness::*;

cases! {
    each_end_sleeps_on_its_own_thread,
    deregistering_stops_writes_in_mid_stream,
    deregistering_stops_reads_in_mid_stream,
    regions_come_and_go_beside_traffic,
    atomics_from_two_engines_lose_nothing: ATOMICS,
}

fn each_end_sleeps_on_its_own_thread() {
    const ROUNDS: u64 = 200;
    let len = |round: u64| 1 + (round * round * 7) as usize % 20_000;
    let mut rig = Rig::new();
    let (_, address) = rig.listen();
    let byte = rig[B].exposed(&[0], Access::READ);
    let mut echo = rig.split(B);
    let echo = thread::spawn(move || {
        echo.sleep_in_waits();
        let buffer = echo[B].local(&[0; 40_000]);
        let half = |round: u64| round as usize % 2 * 20_000;
        let mut receive = echo[B].expect(buffer.span(0..20_000));
        let (request, _) = echo.request();
        echo.accept(request, &[], &options()).unwrap();
        echo.established(B);
        for round in 0..ROUNDS {
            let len = echo.received(B, receive).len as usize;
            receive = echo[B].expect(buffer.span(half(round + 1)..half(round + 1) + 20_000));
            echo.run(B, Work::send(buffer.span(half(round)..half(round) + len)));
        }
        echo.closed(B);
    });

    rig.sleep_in_waits();
    rig.dial(address, &[], &options()).unwrap();
    rig.established(A);
    let source = rig[A].local(&[0; 20_000]);
    let sink = rig[A].local(&[0; 20_000]);
    for round in 0..ROUNDS {
        let bytes = pattern(round as usize, len(round));
        source.write(0, &bytes);
        let receive = rig[A].expect(sink.all());
        rig.run(A, Work::send(source.span(0..bytes.len())));
        let len = rig.received(A, receive).len as usize;
        assert_bytes(&sink.read(0..len), &bytes);
    }
    // The echo's last send completes only once it is acknowledged.
    rig.run(A, Work::new(Op::Read(byte.target(0)), sink.span(0..1)));
    rig[A].disconnect();
    rig.closed(A);
    echo.join().unwrap();
}

const STREAMED: usize = 2 * MIB;

/// Repeats a request of A until it is refused. Once `sink` shows traffic, another thread
/// deregisters `remote` and fills it with twos.
fn deregister_under(rig: &mut Rig, work: Work, remote: &Memory, sink: &Memory) {
    thread::scope(|scope| {
        rig[A].post_all([work.clone(), work.clone()]);
        rig.until("the first bytes", |_| (sink.read(0..1) == [1]).then_some(()));
        scope.spawn(|| {
            let twos = vec![2; STREAMED];
            remote.deregister().unwrap();
            remote.write(0, &twos);
        });
        rig.until("the refusal", |rig| {
            if rig[A].sent.pop_front().is_some_and(|done| done.status == Status::Success) {
                rig[A].post(work.clone());
            }
            rig[A].is_closed().then_some(())
        });
    });
    rig.closed(B);
}

fn deregistering_stops_writes_in_mid_stream() {
    for _ in 0..3 {
        let mut rig = Rig::connected();
        let source = rig[A].local(&vec![1; STREAMED]);
        let remote = rig[B].exposed(&vec![0; STREAMED], Access::WRITE);
        let write = Work::new(Op::Write(remote.target(0)), source.all());
        deregister_under(&mut rig, write, &remote, &remote);
        assert_bytes(&remote.bytes(), &vec![2; STREAMED]);
    }
}

fn deregistering_stops_reads_in_mid_stream() {
    for _ in 0..3 {
        let mut rig = Rig::connected();
        let sink = rig[A].local(&vec![0; STREAMED]);
        let remote = rig[B].exposed(&vec![1; STREAMED], Access::READ);
        deregister_under(
            &mut rig,
            Work::new(Op::Read(remote.target(0)), sink.all()),
            &remote,
            &sink,
        );
        assert!(!sink.bytes().contains(&2), "the peer read what was stored afterwards");
    }
}

fn regions_come_and_go_beside_traffic() {
    let mut rig = Rig::connected();
    let domain = rig[B].spec.domain.clone();
    let remote = rig[B].exposed(&[0; 5000], Access::READ | Access::WRITE);
    let churn = thread::spawn(move || {
        let options = RegionOptions { access: Access::WRITE, ..RegionOptions::default() };
        let regions: Vec<_> =
            (0..200).map(|_| Memory::new(&*domain, &[0; 8], &options).unwrap()).collect();
        let keys: std::collections::HashSet<_> =
            regions.iter().map(|r| r.keys.remote_key).collect();
        assert_eq!(keys.len(), regions.len());
    });
    for _ in 0..50 {
        remote.write(0, &[0; 5000]);
        rig.write_and_read_back_at(A, remote.target(0), 5000);
    }
    churn.join().unwrap();
}

fn atomics_from_two_engines_lose_nothing() {
    let domain = device().create_domain().unwrap();
    let options = RegionOptions { access: Access::ATOMIC, ..RegionOptions::default() };
    let counter = Memory::new(&*domain, &[0; 8], &options).unwrap();
    let add = || {
        let mut rig =
            Rig::of(End::new(|_, _| {}), End::new(|_, spec| spec.domain = domain.clone()));
        rig.connect();
        let fetched = rig[A].local(&[0; 8]);
        let work = Work::new(Op::FetchAdd(counter.target(0), 1), fetched.all());
        for _ in 0..20 {
            rig[A].post_all(vec![work.clone().unsignalled(); 49]);
            rig.run(A, work.clone());
        }
    };
    thread::scope(|scope| {
        scope.spawn(add);
        add();
    });
    assert_bytes(&counter.bytes(), &2000u64.to_ne_bytes());
}
