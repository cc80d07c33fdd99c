//! Engines on `soft`, or on the device that `PINWISE_TEST_DEVICE` names. Those with a relay are always on
//! `soft`.

mod bytes;
mod cards;
mod endings;
mod gpu;
mod pair;
mod peers;
mod profiles;
mod rails;
mod refusals;
mod relay;
mod shortcut;
mod ticketless;
