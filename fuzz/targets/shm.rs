//! An `shm` engine against a peer that scribbles on its ring.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    pinwise_iwarp::fuzzing::shm_name(bytes);
    pinwise_testing::shm::scribble(bytes, false);
});
