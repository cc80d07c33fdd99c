//! RTRS with the restrictions that cards have.

use pinwise_rtrs::{Client, ClientConfig, Request, Server, ServerConfig, Service};
use pinwise_testing::{
    any_port,
    restricted::{Profile, rerun_with_each},
};

struct Unused;

impl Service for Unused {
    type Session = ();
    fn open(&mut self, _: &str) {}
    fn handle(&mut self, (): &mut (), _: &[u8], _: Request) {}
}

#[test]
fn it_works_with_each_restriction() {
    let tests = ["clients::data_and_errors_arrive_in_both_modes"];
    rerun_with_each(&tests, &[Profile::OneSegment]);
}

#[test]
fn what_a_card_lacks_is_named_at_the_start() {
    let error = Client::connect(Profile::OneSegment.device(), any_port(), ClientConfig::new());
    let error = error.map(drop).unwrap_err();
    assert!(error.to_string().contains("needs two segments"), "{error}");

    let config = ServerConfig::new().always_invalidate(true);
    let error = Server::start(Profile::NoWindows.device(), any_port(), config, Unused);
    let error = error.map(drop).unwrap_err();
    assert!(error.to_string().contains("needs type-1 memory windows"), "{error}");
}
