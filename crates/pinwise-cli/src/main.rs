//! The `pinwise` program.

fn main() {}
