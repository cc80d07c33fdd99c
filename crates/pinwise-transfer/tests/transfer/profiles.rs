//! Transfers with the restrictions that cards have.

use pinwise_testing::restricted::rerun_with_each;

#[test]
fn it_works_with_each_restriction() {
    let tests = ["bytes::the_two_sides_may_be_cut_differently", "bytes::both_ends_work_as_futures"];
    rerun_with_each(&tests, &[]);
}
