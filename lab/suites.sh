# shellcheck shell=bash
# What the conformance scenarios share.

# run_suites DEVICE: in a guest, runs the library's integration tests, the self-test and the conformance suite.
run_suites() {
    export PINWISE_TEST_DEVICE=$1 PINWISE_REQUIRE_TESTS=1
    export PINWISE_TEST_ADDRESS=$LAB_ADDRESS PINWISE_TEST_ADDRESS6=$LAB_ADDRESS6
    export RUST_BACKTRACE=0 # each takes 20 s under emulation
    local failed=()
    # One at a time, since the device's own work needs the other processor.
    library --test-threads=1 2>&1 | tee library.txt || failed+=(library)
    sed -n 's/^skipped //p' library.txt | LC_ALL=C sort |
        diff "$LAB_DIR/library-skips/$1.txt" - || failed+=("the library's pinned skips")

    pinwise doctor --self-test --timeout 120 || failed+=(self-test)

    # Last, because it takes the link down.
    PINWISE_TEST_LINK=eth0 conformance | tee conformance.txt || failed+=(conformance)
    [ ${#failed[@]} = 0 ] || fail "on $1: ${failed[*]}"
    assert_contains conformance.txt 'the_skips_are_the_pinned_ones +\.\.\. ok'
    assert_contains conformance.txt 'every_engine_hears_of_the_link +\.\.\. ok'
}
