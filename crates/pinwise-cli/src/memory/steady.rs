//! Mappings and registrations after warm-up, as `strace` counts them.

use std::{
    io,
    time::{Duration, Instant},
};

use pinwise::{
    Arena, Budget, Connection, ConnectionConfig, Device, Error, ErrorKind, Event, Features, Pool,
    Request, Result, Worker,
};

use super::{
    buffers::log_uniform,
    child::{self, Role, answer},
    figure::{Figure, Unit},
};

const WINDOW: usize = 4;
const ROUNDS: usize = 500;
const SMALLEST: usize = 256;
const LARGEST: usize = 64 << 10;
const TIMEOUT: Duration = Duration::from_secs(60);

/// Both ends of a connection, on one worker.
struct Loop {
    worker: Worker,
    ends: [Connection; 2],
    pool: Pool,
}

impl Loop {
    fn new(device: &Device) -> Result<Self> {
        let mut worker = Worker::new(device)?;
        let config = ConnectionConfig::new();
        let ends = [worker.create(&config)?, worker.create(&config)?];
        let addresses =
            [worker.direct_address(&ends[0], None)?, worker.direct_address(&ends[1], None)?];
        worker.connect_direct(&ends[0], &addresses[1])?;
        worker.connect_direct(&ends[1], &addresses[0])?;
        ends.iter().try_for_each(|end| worker.wait_connected(end))?;
        Ok(Self { worker, ends, pool: Pool::new(device.domain())? })
    }

    /// Sends messages of these sizes at once, from and into buffers that are taken for them. It spins,
    /// since arming a queue looks like any other call into the driver.
    fn carry(&mut self, sizes: [usize; WINDOW]) -> Result<()> {
        for size in sizes {
            self.worker.receive(&self.ends[1], self.pool.take(size)?, 0)?;
            let message = self.pool.take_zeroed(size)?;
            self.worker.post(&self.ends[0], Request::send(message))?;
        }
        let began = Instant::now();
        let mut done = 0;
        while done < 2 * WINDOW {
            match self.worker.poll()? {
                Some(Event::Completed(completion)) => done += completion.result().map(|()| 1)?,
                _ if began.elapsed() < TIMEOUT => std::thread::yield_now(),
                _ => {
                    let message = format!("a message did not arrive within {TIMEOUT:?}");
                    return Err(Error::new(ErrorKind::TimedOut, message));
                }
            }
        }
        Ok(())
    }
}

/// The traced process. Its answers, the ledger's count of registrations, also mark the phases in the
/// trace: warm-up, steady work, and a control that does map and register.
pub(super) fn work(device: &Device) -> Result<()> {
    let mark = || answer(Budget::process().ledger().counters.registrations);
    let mut both = Loop::new(device)?;

    let classes = std::iter::successors(Some(SMALLEST), |&size| Some(Pool::slot_size(size + 1)));
    classes.take_while(|&size| size <= LARGEST).try_for_each(|size| both.carry([size; WINDOW]))?;
    mark();
    // Multiples of the golden ratio spread evenly, in no order that a pool could lean on.
    let size = |n: usize| log_uniform(SMALLEST, LARGEST, (n as f64 * 0.618_033_988_75).fract());
    (0..ROUNDS)
        .try_for_each(|round| both.carry(std::array::from_fn(|n| size(round * WINDOW + n))))?;
    mark();
    let _control = Arena::new(device.domain(), 4096)?;
    mark();
    Ok(())
}

/// The system calls of one phase of a trace.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Calls {
    /// Those that map memory.
    mappings: u64,
    /// Those that may register it.
    registrations: u64,
}

/// Counts the calls in each phase. A write to standard output starts the next one.
fn count(trace: &str) -> Vec<Calls> {
    let mut phases = vec![Calls::default()];
    for line in trace.lines() {
        let Some((call, arguments)) = line.split_once('(') else { continue };
        let to_driver = arguments.split(',').next().is_some_and(|fd| fd.contains("uverbs"));
        let phase = phases.len() - 1;
        match call {
            "write" if arguments.starts_with("1<") => phases.push(Calls::default()),
            "mmap" | "mmap2" | "mremap" | "brk" | "shmat" => phases[phase].mappings += 1,
            // Any command counts. Older libraries write theirs, where 9 is the one that registers.
            "ioctl" if to_driver => phases[phase].registrations += 1,
            "write" if to_driver && arguments.contains(r#", "\t\0\0\0"#) => {
                phases[phase].registrations += 1
            }
            _ => {}
        }
    }
    phases
}

pub(super) fn measure(device: &Device) -> Result<Vec<Figure>> {
    let unsupported = |why: String| Error::new(ErrorKind::Unsupported, why);
    if !device.supports(Features::DIRECT_CONNECT) {
        return Err(unsupported(format!(
            "{} cannot connect to itself without a listener",
            device.name()
        )));
    }
    let strace = ["strace", "-y", "-e", "trace=%memory,ioctl,write"];
    let output =
        child::command(&strace, Role::Steady, device.name(), 0)?.output().map_err(|cause| {
            match cause.kind() {
                io::ErrorKind::NotFound => unsupported("strace is not installed".into()),
                _ => Error::os("cannot run strace", cause),
            }
        })?;
    let said = String::from_utf8_lossy(&output.stdout);
    let trace = String::from_utf8_lossy(&output.stderr);
    let marks: Vec<u64> = said.lines().filter_map(child::decode).collect::<Result<_>>()?;
    let (&[warm, done, _], &[warm_up, steady, control, _]) = (&marks[..], &count(&trace)[..])
    else {
        let last = trace.lines().last().unwrap_or_default();
        let kind = if marks.is_empty() && last.starts_with("strace:") {
            ErrorKind::Unsupported
        } else {
            ErrorKind::System
        };
        return Err(Error::new(kind, format!("strace did not trace the whole run: {last}")));
    };
    let pins = device.supports(Features::PINS_MEMORY);
    if control.mappings == 0 || (pins && control.registrations == 0) {
        let message =
            "the trace does not show a mapping and a registration that were made to test it";
        return Err(Error::new(ErrorKind::System, message));
    }
    let figure = |name, before: u64, after: u64, source| {
        let detail = format!(
            "over {} messages of 256 B to 64 KiB, and {before} before; {source}",
            ROUNDS * WINDOW
        );
        Figure::new(name, after as f64, Unit::Count, detail)
    };
    let name = "registrations after warm-up";
    let registrations = if pins {
        figure(
            name,
            warm_up.registrations,
            steady.registrations,
            "calls into the driver, by strace",
        )
    } else {
        figure(
            name,
            warm,
            done - warm,
            "by the ledger, since registering here makes no system call",
        )
    };
    Ok(vec![
        figure("mappings after warm-up", warm_up.mappings, steady.mappings, "by strace"),
        registrations,
    ])
}

#[cfg(test)]
mod tests {
    #[test]
    fn calls_are_counted_in_their_phase() {
        let trace = r#"brk(NULL) = 0x1000
write(1<pipe:[7]>, "{\"Ok\":1}\n", 9) = 9
write(3</dev/infiniband/uverbs0>, "\34\0\0\0\10\0\1\0", 32) = 32
munmap(0x7000, 4096) = 0
write(1<pipe:[7]>, "{\"Ok\":1}\n", 9) = 9
mmap(NULL, 4096, PROT_READ|PROT_WRITE, MAP_PRIVATE|MAP_ANONYMOUS, -1, 0) = 0x7000
ioctl(3</dev/infiniband/uverbs0>, RDMA_VERBS_IOCTL, 0x7ffc) = 0
write(3</dev/infiniband/uverbs0>, "\t\0\0\0\f\0\3\0", 48) = 48
+++ exited with 0 +++"#;
        let counts = super::count(trace).into_iter().map(|it| [it.mappings, it.registrations]);
        assert_eq!(Vec::from_iter(counts), [[1, 0], [0, 0], [1, 2]]);
    }
}
