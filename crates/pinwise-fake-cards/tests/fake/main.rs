//! Tests of the fake itself. The conformance suite, which `run-suites` runs on it, has the requests
//! that a peer must refuse. Here are the mistakes that pinwise never makes.

mod end;
mod opening;
mod processes;
mod strictness;
