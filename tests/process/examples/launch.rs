//! Finds, starts and stops the examples.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{Seek, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use ringloop::Backend;
use rustix::process::Signal;

use crate::support::{ANY_PORT, Child};

static EXECUTABLES: LazyLock<HashMap<String, PathBuf>> = LazyLock::new(build_examples);

/// Returns each example's executable by name. Under `cargo test` they are up to date already.
fn build_examples() -> HashMap<String, PathBuf> {
    let features = [
        ("io-uring", cfg!(feature = "io-uring")),
        ("async", cfg!(feature = "async")),
        ("hyper", cfg!(feature = "hyper")),
        ("test-util", cfg!(feature = "test-util")),
        ("tls", cfg!(feature = "tls")),
        ("websocket", cfg!(feature = "websocket")),
        ("cli", cfg!(feature = "cli")),
    ];
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR")).stderr(Stdio::inherit());
    cargo.args(["build", "--quiet", "--examples", "--no-default-features", "--message-format=json"]);
    cargo.args(["--profile", if cfg!(debug_assertions) { "test" } else { "release" }]);
    for (feature, is_enabled) in features {
        if is_enabled {
            cargo.args(["--features", feature]);
        }
    }
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{cargo:?} failed");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let executables = messages.map(Result::unwrap).filter_map(|message| {
        Some((message["target"]["name"].as_str()?.to_owned(), message["executable"].as_str()?.into()))
    });
    executables.collect()
}

pub fn get_example_path(name: &str) -> PathBuf {
    EXECUTABLES.get(name).unwrap_or_else(|| panic!("Cargo built no example named {name}")).clone()
}

/// A command that does not inherit the `RINGLOOP_*` and `RUST_LOG` variables.
pub fn create_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    // `error` suppresses stall warnings, which a debug build logs often on a loaded machine.
    command.env_remove("RINGLOOP_BACKEND").env_remove("RINGLOOP_WAIT").env("RUST_LOG", "error");
    command
}

pub fn example_command(name: &str) -> Command {
    create_command(get_example_path(name))
}

/// Parses the address and the backend from the server's `listening on` line.
#[track_caller]
pub fn read_ready_line(server: &Child) -> (SocketAddr, String) {
    let line = server.wait_for_line("listening on ");
    let (address, backend) = line.split_once(" with ").unwrap();
    (address.parse().unwrap(), backend.to_owned())
}

/// Starts an example on an ephemeral port, and asserts that it reports `backend`.
#[track_caller]
pub fn start_example(name: &str, backend: Backend, arguments: &[&str]) -> (Child, SocketAddr) {
    let backend = backend.to_string();
    let server =
        Child::spawn(example_command(name).arg(ANY_PORT).args(arguments).env("RINGLOOP_BACKEND", &backend));
    let (address, actual_backend) = read_ready_line(&server);
    assert_eq!(actual_backend, backend, "{name}");
    (server, address)
}

#[track_caller]
pub fn assert_exits_on_signal(mut server: Child, signal: Signal) {
    server.signal(signal);
    assert_eq!(server.exit_status().code(), Some(0));
}

/// Standard input for a client program. Unlike a pipe, it needs no thread to fill it.
pub fn create_stdin_file(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).and(file.rewind()).unwrap();
    file
}
