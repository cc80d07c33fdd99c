//! Streams with the restrictions that cards have.

use pinwise_testing::restricted::rerun_with_each;

#[test]
fn it_works_with_each_restriction() {
    let tests = [
        "bytes::either_end_may_speak_first_at_the_edges_of_each_size",
        "endings::one_half_ends_and_the_other_goes_on",
    ];
    rerun_with_each(&tests, &[]);
}
