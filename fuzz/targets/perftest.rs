//! A whole benchmark between a real server and a real client, whose control connection is tampered with.
//! So any step can be the first that goes wrong: the keys, a barrier, the report or the end.

#![no_main]

use std::{
    env,
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::mpsc::{self, Sender},
    thread,
    time::{Duration, Instant},
};

use pinwise::{Device, Error, ErrorKind};
use pinwise_bench::{Bench, Monitor, Observer, Options, Row, Settings, Setup, Test};
use pinwise_fuzz::{Input, PATIENCE, assert_printable, audited, loopback};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// After a fault, a silence this long is taken for two ends that wait for each other.
const STUCK: Duration = Duration::from_millis(20);

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // An end dials whatever address a spoilt key names.
    assert!(env::var_os("PINWISE_FUZZ_ISOLATED").is_some(), "start this target with fuzz/run");
    audited(64 << 20, |device| run(device, &mut Input::new(bytes)));
});

struct Checker {
    listening: Sender<SocketAddr>,
    monitor: Monitor,
}

impl Observer for Checker {
    fn listening(&mut self, address: SocketAddr) {
        self.listening.send(address).unwrap();
    }

    fn turned_away(&mut self, why: &Error) {
        assert_printable(&format!("{why:#}"));
        self.monitor.stop();
    }

    fn connected(&mut self, setup: &Setup) {
        let texts = setup.peer_host.iter().chain(&setup.peer_device).chain([&setup.peer_program]);
        texts.for_each(|text| assert_printable(text));
    }

    fn measured(&mut self, row: &Row) {
        let Row::Bandwidth(row) = row else { return };
        let peak = row.peak_bytes_per_second.unwrap_or(0.0);
        for figure in [row.seconds, row.bytes_per_second, row.messages_per_second, peak] {
            assert!(figure.is_finite() && figure >= 0.0, "{row:?}");
        }
    }
}

fn settings(input: &mut Input) -> Option<Settings> {
    let test = input.pick(&Vec::from_iter(Test::all()));
    let mut options = Options::default();
    let flags = input.byte();
    options.size = Some(input.pick(&[8, 5000]));
    options.iterations = Some(6);
    options.bidirectional = flags & 1 != 0;
    options.reversed = flags & 2 != 0;
    options.validate = flags & 12 == 12;
    options.queue_pairs = (flags & 48 == 48).then_some(2);
    options.managed_control = flags >> 6 == 2;
    options.connection_manager = flags >> 6 == 3;
    Settings::new(test, &options).ok()
}

/// What goes between the two ends.
struct Tamperer<'a> {
    input: &'a mut Input,
    /// The version of stock perftest that each end takes the other for.
    version: Option<&'static [u8; 4]>,
    /// The pieces that are left before the next fault, if there is to be one.
    countdown: Option<u8>,
}

impl Tamperer<'_> {
    /// Returns whether the connection goes on.
    fn pass(&mut self, piece: &mut Vec<u8>) -> bool {
        if let Some(version) = self.version
            && let Some(at) = piece.windows(12).position(|it| it == b"6.06\0pinwise")
        {
            piece[at..at + 12].fill(0);
            piece[at..at + 4].copy_from_slice(version);
        }
        if self.countdown != Some(0) {
            self.countdown = self.countdown.map(|left| left - 1);
            return true;
        }
        let input = &mut *self.input;
        input.faults += 1;
        let at = usize::from(input.byte()) % piece.len();
        match input.byte() % 8 {
            // Hexadecimal digits, the bytes that are signs, and the ends of a number's range.
            0..4 => {
                let len = input.size(24) + 1;
                let byte = input.pick(b"0f17\xfd\xfe\xff\0\x7f\x80");
                piece.iter_mut().skip(at).take(len).for_each(|old| *old = byte);
            }
            4 => piece.iter_mut().skip(at).zip(input.bytes()).for_each(|(old, new)| *old = new),
            5 => {
                piece.splice(at..at, input.bytes());
            }
            6 => {
                input.damage(piece);
            }
            _ => return false,
        }
        self.countdown = input.step(16);
        true
    }

    /// Carries each connection from `listener` to `server` until `is_over`. The first is the control's.
    fn relay(&mut self, listener: &TcpListener, server: SocketAddr, is_over: impl Fn() -> bool) {
        let began = Instant::now();
        let mut heard = Instant::now();
        let mut ends = Vec::new();
        let mut buffer = vec![0; 64 << 10];
        let mut open = Vec::new();
        while !is_over() {
            assert!(began.elapsed() < PATIENCE, "the client did not end");
            let streams = open.iter().map(|&end: &usize| PollFd::new(&ends[end], PollFlags::IN));
            let mut waits = Vec::from_iter(streams.chain([PollFd::new(listener, PollFlags::IN)]));
            let _ = poll(&mut waits, Some(&Timespec { tv_sec: 0, tv_nsec: 500_000 }));
            let Some(ready) = waits.iter().position(|it| !it.revents().is_empty()) else {
                if self.input.faults > 0 && heard.elapsed() > STUCK {
                    ends.iter().for_each(|end: &TcpStream| drop(end.shutdown(Shutdown::Both)));
                }
                continue;
            };
            heard = Instant::now();
            let Some(&from) = open.get(ready) else {
                let near = listener.accept().unwrap().0;
                if let Ok(far) = TcpStream::connect(server) {
                    [&near, &far].iter().for_each(|end| end.set_nodelay(true).unwrap());
                    open.extend([ends.len(), ends.len() + 1]);
                    ends.extend([near, far]);
                }
                continue;
            };
            let len = (&ends[from]).read(&mut buffer).unwrap_or(0);
            let mut piece = buffer[..len].to_vec();
            let goes_on = len > 0 && (from > 1 || self.pass(&mut piece));
            if !goes_on || (&ends[from ^ 1]).write_all(&piece).is_err() {
                let _ = ends[from ^ 1].shutdown(Shutdown::Write);
                open.remove(ready);
            }
        }
    }
}

fn run(device: &Device, input: &mut Input) {
    let Some(settings) = settings(input) else { return };
    let version = input.pick(&[None, None, Some(b"6.06"), Some(b"6.28"), Some(b"6.29")]);
    let [Ok(server), Ok(client)] = [(); 2].map(|()| Bench::new(device.clone(), settings.clone()))
    else {
        return;
    };
    let (listening, address) = mpsc::channel();
    let checker =
        |bench: &Bench| Checker { listening: listening.clone(), monitor: bench.monitor() };
    let listener = TcpListener::bind(loopback()).unwrap();
    let outcomes = thread::scope(|scope| {
        let serving = scope.spawn(|| server.serve(Some(loopback().ip()), 0, &mut checker(&server)));
        let address = address.recv_timeout(PATIENCE).unwrap();
        let asking = scope.spawn(|| {
            let outcome = client.connect(&[listener.local_addr().unwrap()], &mut checker(&client));
            outcome.inspect_err(|_| server.monitor().stop())
        });
        let countdown = input.step(48);
        let is_over = || asking.is_finished() && serving.is_finished();
        Tamperer { input, version, countdown }.relay(&listener, address, is_over);
        [serving, asking].map(|end| end.join().unwrap())
    });
    let errors = Vec::from_iter(outcomes.into_iter().filter_map(Result::err));
    errors.iter().for_each(|error| assert_printable(&format!("{error:#}")));
    // The ends have a short peer timeout here, which a loaded machine may try.
    let is_excused = errors.iter().any(|error| error.kind() == ErrorKind::TimedOut);
    assert!(errors.is_empty() || input.faults > 0 || version.is_some() || is_excused, "{errors:?}");
}
