//! Tests of the fake itself.

mod opening;
