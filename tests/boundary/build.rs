//! Sets `ringloop_boundary` for this package only, which excludes each extension's `methods.rs`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(ringloop_boundary)");
    println!("cargo::rustc-cfg=ringloop_boundary");
}
