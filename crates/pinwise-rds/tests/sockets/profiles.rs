//! RDS with the restrictions that cards have.

use pinwise_rds::{Node, NodeConfig};
use pinwise_testing::restricted::{Profile, rerun_with_each};

#[test]
fn it_works_with_each_restriction() {
    let tests = [
        "datagrams::every_size_arrives_whole_with_credits_at_neither_end_one_or_both",
        "rdma::a_region_is_read_and_written_from_another_node_and_from_its_own",
    ];
    rerun_with_each(&tests, &[Profile::OneSegment]);
}

#[test]
fn what_a_card_lacks_is_named_at_the_start() {
    let error = Node::start(Profile::OneSegment.device(), NodeConfig::new()).map(drop).unwrap_err();
    assert!(error.to_string().contains("needs two segments"), "{error}");
}
