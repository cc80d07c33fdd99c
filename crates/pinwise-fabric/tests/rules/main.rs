//! The rules and their output, on made-up fabrics.

mod by_hand;
#[path = "../../examples/simulate/model.rs"]
mod model;
mod output;
mod simulated;
