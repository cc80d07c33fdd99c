//! Joins the Rust blocks of the tutorial into the source of the `hello-rdma` binary.

use std::{env, fs, path::Path};

const PAGE: &str = "../../docs/tutorial.md";

fn main() {
    println!("cargo::rerun-if-changed={PAGE}");
    let page = fs::read_to_string(PAGE).unwrap();
    let blocks = page.split("```rust\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let source = Path::new(&env::var_os("OUT_DIR").unwrap()).join("tutorial.rs");
    fs::write(source, String::from_iter(blocks)).unwrap();
}
