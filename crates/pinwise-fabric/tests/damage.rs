//! Servers whose devices damage what they send, in this process.

use std::{thread, time::Duration};

use pinwise::{Cards, Device};
use pinwise_bench::{Server, ServerConfig};
use pinwise_fabric::{
    Config, GREETING_PREFIX, Hosts, Observer, Plan, Stage, lead,
    rules::{Direction, Reason, Settings},
    serve_guest,
};
use pinwise_testing::{
    any_port,
    faulty::{Damage, Faults},
};

struct Unwatched;

impl Observer for Unwatched {
    fn progress(&self, _: Stage) {}

    fn tick(&self) -> bool {
        true
    }
}

/// Starts a server, and gives its address.
fn serve(cards: &Cards) -> String {
    let mut config = ServerConfig::default();
    config.add_protocol(GREETING_PREFIX, |stream, greeting, guest| {
        serve_guest(stream, greeting, guest, false)
    });
    let server = Server::bind(cards, &[any_port()], 0, config).unwrap();
    let address = server.local_addrs()[0].to_string();
    thread::spawn(move || server.run());
    address
}

#[test]
fn writes_that_land_astray_are_put_on_their_sender() {
    let faults = [(); 4].map(|()| Faults::default());
    let device = |faults: &Faults| Device::from_provider(faults.device(4096)).unwrap();
    let names = faults.each_ref().map(|faults| serve(&device(faults).into()));
    faults[2].state().damage = Some(Damage::ShiftsWrites);
    let plan = Plan {
        devices: Vec::new(),
        gpus: None,
        gid_index: None,
        tos: None,
        duration: Duration::from_millis(5),
        window_bytes: None,
        timeout: Duration::from_secs(30),
    };
    let wait = Duration::from_secs(30);
    let config = Config { plan, settings: Settings::default(), wait, allow: Vec::new() };
    let report = lead(Hosts::Servers { names: &names, port: 0 }, &config, &Unwatched).unwrap();

    let mut findings = report.findings;
    findings.retain(|finding| ![Reason::Slow, Reason::HighLatency].contains(&finding.reason));
    let [finding] = &findings[..] else { panic!("{findings:?}") };
    assert_eq!(finding.reason, Reason::WrongBytes);
    assert_eq!((finding.suspects[0].rank, finding.direction), (2, Some(Direction::Send)));
}
