//! A prefill process hands a request's KV cache to a decode process.
//!
//! Run it without arguments. It is then the decoder, and starts itself again as the prefiller. The
//! ticket travels on a pipe here; a service would put it in its request.

use std::{
    env,
    error::Error,
    io::{self, Write},
    process::{Command, Stdio},
    time::Duration,
};

use pinwise_transfer::{Access, Batch, Config, Endpoint, Engine, Ranges, Ticket};

const PAGE: usize = 32 << 10;
const CACHE_PAGES: usize = 256;

/// A service calls `Engine::new()`, which uses every card. This stays on one host and needs none.
fn engine() -> pinwise::Result<Engine> {
    let config = Config::new().listen([([127, 0, 0, 1], 0).into()]);
    Engine::start(Endpoint::open(["soft"])?, config)
}

fn decode() -> Result<(), Box<dyn Error>> {
    let engine = engine()?;
    let cache = engine.register(vec![0; CACHE_PAGES * PAGE])?;

    // The request gets whichever pages are free. Only those are lent, and only for 30 s.
    let pages = [200, 7, 8, 131];
    let ranges = Ranges::pages(pages, PAGE as u64);
    let lease = cache.lease(ranges, Access::WRITE, Duration::from_secs(30))?;
    let mut prefiller =
        Command::new(env::current_exe()?).arg("prefill").stdin(Stdio::piped()).spawn()?;
    write!(prefiller.stdin.take().ok_or("no pipe")?, "{}", lease.ticket())?;

    let outcome = lease.completed(Duration::from_secs(30));
    prefiller.wait()?;
    // Whether or not the pages came, none changes after this. They may go to another request.
    lease.revoke();
    let first_token = String::from_utf8(outcome?)?;

    let mut page = vec![0; PAGE];
    for (number, index) in (1..).zip(pages) {
        cache.read_at(index as usize * PAGE, &mut page)?;
        assert!(page.iter().all(|&byte| byte == number));
    }
    println!("decoding after {first_token:?}, with the cache in pages {pages:?}");
    Ok(())
}

fn prefill() -> Result<(), Box<dyn Error>> {
    let engine = engine()?;
    let cache = engine.register(vec![0; CACHE_PAGES * PAGE])?;
    let ticket: Ticket = io::read_to_string(io::stdin())?.parse()?;

    // This stands for the model's pass over the prompt.
    let pages = [3, 90, 41, 42];
    for (number, index) in (1..).zip(pages) {
        cache.write_at(index as usize * PAGE, &[number; PAGE])?;
    }

    // The notice reaches the decoder only after every byte has.
    let batch = Batch::write(&ticket, &cache, Ranges::pages(pages, PAGE as u64)).notice(b"Hello");
    Ok(engine.submit(batch)?.wait()?)
}

fn main() -> Result<(), Box<dyn Error>> {
    if env::args().nth(1).as_deref() == Some("prefill") { prefill() } else { decode() }
}
