//! The gateway with the restrictions that cards have.

use pinwise_testing::restricted::rerun_with_each;

#[test]
fn it_works_with_each_restriction() {
    let tests = ["chunks_become_plain_records_and_back"];
    rerun_with_each(&tests, &[]);
}
