//! RDS with the restrictions that cards have.

use pinwise_rds::{Node, NodeConfig};
use pinwise_testing::restricted::{Profile, rerun_with_each};

#[test]
fn it_works_with_each_restriction() {
    let tests = [
        "datagrams::ports_share_a_connection_and_each_type_of_service_has_its_own",
        "rdma::a_region_is_read_and_written_from_another_node_and_from_its_own",
    ];
    rerun_with_each(&tests, &[Profile::OneSegment]);
}

#[test]
fn what_a_card_lacks_is_named_at_the_start() {
    let error = Node::start(Profile::OneSegment.device(), NodeConfig::new()).map(drop).unwrap_err();
    assert!(error.to_string().contains("needs two segments"), "{error}");
}
