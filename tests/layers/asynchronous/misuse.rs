//! Calls on the wrong thread or outside a loop fail with an error that names the fix.

use std::panic::catch_unwind;

use futures_util::FutureExt;
use ringloop::asynchronous::{AsyncReadExt, block_on, interval, spawn_local};
use ringloop::{ErrorKind, Refusal};

use super::*;

const EXPECTED_HINT: &str = "block_on or EventLoop::spawn";

#[test]
fn socket_error_outside_a_loop_names_block_on_and_spawn() {
    let error = Listener::bind(ANY_PORT).unwrap_err();
    assert!(error.kind() == ErrorKind::WrongThread && error.to_string().contains(EXPECTED_HINT));
    let listener = std::net::TcpListener::bind(ANY_PORT).unwrap();
    let error = Stream::connect(listener.local_addr().unwrap()).now_or_never().unwrap().unwrap_err();
    assert!(error.to_string().contains(EXPECTED_HINT));
}

#[test]
fn sleep_panic_outside_a_loop_names_block_on_and_spawn() {
    let panic = catch_unwind(|| sleep(TEST_TIMEOUT).now_or_never()).unwrap_err();
    assert!(panic.downcast_ref::<String>().unwrap().contains(EXPECTED_HINT));
}

#[test]
fn spawn_local_outside_a_loop_returns_the_future() {
    let rejected = spawn_local(async { 7 }).unwrap_err();
    assert_eq!(rejected.reason(), Refusal::NotOnLoop);
    assert_eq!(rejected.into_inner().now_or_never(), Some(7));
}

#[test]
fn block_on_does_not_nest() {
    let error = block_on(async { block_on(async {}) }).unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WrongThread);
}

#[test]
#[should_panic = "a period above zero"]
fn interval_panics_on_a_zero_period() {
    interval(Duration::ZERO);
}

on_both_backends!(
    fn a_failed_connect_names_the_address_and_the_cause(backend: Backend) {
        use ringloop::socket2::{Domain, Socket, Type};
        // Bound but not listening, so that the port stays reserved and refuses connections.
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&ANY_PORT.parse::<std::net::SocketAddr>().unwrap().into()).unwrap();
        let address = socket.local_addr().unwrap().as_socket().unwrap();
        run_on_loop(backend, async {
            let error = Stream::connect(address).await.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::ConnectionRefused);
            assert!(error.to_string().contains(&address.to_string()));
            assert_eq!(Stream::connect("no port").await.unwrap_err().kind(), io::ErrorKind::InvalidInput);
        });
    }

    fn socket_used_on_another_loop_returns_errors_and_closes_on_drop(backend: Backend) {
        let other_loop = build_loop(backend);
        run_on_loop(backend, async {
            let (mut stream, mut peer) = connect_pair().await;
            let mut listener = Listener::bind(ANY_PORT).unwrap();
            stream.write_all(b"written on its loop").await.unwrap();
            let errors = other_loop.spawn(async move {
                // These occupy the same slot indices on this loop as `stream` does on its own loop.
                let _same_slots = connect_pair().await;
                [
                    stream.read(&mut [0]).await.unwrap_err(),
                    stream.write(b"x").await.unwrap_err(),
                    stream.flush().await.unwrap_err(),
                    stream.shutdown().await.unwrap_err(),
                    stream.stopping().await.unwrap_err(),
                    stream.peer_addr().unwrap_err(),
                    listener.accept().await.unwrap_err(),
                ]
            });
            for error in errors.unwrap().await.unwrap() {
                assert!(error.to_string().contains("used on another thread"), "{error}");
            }
            let mut received = String::new();
            peer.read_to_string(&mut received).await.unwrap();
            assert_eq!(received, "written on its loop");
        });
    }

    fn write_fails_after_the_loop_has_shut_down(backend: Backend) {
        let (mut stream, _peer) = run_on_loop(backend, connect_pair());
        let error = stream.write(b"x").now_or_never().unwrap().unwrap_err();
        assert_eq!(error.to_string(), "the loop has shut down");
    }
);
