//! Compiles the guard's library, which the binary carries inside it.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src/guard");
    let variable = |name: &str| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let library = Path::new(&variable("OUT_DIR")).join("guard.so");
    if !["x86_64", "aarch64"].contains(&variable("CARGO_CFG_TARGET_ARCH").as_str()) {
        return std::fs::write(library, []).expect("cannot write to OUT_DIR");
    }
    // Under `cargo clippy` the wrapper is clippy, which so checks this crate too.
    let compiler =
        ["RUSTC_WORKSPACE_WRAPPER", "RUSTC"].map(env::var_os).into_iter().flatten().filter(|it| !it.is_empty());
    let words: Vec<_> = compiler.collect();
    let mut rustc = Command::new(&words[0]);
    rustc.args(&words[1..]).args(["src/guard/library/lib.rs", "--edition=2024", "--crate-type=cdylib"]);
    rustc.args(["--crate-name=gpurun_guard", "--target", &variable("TARGET"), "-o"]).arg(&library);
    rustc.args(["-Copt-level=2", "-Clto", "-Cpanic=abort", "-Cstrip=symbols"]);
    // It names no version of libc, since it is also loaded where libc is older, and it is never unloaded.
    rustc.args(["-Clink-arg=-nostdlib", "-Clink-arg=-Wl,-z,nodelete"]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    assert!(rustc.status().expect("cannot run rustc").success(), "cannot compile the guard's library");
}
