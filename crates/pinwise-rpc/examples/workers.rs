//! Measures what a second worker adds to one port, with a handler that computes for 50 µs.
//!
//! `cargo run --release -p pinwise-rpc --example workers`. The clients run in this process too, so it
//! needs two cores, and shows less than 2x unless there is a third.

use std::{
    collections::VecDeque,
    hint::black_box,
    time::{Duration, Instant},
};

use pinwise::{Device, Result};
use pinwise_rpc::{
    Call, Client, ClientConfig, Context, RuntimeConfig, Server, ServerConfig, Service, Services,
};

const PROGRAM: u32 = 0x2000_0003;
const WORK: Duration = Duration::from_micros(50);
const CLIENTS: usize = 4;
const DEPTH: usize = 32;
const ROUNDS: usize = 5;
const RUN: Duration = Duration::from_secs(1);

/// A fixed amount of arithmetic, so that a worker that loses its core gains nothing by the clock.
fn compute(steps: u64) {
    let mut word = 1_u64;
    for step in 0..steps {
        word = black_box(word.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ step);
    }
}

/// The steps that take `WORK` on this processor.
fn calibrate() -> u64 {
    const STEPS: u64 = 1_000_000;
    let time = |_| {
        let began = Instant::now();
        compute(STEPS);
        began.elapsed()
    };
    let fastest = (0..50).map(time).min().unwrap_or(WORK);
    (STEPS as f64 * WORK.div_duration_f64(fastest)) as u64
}

struct Compute(u64);

impl Service for Compute {
    fn call(&mut self, _: &mut Context<'_>, call: Call) {
        compute(self.0);
        let results = call.results();
        // The client is told if that fails.
        let _ = call.reply(results);
    }
}

/// Keeps `DEPTH` calls in flight for one run, and counts them.
async fn load(client: Client) -> Result<u64> {
    let began = Instant::now();
    let mut pending = VecDeque::new();
    let mut answered = 0;
    loop {
        while pending.len() < DEPTH && began.elapsed() < RUN {
            pending.push_back(client.submit_async(client.request(PROGRAM, 1, 1)).await?);
        }
        let Some(mut oldest) = pending.pop_front() else { return Ok(answered) };
        oldest.wait_async().await?;
        answered += 1;
    }
}

fn calls_per_second(device: &Device, workers: usize, steps: u64) -> Result<f64> {
    let config = ServerConfig::new().runtime(RuntimeConfig::new().workers(workers));
    let services = Services::per_worker(move || Ok(Compute(steps)));
    let server = Server::start(device, "127.0.0.1:0", config, services)?;
    let connect = |_| Client::connect(device, server.local_addr(), ClientConfig::new());
    let clients = (0..CLIENTS).map(connect).collect::<Result<Vec<_>>>()?;

    let began = Instant::now();
    let tasks = clients.iter().map(|client| client.spawn(load(client.clone())));
    let mut calls = 0;
    for task in tasks.collect::<Result<Vec<_>>>()? {
        calls += task.wait()?;
    }
    Ok(calls as f64 / began.elapsed().as_secs_f64())
}

fn main() -> Result<()> {
    let device = Device::open("soft")?;
    let steps = calibrate();
    let mut ratios = Vec::new();
    for _ in 0..ROUNDS {
        let one = calls_per_second(&device, 1, steps)?;
        let two = calls_per_second(&device, 2, steps)?;
        println!("one worker {one:.0} calls/s, two {two:.0}: {:.2}x", two / one);
        ratios.push(two / one);
    }
    ratios.sort_by(f64::total_cmp);
    println!("median {:.2}x", ratios[ROUNDS / 2]);
    Ok(())
}
