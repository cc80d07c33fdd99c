//! Measures what 1,000 clients in one process cost: threads, idle time, and another client's speed.
//!
//! `cargo run --release -p pinwise-rpc --example clients`, with `ulimit -n` at 8192 or more. The server
//! runs in this process too, and its thread is not counted.

use std::{
    error::Error,
    fs, thread,
    time::{Duration, Instant},
};

use pinwise::{Budget, Device};
use pinwise_rpc::{Call, Client, ClientConfig, Context, Server, ServerConfig, Service};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const PROGRAM: u32 = 0x2000_0003;
const CLIENTS: usize = 1000;
const IDLE: Duration = Duration::from_secs(3);
const RUN: Duration = Duration::from_millis(200);
const ROUNDS: usize = 5;

struct Null;

impl Service for Null {
    fn call(&mut self, _: &mut Context<'_>, call: Call) {
        let results = call.results();
        // The client is told if that fails.
        let _ = call.reply(results);
    }
}

/// The time that each of the clients' threads has run, by the kernel's count.
fn thread_times() -> Result<Vec<Duration>> {
    let mut times = Vec::new();
    for task in fs::read_dir("/proc/self/task")? {
        let task = task?.path();
        if fs::read_to_string(task.join("comm"))?.starts_with("pinwise-c") {
            let figures = fs::read_to_string(task.join("schedstat"))?;
            let running = figures.split(' ').next().unwrap_or_default();
            times.push(Duration::from_nanos(running.parse()?));
        }
    }
    Ok(times)
}

/// The median rate of one call at a time.
fn calls_per_second(client: &Client) -> Result<f64> {
    let mut rates = Vec::new();
    for _ in 0..ROUNDS {
        let began = Instant::now();
        let mut calls = 0.0;
        while began.elapsed() < RUN {
            client.call(client.request(PROGRAM, 1, 0))?;
            calls += 1.0;
        }
        rates.push(calls / began.elapsed().as_secs_f64());
    }
    rates.sort_by(f64::total_cmp);
    Ok(rates[ROUNDS / 2])
}

fn main() -> Result<()> {
    let device = Device::open("soft")?;
    let server = Server::start(&device, "127.0.0.1:0", ServerConfig::new(), Null)?;
    let connect =
        |device: &Device| Client::connect(device, server.local_addr(), ClientConfig::new());
    let budget = Budget::new(2 << 30);

    // Clients of different owners share threads, but no worker.
    for (name, owners) in [("one owner", 1), ("an owner each", CLIENTS)] {
        let charged = |_| device.charged_to(&budget.owner("client"));
        let devices: Vec<_> = (0..owners).map(charged).collect();
        let busy = connect(&devices[0])?;
        let alone = calls_per_second(&busy)?;
        let others = devices.iter().cycle().take(CLIENTS).skip(1).map(connect);
        let _others = others.collect::<pinwise::Result<Vec<_>>>()?;

        // Their queues shrink after a quiet second, which is not idle time.
        thread::sleep(IDLE);
        let before = thread_times()?;
        thread::sleep(IDLE);
        let used = thread_times()?.iter().sum::<Duration>() - before.iter().sum::<Duration>();
        println!(
            "{CLIENTS} clients, {name}: {} threads, {:.3}% of a core when idle; one calls at {:.2}x its rate alone",
            before.len(),
            100.0 * used.div_duration_f64(IDLE),
            calls_per_second(&busy)? / alone,
        );
    }
    Ok(())
}
