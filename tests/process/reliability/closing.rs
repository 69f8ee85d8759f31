//! A close delivers the written bytes, honours its timeouts, and frees the port.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener};
use std::sync::mpsc;
use std::time::Duration;

use ringloop::{Conn, Handler, IdleKind, Options};

use super::fixtures::*;
use crate::support::*;

const SHORT_TIMEOUT: Duration = Duration::from_millis(50);

/// Replies to any input with more bytes than the socket buffers hold.
fn make_large_replier() -> impl Handler {
    on_data(|conn, _| _ = conn.write(&vec![1; 16 * MIB]))
}

fn request_and_half_close(address: SocketAddr) -> std::net::TcpStream {
    let mut client = connect(address);
    client.write_all(b"?").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    client
}

on_both_backends!(
    fn a_large_reply_is_delivered_after_a_close_with_unread_input(backend: Backend) {
        let group = build_group(backend, 1);
        let reply_and_close = || {
            on_data(|conn, _| {
                conn.write(&random_bytes(1, 8 * MIB));
                conn.close();
            })
        };
        let client = &connect(group.listen(ANY_PORT, reply_and_close).unwrap().local_addr());
        let mut client = client;
        let mut reply = Vec::new();
        // The client writes after every read, so there is new input whenever the server closes.
        loop {
            client.write_all(&[0; KIB]).unwrap();
            if client.take(32 * KIB as u64).read_to_end(&mut reply).unwrap() == 0 {
                break;
            }
        }
        assert!(reply == random_bytes(1, 8 * MIB));
    }

    fn the_kernel_never_sends_from_memory_that_the_writer_has_reused(backend: Backend) {
        let group = build_group(backend, 1);
        let (overwritten_tx, overwritten_rx) = mpsc::channel();
        let factory = move || {
            let overwritten_tx = overwritten_tx.clone();
            on_data(move |conn, _| {
                let mut reply = random_bytes(2, 8 * MIB);
                conn.write(&reply);
                conn.close();
                reply.fill(0xDD);
                overwritten_tx.send(reply).unwrap();
            })
        };
        let client = request_and_half_close(group.listen(ANY_PORT, factory).unwrap().local_addr());
        receive_event(&overwritten_rx);
        assert!(read_to_end(client) == random_bytes(2, 8 * MIB));
    }

    fn a_close_in_on_idle_takes_effect_without_further_io(backend: Backend) {
        struct CloseOnIdle(fn(&mut Conn<'_>));

        impl Handler for CloseOnIdle {
            fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
                data.len()
            }

            fn on_idle(&mut self, conn: &mut Conn<'_>, _: ringloop::Idle) {
                self.0(conn);
            }
        }

        let group = build_group(backend, 1);
        let read_after_idle = |close_action| {
            let options = Options::new().idle(IdleKind::Read, SHORT_TIMEOUT).close_timeout(LONG_TIMEOUT);
            let server = group.listen_with(ANY_PORT, options, move || CloseOnIdle(close_action)).unwrap();
            connect(server.local_addr()).read_to_end(&mut Vec::new()).map_err(|error| error.kind())
        };
        assert_eq!(read_after_idle(|conn| conn.close()), Ok(0));
        assert_eq!(read_after_idle(|conn| conn.abort()), Err(ErrorKind::ConnectionReset));
    }

    fn shutdown_does_not_wait_for_a_connect_that_hangs(backend: Backend) {
        // The kernel drops a SYN when the listen backlog is full.
        let listener = bind_std_listener(0);
        let address = listener.local_addr().unwrap();
        let _queued = connect(address);
        let event_loop = build_loop(backend);
        let start_connect =
            || event_loop.connect_with(address, Options::new().connect_timeout(LONG_TIMEOUT), Echo).unwrap();
        let idle_conn = start_connect();
        let writing_conn = start_connect();
        writing_conn.write(b"waiting to go");
        wait_until("both connects have started", || event_loop.metrics().connections == 2);
        event_loop.shutdown_gracefully(Duration::ZERO, SHORT_TIMEOUT).unwrap();
        assert!(event_loop.await_termination(TEST_TIMEOUT / 6).unwrap());
        assert!(idle_conn.wait_connected().is_err() && writing_conn.wait_connected().is_err());
    }

    fn the_shutdown_timeout_resets_a_peer_that_never_reads(backend: Backend) {
        let event_loop = build_loop(backend);
        let options = Options::new().close_timeout(LONG_TIMEOUT);
        let mut client =
            connect(event_loop.listen_with(ANY_PORT, options, make_large_replier).unwrap().local_addr());
        client.write_all(b"?").unwrap();
        wait_until("the reply is in the send queue", || event_loop.metrics().queued_output > 0);
        event_loop.shutdown_gracefully(Duration::ZERO, SHORT_TIMEOUT).unwrap();
        assert!(event_loop.await_termination(TEST_TIMEOUT / 6).unwrap());
        assert_eq!(client.read_to_end(&mut Vec::new()).unwrap_err().kind(), ErrorKind::ConnectionReset);
    }

    /// io_uring completes any poll, even one for writability, once the peer's FIN has arrived.
    fn a_half_closed_peer_that_is_slow_to_read_causes_no_spin(backend: Backend) {
        let event_loop = build_loop(backend);
        let client =
            request_and_half_close(event_loop.listen(ANY_PORT, make_large_replier).unwrap().local_addr());
        wait_until("the reply is in the send queue", || event_loop.metrics().queued_output > 0);
        assert_no_spin(&event_loop);
        assert_eq!(read_to_end(client).len(), 16 * MIB);
    }

    fn a_half_closed_peer_that_never_reads_times_out(backend: Backend) {
        for options in
            [Options::new().write_timeout(SHORT_TIMEOUT), Options::new().close_timeout(SHORT_TIMEOUT)]
        {
            let event_loop = build_loop(backend);
            let reply_and_close = || {
                on_data(|conn, _| {
                    conn.write(&vec![1; 16 * MIB]);
                    conn.close();
                })
            };
            let server = event_loop.listen_with(ANY_PORT, options, reply_and_close).unwrap();
            let _client = request_and_half_close(server.local_addr());
            let timed_out = |(reason, count): (&str, u64)| reason.ends_with("_timeout") && count == 1;
            wait_until("the connection times out", || {
                event_loop.metrics().closed_connections().any(timed_out)
            });
        }
    }

    fn a_reply_written_before_a_close_never_reaches_the_next_client(backend: Backend) {
        let mut stepped = SteppedLoop::new(backend, DEFAULT_RING_BUFFERS);
        let echo_and_close = || {
            on_data(|conn, data| {
                conn.write(data);
                conn.close();
            })
        };
        let address = stepped.listen(ANY_PORT, echo_and_close).unwrap().local_addr();
        let mut old_client = connect(address);
        for number in 0..100u64 {
            // One turn sees a request, its EOF and a new client, which reuses the slot and the descriptor.
            old_client.write_all(&number.to_le_bytes()).unwrap();
            old_client.shutdown(Shutdown::Write).unwrap();
            let new_client = connect(address);
            stepped.turn_until("the reply is readable", |_| is_readable(&old_client));
            assert_eq!(read_to_end(old_client), number.to_le_bytes());
            assert!(!is_readable(&new_client));
            old_client = new_client;
        }
    }

    fn the_port_is_free_as_soon_as_a_listener_is_closed_or_its_loop_dropped(backend: Backend) {
        // Run in a child, because a process that another test spawns holds this process's sockets until its
        // exec.
        run_in_child(|| {
            let mut address = make_private_address();
            for round in 0..100 {
                let event_loop = build_loop(backend);
                let server = event_loop.listen(address, || Echo).unwrap();
                address = server.local_addr();
                assert_echoes(connect(address), b"armed");
                if round % 2 == 0 {
                    server.close()
                } else {
                    drop(event_loop)
                }
                TcpListener::bind(address).unwrap();
            }
        });
    }
);
