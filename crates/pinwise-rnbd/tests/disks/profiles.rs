//! Disks with the restrictions that cards have.

use pinwise_testing::restricted::{Profile, rerun_with_each};

#[test]
fn it_works_with_each_restriction() {
    let tests = ["copies::a_file_goes_there_and_comes_back_private"];
    rerun_with_each(&tests, &[Profile::OneSegment]);
}
