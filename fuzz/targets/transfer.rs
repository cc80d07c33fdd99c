//! The transfer engine's wire and tickets, and its rules in virtual time.

#![no_main]

use pinwise_transfer::fuzzing;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((choice, rest)) = bytes.split_first() else { return };
    match choice % 4 {
        0 => fuzzing::wire(rest),
        1 => fuzzing::hostile_initiators(rest),
        2 => fuzzing::hostile_owner(rest),
        _ => fuzzing::schedule(rest),
    }
});
