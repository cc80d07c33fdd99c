//! RPC with the restrictions that cards have.

use pinwise_testing::restricted::rerun_with_each;

#[test]
fn it_works_with_each_restriction() {
    let tests = [
        "chunks::many_segments_of_odd_lengths_are_gathered_and_scattered",
        "chunks::a_key_is_invalidated_only_where_that_is_safe",
        "bad_servers::a_chunk_is_closed_once_its_call_is_answered",
        "recovery::calls_are_sent_again_to_a_restarted_server",
    ];
    rerun_with_each(&tests, &[]);
}
