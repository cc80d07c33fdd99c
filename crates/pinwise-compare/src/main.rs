//! Loops over each of pinwise's libraries and over its peer, for `bench/compare`.
//!
//! The first argument names a module, which says what follows. A client prints one figure, and a
//! server runs until it is killed. pinwise always has its default settings.

mod clock;
mod disk;
mod messages;
mod nfs;
mod rds;
mod rpc;
mod sockets;
mod stream;
mod transfer;

use std::{env, error::Error};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str = "bench/compare runs this program; each of its modules lists its arguments";

/// Runs a future on a single-threaded tokio runtime.
fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(future)
}

fn main() -> Result {
    let words = Vec::from_iter(env::args().skip(1));
    let words = Vec::from_iter(words.iter().map(String::as_str));
    match words.split_first() {
        Some((&"disk", rest)) => disk::run(rest),
        Some((&"messages", rest)) => messages::run(rest),
        Some((&"nfs", rest)) => nfs::run(rest),
        Some((&"rds", rest)) => rds::run(rest),
        Some((&"rpc", rest)) => rpc::run(rest),
        Some((&"sockets", rest)) => sockets::run(rest),
        Some((&"stream", rest)) => stream::run(rest),
        Some((&"transfer", rest)) => transfer::run(rest),
        _ => Err(USAGE.into()),
    }
}
