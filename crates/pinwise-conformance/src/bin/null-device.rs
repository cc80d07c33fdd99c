//! `null-device TEST COUNT [CQ_MOD]`: both ends of a bandwidth test of 8-byte messages,
//! over a device that does nothing. It prints how many requests completed. `bench/instructions`
//! counts what they cost.

use std::{
    env,
    error::Error,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, mpsc},
    thread,
};

use pinwise::Device;
use pinwise_bench::{Bench, Observer, Options, Row, Settings, Setup};
use pinwise_conformance::null::NullDevice;

struct End {
    address: Option<mpsc::Sender<SocketAddr>>,
    completed: u64,
}

impl Observer for End {
    fn listening(&mut self, address: SocketAddr) {
        if let Some(client) = self.address.take() {
            // This fails only if the client has already given up.
            let _ = client.send(address);
        }
    }

    fn turned_away(&mut self, why: &pinwise::Error) {
        eprintln!("warning: {why}");
    }

    fn connected(&mut self, _: &Setup) {}

    fn measured(&mut self, row: &Row) {
        if let Row::Bandwidth(row) = row {
            self.completed += row.iterations;
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let words: Vec<String> = env::args().skip(1).collect();
    let [test, count, rest @ ..] = &words[..] else {
        return Err("usage: null-device TEST COUNT [CQ_MOD]".into());
    };
    let mut options = Options::default();
    options.size = Some(8);
    options.iterations = Some(count.parse()?);
    options.signal_every = rest.first().map(|word| word.parse()).transpose()?;
    let settings = Settings::new(test.parse()?, &options)?;
    let bench =
        || Bench::new(Device::from_provider(Arc::new(NullDevice::new(|_| ())))?, settings.clone());

    let listener = bench()?;
    let (sender, address) = mpsc::channel();
    let server = thread::spawn(move || {
        let end = &mut End { address: Some(sender), completed: 0 };
        listener.serve(Some(Ipv4Addr::LOCALHOST.into()), 0, end)
    });
    let mut client = End { address: None, completed: 0 };
    if let Ok(address) = address.recv() {
        bench()?.connect(&[address], &mut client)?;
    }
    server.join().map_err(|_| "the server panicked")??;
    println!("{}", client.completed);
    Ok(())
}
