//! RTRS on `soft`: the client against the server, and the server against a client made of bytes.

mod cards;
mod clients;
mod fairness;
mod profiles;
mod raw;
mod rig;
mod untrusted;
mod workers;
