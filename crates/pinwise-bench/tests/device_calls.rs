//! What the options make a run ask of its device.

mod common;

use std::sync::{Arc, Mutex};

use common::{bench_on, run};
use pinwise::Device;
use pinwise_bench::{Options, RateUnit};
use pinwise_conformance::null::{
    Call::{self, Arm, Create, Partition, Receive, RegisterOnDemand, Send, SharedReceive},
    NullDevice,
};

/// The server's calls and the client's, in a run of 300 messages.
fn calls(test: &str, change: impl Fn(&mut Options)) -> [Vec<Call>; 2] {
    let logs = [(); 2].map(|()| Arc::new(Mutex::new(Vec::new())));
    let [server, client] = logs.clone().map(|log| {
        let device = NullDevice::new(move |call| log.lock().unwrap().push(call));
        bench_on(Device::from_provider(Arc::new(device)).unwrap(), test, &change)
    });
    run(&server, &client);
    logs.map(|log| log.lock().unwrap().clone())
}

fn on_port_1(posts: &[(Call, usize)]) -> Vec<Call> {
    let posts = posts.iter().flat_map(|&(call, times)| vec![call; times]);
    [Create(1)].into_iter().chain(posts).collect()
}

#[test]
fn requests_reach_the_device_in_lists_of_the_given_length() {
    for test in ["write-bw", "read-bw", "send-bw", "atomic-bw"] {
        assert_eq!(calls(test, |_| ())[1], on_port_1(&[(Send(1), 300)]));
        for poll_batch in [None, Some(4)] {
            let [_, client] = calls(test, |o| {
                o.post_list = Some(20);
                o.poll_batch = poll_batch;
            });
            assert_eq!(client, on_port_1(&[(Send(20), 15)]), "{test}");
        }
    }
}

#[test]
fn receives_are_replaced_in_lists_on_their_own_queue_or_a_shared_one() {
    for (shared, call) in [(false, Receive as fn(usize) -> Call), (true, SharedReceive)] {
        for (list, times) in [(None, 250), (Some(10), 25)] {
            let [server, _] = calls("send-bw", |o| {
                o.rx_depth = Some(50);
                o.receive_list = list;
                o.shared_receives = shared;
            });
            assert_eq!(server, on_port_1(&[(call(50), 1), (call(250 / times), times)]));
        }
    }
}

#[test]
fn queue_pairs_are_made_on_the_given_port() {
    for end in calls("write-bw", |o| {
        o.device_port = Some(2);
        o.queue_pairs = Some(3);
    }) {
        assert_eq!(end[..3], [Create(2); 3]);
    }
}

#[test]
fn with_two_ports_each_has_the_given_queue_pairs() {
    for threads in [1, 3] {
        for end in calls("write-bw", |o| {
            o.dual_port = true;
            o.queue_pairs = Some(2);
            o.threads = Some(threads);
        }) {
            assert_eq!(end[..4], [Create(1), Create(1), Create(2), Create(2)]);
        }
    }
}

#[test]
fn every_queue_pair_joins_the_given_partition() {
    for end in calls("write-bw", |o| {
        o.pkey_index = Some(5);
        o.queue_pairs = Some(3);
    }) {
        assert_eq!(end.iter().filter(|&&call| call == Partition(5)).count(), 3);
    }
}

#[test]
fn buffers_are_paged_on_demand_only_if_asked() {
    for on_demand in [false, true] {
        for end in calls("write-bw", |o| o.on_demand = on_demand) {
            assert_eq!(end.contains(&RegisterOnDemand), on_demand);
        }
    }
}

#[test]
fn a_wait_sleeps_only_with_events() {
    for events in [false, true] {
        let [_, client] = calls("write-bw", |o| {
            o.rate_limit = Some(1000.0);
            o.rate_unit = RateUnit::Messages;
            o.events = events;
        });
        assert_eq!(client.contains(&Arm), events);
    }
}

#[test]
fn a_warm_up_adds_a_round_of_the_queue_unless_the_peer_counts_messages() {
    for (test, posts) in [("write-bw", 340), ("read-bw", 340), ("send-bw", 300)] {
        let [_, client] = calls(test, |o| {
            o.warm_up = true;
            o.tx_depth = Some(40);
        });
        assert_eq!(client, on_port_1(&[(Send(1), posts)]), "{test}");
    }
}
