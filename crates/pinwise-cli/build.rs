//! Links GCC's unwinder into the program, as `-static-libgcc` does. To load and start `libgcc_s.so` takes a
//! tenth of a short command's time.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|library| library == "gnu") {
        println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    }
}
