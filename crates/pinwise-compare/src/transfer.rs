//! Writes of shuffled pages by the transfer engine. The ticket travels over TCP.
//!
//! ```text
//! transfer serve DEVICE ADDRESS PAGES SIZE
//! transfer call  DEVICE ADDRESS PAGES SIZE blocking|async SECONDS    prints transfers a second
//! ```

use std::{
    io::{self, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use pinwise_transfer::{Access, Batch, Config, Endpoint, Engine, Ranges, Ticket};

use crate::{Result, USAGE, block_on, clock::Clock};

pub(crate) fn run(words: &[&str]) -> Result {
    let [role, device, address, count, size, ref rest @ ..] = *words else {
        return Err(USAGE.into());
    };
    let address: SocketAddr = address.parse()?;
    let count: u64 = count.parse()?;
    let size: u64 = size.parse()?;
    let config = Config::new().listen([SocketAddr::new(address.ip(), 0)]);
    let engine = Engine::start(Endpoint::open([device])?, config)?;
    let region = engine.register(vec![7; (2 * count * size) as usize])?;
    // No two pages are adjacent, so that none can be merged.
    let mut pages = Vec::from_iter((0..count).map(|index| 2 * index));
    fastrand::Rng::with_seed(role.len() as u64).shuffle(&mut pages);
    let ranges = Ranges::pages(pages, size);

    let (style, seconds) = match (role, rest) {
        ("call", &[style, seconds]) => (style, seconds),
        ("serve", []) => {
            let lease = region.lease(ranges, Access::WRITE, Duration::from_secs(3600))?;
            let listener = TcpListener::bind(address)?;
            loop {
                write!(listener.accept()?.0, "{}", lease.ticket())?;
            }
        }
        _ => return Err(USAGE.into()),
    };
    let ticket: Ticket = io::read_to_string(TcpStream::connect(address)?)?.parse()?;
    // The peers send no notice either.
    let submit = || engine.submit(Batch::write(&ticket, &region, ranges.clone()).silent());
    submit()?.wait()?;
    let mut clock = Clock::start(seconds)?;
    if style == "async" {
        block_on(async {
            while clock.tick() {
                submit()?.await?;
            }
            Ok(())
        })?;
    } else {
        while clock.tick() {
            submit()?.wait()?;
        }
    }
    clock.report();
    Ok(())
}
