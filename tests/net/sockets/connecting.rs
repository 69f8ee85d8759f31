//! Outbound connections, and adoption of an existing stream.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use ringloop::socket2::Socket;
use ringloop::{CloseReason, Conn, ErrorKind, Handler, local};

use super::manual_loop::*;

/// A listener whose backlog is full, so that the kernel drops each SYN to it.
struct FullListener {
    address: SocketAddr,
    sockets: (Socket, Vec<TcpStream>),
}

impl FullListener {
    fn new() -> Self {
        let (listener, address) = reserve_refusing_port();
        listener.listen(1).unwrap();
        Self { address, sockets: (listener, fill_listen_backlog(address, 100)) }
    }
}

#[track_caller]
fn expect_connect_error(manual: &ManualLoop, recorder: &RecordingHandler) -> io::Error {
    let reason = manual.run_until_closed(recorder);
    assert_eq!(recorder.events(), [Closed("connect_failed")]);
    let CloseReason::ConnectFailed(error) = reason else { unreachable!() };
    error
}

on_both_backends!(
    fn addresses_are_unavailable_until_the_connection_opens(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let (listener, address) = bind_loopback_listener();
        let (sender, receiver) = mpsc::channel();
        let recorder = RecordingHandler::new().on(Open, move |conn| {
            sender.send((conn.local_addr().unwrap(), conn.peer_addr().unwrap())).unwrap();
        });
        let id = local::connect(address, recorder.clone()).unwrap();
        let early_addresses = id.with(|conn| [conn.local_addr(), conn.peer_addr()]).unwrap();
        assert_eq!(
            early_addresses.map(|address| address.unwrap_err().kind()),
            [io::ErrorKind::NotConnected; 2]
        );
        manual.run_until_event(&recorder, Open);
        assert_eq!((recorder.id(), receive_event(&receiver)), (id, (listener.accept().unwrap().1, address)));
    }

    fn writes_and_a_half_close_made_before_the_connect_wait_for_it(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let data = random_bytes(1, MIB);
        let server = manual.listen(ANY_PORT, || Echo).unwrap();
        let id = local::connect(server.local_addr(), recorder.clone()).unwrap();
        id.with(|conn| {
            assert!(conn.write(&data));
            conn.flush();
            assert!(conn.shutdown_write());
        });
        manual.run_until_closed(&recorder);
        assert_eq!(recorder.events(), [Open, Data, Eof, Closed("peer")]);
        assert!(recorder.consumed() == data);
    }

    fn a_write_and_a_close_made_before_the_connect_are_delivered(backend: Backend) {
        let event_loop = build_loop(backend);
        let (listener, address) = bind_loopback_listener();
        let handle = event_loop.connect(address, RecordingHandler::new()).unwrap();
        handle.write(b"fire and forget");
        handle.close();
        assert_eq!(read_to_end(listener.accept().unwrap().0), b"fire and forget");
    }

    fn a_pause_before_the_connect_still_applies_once_it_is_open(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let (listener, address) = bind_loopback_listener();
        local::connect(address, recorder.clone()).unwrap().with(|conn| conn.pause_reading());
        manual.run_until_event(&recorder, Open);
        listener.accept().unwrap().0.write_all(b"greeting").unwrap();
        manual.run_until_idle();
        assert_eq!(recorder.events(), [Open]);
        recorder.with(|conn| conn.resume_reading());
        manual.run_until_consumed(&recorder, b"greeting");
    }

    fn closing_in_on_open_reports_open_and_then_close(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let (_listener, address) = bind_loopback_listener();
        let recorder = RecordingHandler::new().on(Open, |conn| conn.close());
        local::connect(address, recorder.clone()).unwrap();
        manual.run_until_closed(&recorder);
        assert_eq!(recorder.events(), [Open, Closed("local")]);
    }

    fn connection_refused_is_reported_to_the_handler_and_the_caller_with_the_address(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let (_port, address) = reserve_refusing_port();
        let handle = manual.connect(address, recorder.clone()).unwrap();
        assert!(handle.write(b"never sent"));
        let wait_error = manual.with_peer(|| handle.wait_connected()).unwrap_err();
        let error = expect_connect_error(&manual, &recorder);
        assert_eq!(error.kind(), io::ErrorKind::ConnectionRefused);
        assert!(error.to_string().starts_with(&format!("cannot connect to {address}: ")), "{error}");
        assert_eq!(
            (wait_error.kind(), wait_error.to_string()),
            (ErrorKind::Io(error.kind()), error.to_string())
        );
        assert!(!handle.write(b"refused"));
    }

    fn an_unanswered_connect_times_out_and_never_early(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let peer = FullListener::new();
        let timeout = Duration::from_millis(80);
        let start_time = Instant::now();
        local::connect_with(peer.address, Options::new().connect_timeout(timeout), recorder.clone()).unwrap();
        assert_eq!(expect_connect_error(&manual, &recorder).kind(), io::ErrorKind::TimedOut);
        assert!(start_time.elapsed() >= timeout);
    }

    fn the_connect_timer_is_cancelled_once_connected(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let (_listener, address) = bind_loopback_listener();
        local::connect(address, recorder.clone()).unwrap();
        manual.run_until_event(&recorder, Open);
        manual.run_until_idle();
        assert_eq!(manual.metrics().pending_timers, 0);
    }

    fn a_connect_without_a_timeout_waits_until_it_is_cancelled(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let peer = FullListener::new();
        let start_connect = |recorder: &RecordingHandler| {
            manual
                .connect_with(peer.address, Options::new().connect_timeout(Duration::ZERO), recorder.clone())
                .unwrap()
        };
        let recorders = [RecordingHandler::new(), RecordingHandler::new()];
        let [aborted, closed] = recorders.each_ref().map(start_connect);
        manual.run_until_idle();
        assert_eq!(recorders.each_ref().map(RecordingHandler::events), [[], []]);

        aborted.abort();
        closed.close();
        manual.run_until_idle();
        assert_eq!(
            recorders.each_ref().map(RecordingHandler::events),
            [[Closed("aborted")], [Closed("local")]]
        );
        assert!(aborted.wait_connected().is_err());
        assert_eq!((manual.metrics().connections, manual.metrics().pending_timers), (0, 0));
    }

    fn a_lookup_does_not_wait_for_the_blocking_pool_and_can_be_cancelled_meanwhile(backend: Backend) {
        let manual = ManualLoop::from_builder(loop_builder(backend).blocking_pool(1, 10));
        let (listener, address) = bind_loopback_listener();
        let (release, released) = mpsc::channel();
        local::spawn_blocking(move || receive_event(&released), drop).unwrap();
        let connected = RecordingHandler::new();
        let cancelled = RecordingHandler::new();
        local::connect(("localhost", address.port()), cancelled.clone()).unwrap().with(|conn| conn.abort());
        local::connect(format!(" LocalHost:{}\n", address.port()), connected.clone()).unwrap();
        manual.run_until_event(&connected, Open);
        assert_eq!(cancelled.events(), [Closed("aborted")]);
        release.send(()).unwrap();
        assert_eq!(listener.accept().unwrap().1, connected.with(|conn| conn.local_addr().unwrap()));
    }

    fn the_connect_timeout_covers_the_lookup(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let unresponsive = FullListener::new();
        let options = Options::new().connect_timeout(Duration::from_nanos(1));
        local::connect_with(("localhost", unresponsive.address.port()), options, recorder.clone()).unwrap();
        // The loop has not run yet, so it cannot have received the lookup's result.
        assert_eq!(manual.metrics().pending_timers, 1);
        assert_eq!(expect_connect_error(&manual, &recorder).kind(), io::ErrorKind::TimedOut);
    }

    fn addresses_are_tried_in_order_after_a_refused_and_an_unanswered_connect(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let (_port, refusing) = reserve_refusing_port();
        let unresponsive = FullListener::new();
        let (listener, address) = bind_loopback_listener();
        let options = Options::new().connect_timeout(Duration::from_secs(2));
        let id = local::connect_with(
            vec![refusing, unresponsive.address, address, refusing],
            options,
            recorder.clone(),
        );
        id.unwrap().write(b"third time");
        manual.run_until_event(&recorder, Open);
        assert_eq!(manual.with_peer(|| read_exactly(listener.accept().unwrap().0, 10)), b"third time");
    }

    fn the_next_address_is_tried_after_250_ms_without_a_response(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let unresponsive = FullListener::new();
        let (_listener, address) = bind_loopback_listener();
        let start_time = Instant::now();
        // With no `connect_timeout`, the first attempt would last two minutes.
        let options = Options::new().connect_timeout(Duration::ZERO);
        local::connect_with(vec![unresponsive.address, address], options, recorder.clone()).unwrap();
        manual.run_until_event(&recorder, Open);
        assert!(start_time.elapsed() >= Duration::from_millis(250));
        assert_eq!(recorder.with(|conn| conn.peer_addr()).unwrap(), address);
        manual.run_until_idle();
        assert_eq!((manual.metrics().connections, manual.metrics().pending_timers), (1, 0));
    }

    fn a_slow_first_address_still_connects_if_the_next_fails(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let slow = FullListener::new();
        let (_port, refusing) = reserve_refusing_port();
        local::connect(vec![slow.address, refusing], recorder.clone()).unwrap();
        manual.run_for(Duration::from_millis(300));
        slow.sockets.0.listen(100).unwrap();
        manual.run_until_event(&recorder, Open);
    }

    fn a_lookup_failure_is_reported_to_the_handler(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        // The NUL fails the lookup before any resolver is queried.
        local::connect("local\0host:7000", recorder.clone()).unwrap();
        let error = expect_connect_error(&manual, &recorder).to_string();
        assert!(error.starts_with("cannot connect to local\\0host:7000: "), "{error}");
    }

    fn malformed_addresses_are_rejected_immediately_with_the_expected_format(backend: Backend) {
        let manual = ManualLoop::new(backend);
        for text in
            ["", "localhost", "7000", ":7000", "localhost:", "localhost:http", "127.0.0.1:65536", "[::1]"]
        {
            for error in [manual.connect(text, Echo).unwrap_err(), manual.listen(text, || Echo).unwrap_err()]
            {
                assert_eq!(error.kind(), ErrorKind::InvalidInput);
                assert!(
                    error.to_string().starts_with(&format!("{text:?} is not an address: write HOST:PORT"))
                );
            }
        }
    }

    fn a_socket_hook_that_fails_or_panics_fails_the_connect(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let (_listener, address) = bind_loopback_listener();
        for options in [
            Options::new().configure_socket(|_| Err(io::Error::other("no such device"))),
            Options::new().configure_socket(|_| panic!("no such device")),
        ] {
            let recorder = RecordingHandler::new();
            local::connect_with(address, options, recorder.clone()).unwrap();
            assert!(expect_connect_error(&manual, &recorder).to_string().ends_with("no such device"));
        }
    }

    fn an_adopted_stream_keeps_its_unread_input(backend: Backend) {
        let event_loop = build_loop(backend);
        let (listener, address) = bind_loopback_listener();
        let mut client = connect(address);
        client.write_all(b"before, ").unwrap();
        event_loop.connect(listener.accept().unwrap().0, Echo).unwrap().wait_connected().unwrap();
        assert_eq!(exchange(&client, b"after"), b"before, after");
    }

    fn adopting_a_socket_that_is_not_connected_fails(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        local::connect(bind_loopback_listener().0, recorder.clone()).unwrap();
        assert_eq!(expect_connect_error(&manual, &recorder).kind(), io::ErrorKind::NotConnected);
    }
);

#[test]
fn a_local_connect_needs_a_loop() {
    let (_listener, address) = bind_loopback_listener();
    assert_eq!(local::connect(address, Echo).unwrap_err().kind(), ErrorKind::WrongThread);
}

on_both_backends!(
    fn a_handler_can_connect_during_a_graceful_shutdown(backend: Backend) {
        /// In `on_shutdown`, opens a connection to this address and writes to it.
        struct ReportsShutdown(SocketAddr);

        impl Handler for ReportsShutdown {
            fn on_open(&mut self, conn: &mut Conn<'_>) {
                conn.write(b"goodbye");
            }

            fn on_data(&mut self, _: &mut Conn<'_>, data: &[u8]) -> usize {
                data.len()
            }

            fn on_shutdown(&mut self, conn: &mut Conn<'_>) {
                if conn.peer_addr().unwrap() != self.0 {
                    local::connect(self.0, Self(self.0)).unwrap();
                }
                conn.finish();
            }
        }

        let event_loop = build_loop(backend);
        let upstream = TcpListener::bind(ANY_PORT).unwrap();
        let address = upstream.local_addr().unwrap();
        let client =
            connect(event_loop.listen(ANY_PORT, move || ReportsShutdown(address)).unwrap().local_addr());
        assert_eq!(read_exactly(&client, 7), b"goodbye");
        event_loop.shutdown_gracefully(Duration::ZERO, TEST_TIMEOUT).unwrap();
        upstream.set_nonblocking(true).unwrap();
        let mut report = None;
        wait_until("the outbound connection is accepted", || {
            upstream.accept().map(|(socket, _)| report = Some(socket)).is_ok()
        });
        assert_eq!(read_to_end(report.unwrap()), b"goodbye");
    }
);
