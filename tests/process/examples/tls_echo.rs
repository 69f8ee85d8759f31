//! `tls_echo` with a client that shares no code with it.

use std::fs;
use std::process::Command;

use rustix::process::Signal;

use super::launch::*;
use crate::support::*;

on_both_backends!(
    fn openssl_verifies_the_server_and_gets_its_line_back_over_either_version(backend: Backend) {
        if !is_installed("openssl") {
            return;
        }
        let directory = tempfile::tempdir().unwrap();
        let [chain, key] = ["chain", "key"].map(|name| format!("{}/{name}.pem", directory.path().display()));
        let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        fs::write(&chain, identity.cert.pem()).unwrap();
        fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
        for version in ["-tls1_2", "-tls1_3"] {
            let (server, address) = start_example("tls_echo", backend, &[&chain, &key]);
            let mut openssl = Command::new("openssl");
            openssl.args(["s_client", "-quiet", version, "-connect", &address.to_string()]);
            openssl.args([
                "-servername",
                "localhost",
                "-verify_quiet",
                "-verify_return_error",
                "-CAfile",
                &chain,
            ]);
            let mut client = Child::spawn_with_input(&mut openssl, create_stdin_file(b"hello over TLS\n"));
            assert_eq!(client.wait_for_line(""), "hello over TLS");
            assert_exits_on_signal(server, Signal::TERM);
            // OpenSSL fails if the stream ends without `close_notify`.
            assert!(client.exit_status().success());
        }
    }
);
