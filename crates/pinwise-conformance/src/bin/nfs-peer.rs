//! The NFS client's side of the lab's scenarios, where one process has to do many things.
//!
//!     nfs-peer DEVICE SERVER VERSION ROOT STEP...
//!
//! It works in the scenario's scratch folder. A sample of N bytes is the N bytes from offset N %
//! 997 of the file `random` there.

use std::{
    env,
    fs::{self, File},
    io::{self, Cursor, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use pinwise::{Budget, Device, Pool, Result};
use pinwise_nfs::{Client, ClientConfig, PORT, Version};

const THREADS: usize = 4;
const LARGEST_SAMPLE: usize = 3 << 20;

struct Peer {
    client: Client,
    pool: Pool,
    version: Version,
    root: PathBuf,
    random: Vec<u8>,
}

/// Tells the scenario that it has come to `point`, and waits until the scenario has done its part.
fn meet(point: &str) {
    fs::write(format!("{point}.reached"), "").unwrap();
    while !Path::new(&format!("{point}.passed")).exists() {
        thread::sleep(Duration::from_millis(50));
    }
}

/// Stops at its first end, when every WRITE has been sent and COMMIT has not.
struct Pausing<'a> {
    bytes: Cursor<&'a [u8]>,
    point: Option<String>,
    given: usize,
}

impl Read for Pausing<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(buffer)?;
        if count == 0
            && let Some(point) = self.point.take()
        {
            meet(&point);
        }
        self.given += count;
        Ok(count)
    }
}

impl Seek for Pausing<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.bytes.seek(to)
    }
}

impl Peer {
    fn sample(&self, size: usize) -> &[u8] {
        &self.random[size % 997..][..size]
    }

    fn check(&self, path: &Path, mut expected: &[u8]) -> Result<()> {
        let mut reader = self.client.open(path)?;
        while let Some(bytes) = reader.read()? {
            expected = expected.strip_prefix(bytes).unwrap_or_else(|| panic!("{path:?} differs"));
        }
        assert!(expected.is_empty(), "{path:?} is short");
        Ok(())
    }

    /// Checks every file in `samples`, and puts the same in a folder of this version's.
    fn samples(&self) -> Result<()> {
        let from = self.root.join("samples");
        let to = self.root.join(format!("samples-{}", self.version));
        self.client.create_dir(&to, 0o755)?;
        let entries = self.client.list(&from)?;
        let share = |first: usize| {
            entries.iter().skip(first).step_by(THREADS).try_for_each(|entry| {
                let sample = self.sample(entry.attributes.as_ref().unwrap().size as usize);
                self.check(&from.join(&entry.name), sample)?;
                self.client.put(to.join(&entry.name), Cursor::new(sample), 0o644).map(drop)
            })
        };
        thread::scope(|scope| {
            let threads: Vec<_> = (0..THREADS).map(|n| scope.spawn(move || share(n))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })?;
        println!("{} samples", entries.len());
        Ok(())
    }

    /// Puts 1 MiB, and has the server restarted between the WRITEs and the COMMIT.
    fn restart(&self) -> Result<()> {
        let name = format!("restarted-{}", self.version);
        let sample = self.sample(1 << 20);
        let mut source =
            Pausing { bytes: Cursor::new(sample), point: Some(name.clone()), given: 0 };
        self.client.put(self.root.join(name), &mut source, 0o644)?;
        println!("read the source {} times", source.given / sample.len());
        Ok(())
    }

    /// Every kind of call and chunk, with a file for each doubling up to 256 KiB and one of ten
    /// times that. Each round has other sizes.
    fn mixed_round(&self, round: usize) -> Result<()> {
        let directory = self.root.join("mixed/inner");
        self.client.create_dir_all(&directory, 0o755)?;
        for top in (8..=18).map(|power| 1 << power).chain([10 << 18]) {
            let size = top - round * 1_000_003 % (top / 2).min(1 << 18);
            let path = directory.join(size.to_string());
            let sample = self.sample(size);
            self.client.put(&path, Cursor::new(sample), 0o644)?;
            assert_eq!(self.client.stat(&path)?.size, sample.len() as u64);
            self.check(&path, sample)?;
        }
        self.client.list(self.root.join("samples"))?;
        self.client.read_link(self.root.join("long-link"))?;
        // It shows which size of buffer was short, should the pool grow.
        println!("round {round}: {:?}", self.pool.stats());
        self.client.remove_all(self.root.join("mixed"))
    }

    fn steady(&self) -> Result<()> {
        (0..2).try_for_each(|round| self.mixed_round(round))?;
        meet("warm");
        let before = Budget::process().ledger().counters;
        let calls = self.client.stats()?.calls;
        (2..5).try_for_each(|round| self.mixed_round(round))?;
        let after = Budget::process().ledger().counters;
        println!(
            "{} calls: {} mappings, {} registrations, {} hard-way buffers, {} loans by window",
            self.client.stats()?.calls - calls,
            after.mappings - before.mappings,
            after.registrations - before.registrations,
            after.hard_way_calls - before.hard_way_calls,
            after.window_loans - before.window_loans,
        );
        meet("steady");
        Ok(())
    }
}

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [device, server, version, root, steps @ ..] = &arguments[..] else {
        panic!("usage: nfs-peer DEVICE SERVER VERSION ROOT STEP...");
    };
    let server = (server.parse::<std::net::IpAddr>().unwrap(), PORT);
    let version = version.parse()?;
    let device = Device::open(device)?;
    // Under emulation a round can outlast the 10 s after which a pool gives idle memory back.
    let pool = Pool::builder(device.domain()).ageing(Duration::from_secs(600)).build()?;
    let config = ClientConfig::new().version(version).pool(&pool);
    let client = Client::connect(&device, server.into(), config)?;
    let mut random = vec![0; LARGEST_SAMPLE];
    File::open("random").and_then(|mut file| file.read_exact(&mut random)).unwrap();
    let peer = Peer { client, pool, version, root: root.into(), random };
    for step in steps {
        match step.as_str() {
            "samples" => peer.samples()?,
            "restart" => peer.restart()?,
            "steady" => peer.steady()?,
            _ => panic!("no step is named {step}"),
        }
    }
    peer.client.close()
}
