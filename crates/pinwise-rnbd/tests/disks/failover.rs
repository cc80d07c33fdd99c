//! No acknowledged write is lost or overtaken.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::Duration,
};

use futures_util::{FutureExt, future::try_join_all};
use pinwise::{ErrorKind, Result};
use pinwise_rnbd::{Disk, Exports, Mode};
use pinwise_rtrs::{ClientConfig, Policy, ServerConfig};

use crate::{
    relay::Relay,
    rig::{
        Memory, PATIENCE, block, errno, in_memory, in_memory_with_write_back, open, open_with,
        serve_on, until,
    },
};

const BLOCK: usize = 8192;

/// Writes version after version of one block, each with its offset, and reads some back.
async fn rewrite(disk: &Disk, offset: u64, stop: &AtomicBool) -> Result<()> {
    for version in 1.. {
        let data = block(disk, offset << 32 | version, BLOCK);
        let is_last = stop.load(SeqCst);
        disk.write_async(offset, &data).await?;
        if is_last || version % 4 == 0 {
            assert!(
                disk.read_async(offset, BLOCK).await?[..] == data[..],
                "version {version} at {offset}"
            );
        }
        if is_last {
            break;
        }
    }
    Ok(())
}

fn under_load(disk: &Disk, memory: &Memory, disturb: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let stop = &AtomicBool::new(false);
    thread::scope(|scope| {
        let lanes = (0..8).map(|lane| rewrite(disk, lane * BLOCK as u64, stop));
        scope.spawn(|| pinwise_runtime::block_on(5 * PATIENCE, try_join_all(lanes)).unwrap());
        let _stop = Stop(stop);
        disturb();
    });
    let mut latest = HashMap::new();
    for &(_, offset, word) in memory.calls.lock().unwrap().iter().filter(|call| call.0 == "write") {
        assert_eq!(word >> 32, offset, "another request's data");
        assert!(
            latest.insert(offset, word).unwrap_or(0) <= word,
            "an old write at {offset} came late"
        );
    }
}

fn all_up(disk: &Disk, losses: u64) -> bool {
    let paths = disk.session().paths().unwrap();
    paths.iter().all(|path| path.is_up)
        && paths.iter().map(|path| path.losses).sum::<u64>() >= losses
}

fn cut_a_hundred_times(always_invalidate: bool) {
    let (server, memory) = in_memory(ServerConfig::new().always_invalidate(always_invalidate));
    let relays = [(); 2].map(|()| Relay::to(server.local_addr()));
    let config = ClientConfig::new().policy(Policy::RoundRobin);
    let disk = open_with(&[relays[0].address, relays[1].address], config, Mode::ReadWrite).unwrap();
    let mut random = fastrand::Rng::with_seed(always_invalidate.into());
    under_load(&disk, &memory, || {
        for cut in 1..=100 {
            let held = relays[random.usize(..2)].hold();
            thread::sleep(Duration::from_micros(random.u64(..1000)));
            held.cut_off_client();
            if random.bool() {
                held.cut_off_server();
            }
            // What was held back arrives only once the other path has carried newer writes.
            let calls = memory.calls.lock().unwrap().len();
            until("the other path", || memory.calls.lock().unwrap().len() > calls + 24);
            drop(held);
            until("the path to be back", || all_up(&disk, cut));
        }
    });
}

#[test]
fn a_hundred_cuts_lose_and_reorder_nothing() {
    cut_a_hundred_times(false);
}

#[test]
fn a_hundred_cuts_lose_and_reorder_nothing_with_changing_keys() {
    cut_a_hundred_times(true);
}

#[test]
fn heartbeats_find_a_path_that_has_fallen_silent() {
    let (server, memory) = in_memory(ServerConfig::new());
    let ms = Duration::from_millis;
    let relay = Relay::to(server.local_addr());
    let config = ClientConfig::new().heartbeat(ms(20), ms(500));
    let disk = open_with(&[relay.address, server.local_addr()], config, Mode::ReadWrite).unwrap();
    under_load(&disk, &memory, || {
        let _held = relay.hold();
        until("a new connection", || all_up(&disk, 1));
    });
    let cause = disk.session().paths().unwrap()[0].last_error.clone().unwrap();
    assert!(cause.to_string().contains("no heartbeat"), "{cause}");
}

#[test]
fn a_restart_loses_nothing_but_unflushed_writes_are_in_doubt() {
    let (mut server, memory) = in_memory_with_write_back(ServerConfig::new());
    let disk = open(&server, Mode::ReadWrite).unwrap();
    let address = server.local_addr();
    let restart = |server, config| {
        drop(server);
        serve_on(address, Exports::add_write_back, memory.clone(), config)
    };
    let mut slot = Some(server);
    under_load(&disk, &memory, || {
        until("writes", || memory.count("write") > 50);
        // A process that dies takes its disk threads along, and a server that is dropped does not.
        slot.as_ref().unwrap().stopper().stop(PATIENCE);
        slot.take().unwrap().join().unwrap();
        slot =
            Some(serve_on(address, Exports::add_write_back, memory.clone(), ServerConfig::new()));
    });
    assert_eq!([(); 2].map(|()| errno(disk.flush())), [libc::EIO; 2]);
    assert!(disk.take_doubt());
    disk.flush().unwrap();
    server = restart(slot.unwrap(), ServerConfig::new());
    disk.flush().unwrap();

    let _server = restart(server, ServerConfig::new().queue_depth(16));
    let cause = || disk.session().paths().unwrap()[0].last_error.clone().unwrap();
    until("the change to be refused", || cause().kind() == ErrorKind::Protocol);
    assert!(cause().to_string().contains("offers 16 chunks"), "{}", cause());
}

#[test]
fn the_next_writer_waits_for_a_dead_ones_writes() {
    let log = pinwise_testing::log::Log::follow();
    let (server, memory) = in_memory(ServerConfig::new());
    let disk = open(&server, Mode::ReadWrite).unwrap();
    let stalled = memory.writes.write().unwrap();
    let data = block(&disk, 1, 512);
    let mut write = Box::pin(disk.write_async(0, &data));
    assert!((&mut write).now_or_never().is_none());
    until("the write to begin", || memory.count("write") == 1);
    drop(write);
    drop(disk);
    log.next("a path is down", "local", server.local_addr());
    assert_eq!(errno(open(&server, Mode::ReadWrite)), libc::EPERM);
    drop(stalled);
    until("the disk to be free", || open(&server, Mode::ReadWrite).is_ok());
}

#[test]
fn workers_admit_one_writer_among_them_and_log_what_goes_wrong() {
    let log = pinwise_testing::log::Log::follow();
    let runtime = pinwise_rtrs::RuntimeConfig::new().workers(4);
    let (server, memory) = in_memory(ServerConfig::new().runtime(runtime));
    let open = || {
        let config = ClientConfig::new().name("rival");
        crate::rig::open_with(server.local_addrs(), config, Mode::ReadWrite)
    };
    let opens =
        thread::scope(|scope| [(); 4].map(|()| scope.spawn(open)).map(|it| it.join().unwrap()));
    let [writer] = &Vec::from_iter(opens.into_iter().flatten())[..] else {
        panic!("not one writer")
    };
    let refusal = log.next("refused a disk", "session", "rival");
    assert_eq!(refusal["error"], "another client has it open for writing");

    *memory.failing.lock().unwrap() = Some(("write", libc::EDQUOT));
    let error = writer.write(0, &block(writer, 1, 512)).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EDQUOT));
    let cause = pinwise::Error::os("write", std::io::Error::from_raw_os_error(libc::EDQUOT));
    assert_eq!(log.next("a disk has failed", "error", cause)["export"], "disk");
}
