//! Compiles `pinwise-fake-preload`, which the crate embeds. Cargo cannot make a shared library a
//! dependency, and a test of any crate must find it without a step of its own.

use std::{env, path::Path, process::Command};

fn main() {
    let variable = |name| env::var(name).expect("cargo sets it");
    let source = Path::new("../pinwise-fake-preload/src");
    println!("cargo::rerun-if-changed={}", source.display());

    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["--edition=2024", "--crate-type=cdylib", "--crate-name=fake_preload"]);
    rustc.args(["-Copt-level=2", "-Cpanic=abort", "-Cstrip=debuginfo"]);
    rustc.args(["--target", &variable("TARGET"), "--out-dir", &variable("OUT_DIR")]);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    let status = rustc.arg(source.join("lib.rs")).status().expect("rustc starts");
    assert!(status.success(), "the preloaded library does not compile");
}
