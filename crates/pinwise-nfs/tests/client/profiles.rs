//! The NFS client with the restrictions that cards have.

use pinwise_testing::restricted::rerun_with_each;

#[test]
fn it_works_with_each_restriction() {
    let tests = ["transfers::short_reads_and_writes_are_completed"];
    rerun_with_each(&tests, &[]);
}
