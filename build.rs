//! Stops a build for another system with one line, before it can fail in a hundred places.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system != "linux") {
        println!("cargo::error=ringloop runs only on Linux");
    }
}
