//! Streams on `soft`, or on the device that `PINWISE_TEST_DEVICE` names.

mod bytes;
mod endings;
mod harness;
mod peers;
mod profiles;
