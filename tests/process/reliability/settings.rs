//! An invalid setting gives an error that names it, and leaks no resource.

use std::io;

use ringloop::{ErrorKind, EventLoopGroup};

use super::fixtures::bind_std_listener;
use super::process::ResourceSnapshot;
use crate::support::*;

on_both_backends!(
    fn invalid_input_is_named_in_the_error_and_leaks_no_thread_or_descriptor(backend: Backend) {
        run_in_child(|| {
            let listener = bind_std_listener(1);
            let used_address = listener.local_addr().unwrap().to_string();
            let before = ResourceSnapshot::capture();
            let builder = || EventLoopGroup::builder().backend(backend).loops(2);
            let listen = |address: &str| builder().build().unwrap().listen(address, || Echo).unwrap_err();
            let invalid = [
                (builder().io_ratio(0).build().unwrap_err(), "ratio 0"),
                (builder().io_ratio(101).build().unwrap_err(), "ratio 101"),
                (builder().io_ratio(306).build().unwrap_err(), "ratio 306"),
                (builder().loops(0).build().unwrap_err(), "0 loops"),
                (builder().ring_buffers(3).build().unwrap_err(), "ring_buffers (3)"),
                (listen(""), "\"\""),
                (listen("7000"), "7000"),
                (listen("127.0.0.1"), "127.0.0.1"),
                (listen("127.0.0.1:65536"), "127.0.0.1:65536"),
            ];
            for (error, value) in invalid {
                assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
                assert!(error.to_string().contains(value), "{error} does not name {value}");
            }
            let in_use = listen(&used_address);
            assert_eq!(in_use.kind(), ErrorKind::Io(io::ErrorKind::AddrInUse));
            assert!(in_use.to_string().contains(&used_address), "{in_use}");
            before.assert_restored();
        });
    }
);
