//! No socket option is silently ignored, and keepalive detects a dead peer by default.

use std::io;
use std::net::TcpListener;
use std::time::Duration;

use ringloop::local;
use ringloop::socket2::{SockRef, Socket};

use super::manual_loop::*;

/// Connects a client, then adopts `listener`, so that the client is accepted from the existing backlog.
fn connect_before_adoption(
    manual: &ManualLoop,
    listener: TcpListener,
    options: Options,
) -> (RecordingHandler, impl Sized + use<>) {
    let recorder = RecordingHandler::new();
    let client = connect(listener.local_addr().unwrap());
    let handler = recorder.clone();
    manual.listen_with(listener, options, move || handler.clone()).unwrap();
    manual.run_until_event(&recorder, Open);
    (recorder, client)
}

fn get_keepalive_timeout(socket: &Socket) -> io::Result<Duration> {
    assert!(socket.keepalive()?);
    Ok(socket.tcp_keepalive_time()? + socket.tcp_keepalive_interval()? * socket.tcp_keepalive_retries()?)
}

on_both_backends!(
    fn keepalive_times_out_within_three_minutes_on_every_kind_of_connection(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let (_listener, address) = bind_loopback_listener();
        let [accepted, outbound, adopted] = [(); 3].map(|()| RecordingHandler::new());
        let _client = manual.accept(Options::new(), &accepted);
        local::connect(address, outbound.clone()).unwrap();
        local::connect(connect(address), adopted.clone()).unwrap();
        let (early, _client) = connect_before_adoption(&manual, bind_loopback_listener().0, Options::new());
        for recorder in [accepted, outbound, adopted, early] {
            manual.run_until_event(&recorder, Open);
            assert!(
                recorder.with(|conn| conn.with_socket(get_keepalive_timeout)).unwrap()
                    <= Duration::from_secs(180)
            );
        }
    }

    fn options_apply_to_a_client_in_the_backlog_of_an_adopted_listener(backend: Backend) {
        // A listener inherited from an earlier server has keepalive on.
        for keepalive in [false, true] {
            let manual = ManualLoop::new(backend);
            let (listener, _) = bind_loopback_listener();
            SockRef::from(&listener).set_keepalive(keepalive).unwrap();
            let options = Options::new().configure_socket(|socket| socket.set_ttl_v4(9));
            let (recorder, _client) = connect_before_adoption(&manual, listener, options);
            let read = |socket: &Socket| Ok((socket.tcp_nodelay()?, socket.ttl_v4()?));
            assert_eq!(recorder.with(|conn| conn.with_socket(read)).unwrap(), (true, 9), "{keepalive}");
        }
    }

    fn backlog_takes_effect_on_an_adopted_listener(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let (listener, address) = bind_loopback_listener();
        manual.listen_with(listener, Options::new().backlog(3), || Echo).unwrap();
        assert_eq!(fill_listen_backlog(address, 100).len(), 4);
    }

    fn nodelay_and_a_socket_hook_take_effect_on_an_open_connection(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let recorder = RecordingHandler::new();
        let _client = manual.accept(Options::new(), &recorder);
        recorder.with(|conn| {
            for (nodelay, ttl) in [(false, 9), (true, 10)] {
                conn.set_options(conn.options().nodelay(nodelay)).unwrap();
                assert_eq!(conn.with_socket(Socket::tcp_nodelay).unwrap(), nodelay);
                conn.set_options(conn.options().configure_socket(move |socket| socket.set_ttl_v4(ttl)))
                    .unwrap();
                assert_eq!(conn.with_socket(Socket::ttl_v4).unwrap(), ttl);
            }
            let failing_options =
                Options::new().configure_socket(|_| Err(io::Error::other("no such device")));
            assert!(conn.set_options(failing_options).unwrap_err().to_string().contains("no such device"));
        });
    }

    fn a_unix_socket_rejects_reuse_port_and_reports_an_unsupported_socket_option(backend: Backend) {
        let manual = ManualLoop::new(backend);
        let directory = tempfile::tempdir().unwrap();
        let recorder = RecordingHandler::new();
        let path = directory.path().join("socket");
        assert!(manual.listen_with(&path, Options::new().reuse_port(true), || Echo).is_err());
        manual.listen(&path, || Echo).unwrap();
        local::connect(&path, recorder.clone()).unwrap();
        manual.run_until_event(&recorder, Open);
        let options = Options::new().configure_socket(|socket| socket.set_ttl_v4(9));
        assert!(recorder.with(|conn| conn.set_options(options)).is_err());
    }
);
